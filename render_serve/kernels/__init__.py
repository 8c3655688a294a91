"""Paged attention and MoE behind one interface."""
