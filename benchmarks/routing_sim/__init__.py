"""A trace-replay simulator: the real index and policy, in front of modelled workers."""
