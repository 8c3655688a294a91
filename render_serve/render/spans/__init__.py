"""Which message wrote which part of a prompt: for loss masks, and to go on from sampled tokens."""
