"""Checks and times the Triton kernels and the engine: `python -m render_serve.bench.gpu_check`."""
