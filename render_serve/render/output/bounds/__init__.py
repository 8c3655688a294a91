"""Refuses constraints that would crash or stall the library that compiles them."""
