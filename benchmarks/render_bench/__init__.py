"""Benchmarks of the render service. docs/performance.md says how to run them."""
