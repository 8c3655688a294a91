"""The engine as a server: its thread, streams, KV events, metrics and routes."""
