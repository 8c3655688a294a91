"""Settings of the interpreter and the system for a process that has loaded and now serves."""

import contextlib
import gc
import resource

from render_serve.render.malloc import limit_idle_heap


def tune_process() -> None:
    # A stream holds two sockets on a router, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    limit_idle_heap()
    # What exists now lives for ever, and one parsed body would otherwise start several collections.
    gc.freeze()
    gc.set_threshold(20_000)
