"""Grammars that let a model call tools in its own syntax."""
