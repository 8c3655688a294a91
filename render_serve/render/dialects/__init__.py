"""Translations between each API's bodies and the internal form."""
