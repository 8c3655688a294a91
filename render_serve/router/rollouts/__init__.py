"""What a router does with finished sequences: it keeps their tokens, and records them."""
