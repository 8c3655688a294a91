"""Measures what a schema or a grammar would cost, before anything compiles it."""
