"""Token IDs to text, reasoning and tool calls, and the constraints that shape them."""
