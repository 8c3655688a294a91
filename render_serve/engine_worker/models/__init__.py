"""Decoder-only transformers, built from the kernel interface."""
