"""Learns how a model writes calls and reasoning, by rendering known ones and comparing."""
