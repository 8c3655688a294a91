"""Argument parsing, wiring and process supervision."""
