"""Prompt formats: a chat template, or code."""
