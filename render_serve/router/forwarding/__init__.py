"""Carries requests to workers, with retries and mid-stream failover."""
