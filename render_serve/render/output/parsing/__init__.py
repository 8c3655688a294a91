"""Text to reasoning, content and tool calls: one streaming parser, and a table for each family."""
