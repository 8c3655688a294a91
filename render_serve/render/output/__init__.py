"""Generated token IDs to text, reasoning and tool calls."""
