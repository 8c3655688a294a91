"""Checks and times the Triton kernels and the engine on a GPU, with random weights."""

import argparse
import gc
import os
import sys
import time
import traceback

import torch

from render_serve.bench.gpu_check.engine_runs import engine_checks, engine_timings
from render_serve.bench.gpu_check.kernel_checks import kernel_checks
from render_serve.bench.gpu_check.kernel_timings import kernel_timings

_PARTS = {
    "kernels": kernel_checks,
    "engine": engine_checks,
    "kernel-speed": kernel_timings,
    "engine-speed": engine_timings,
}


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser("python -m render_serve.bench.gpu_check", description=__doc__)
    parser.add_argument(
        "--dry-run", action="store_true", help="use tiny sizes in Triton's interpreter, on the CPU"
    )
    parser.add_argument("--only", choices=_PARTS, action="append", help="run this part; repeatable")
    parser.add_argument(
        "--seconds", type=float, default=400, help="start nothing after this long (default: 400)"
    )
    arguments = parser.parse_args()
    if arguments.dry_run:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
        device, name = torch.device("cpu"), "the interpreter: its times mean nothing"
    elif torch.cuda.is_available():
        device, name = torch.device("cuda", 0), torch.cuda.get_device_name(0)
    else:
        parser.error(f"torch {torch.__version__} sees no GPU; --dry-run needs none")
    import triton

    print(f"torch {torch.__version__}, triton {triton.__version__}, on {name}")
    began, failures = time.monotonic(), 0
    for part in arguments.only or _PARTS:
        for label, run in _PARTS[part](device):
            try:
                if time.monotonic() - began > arguments.seconds:
                    raise TimeoutError("not run, for lack of time")
                print(f"ok    {label}: {run()}", flush=True)
            except Exception as error:  # noqa: BLE001 - one fault must not hide the others
                failures += 1
                print(f"FAIL  {label}: {type(error).__name__}: {error}"[:2000], flush=True)
                if not isinstance(error, AssertionError | TimeoutError):
                    traceback.print_exc(limit=-6, chain=False)
            if device.type == "cuda":
                gc.collect()  # The next case may need all of the GPU's memory.
    print(f"{failures} failed, in {time.monotonic() - began:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
