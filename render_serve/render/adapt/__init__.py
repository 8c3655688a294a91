"""Fits a conversation to what a chat template can show."""
