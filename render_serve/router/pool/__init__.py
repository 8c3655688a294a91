"""Which workers there are, and how far each can be trusted."""
