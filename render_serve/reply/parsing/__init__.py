"""Finds reasoning and tool calls in text as it streams."""
