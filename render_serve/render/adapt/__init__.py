"""Fits a conversation to what a template can show."""
