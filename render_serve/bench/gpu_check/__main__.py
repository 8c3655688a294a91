"""Checks and times the Triton kernels and the engine on a GPU, with random weights."""

import argparse
import faulthandler
import gc
import math
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from itertools import islice

import numpy as np
import torch

from render_serve.bench.gpu_check.parts import PARTS, cases_of

_GRACE_SECONDS = 70  # For the case that is running when time is up.


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser("python -m render_serve.bench.gpu_check", description=__doc__)
    parser.add_argument(
        "--dry-run", action="store_true", help="use tiny sizes in Triton's interpreter, on the CPU"
    )
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; repeatable")
    parser.add_argument(
        "--seconds", type=float, help="start nothing after this long (default: 400 on a GPU)"
    )
    # After a restart: the cases done, the failures, and the seconds spent.
    parser.add_argument("--resume", type=int, nargs=3, default=(0, 0, 0), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    skipped, failures, spent = arguments.resume
    if arguments.seconds is None:
        arguments.seconds = math.inf if arguments.dry_run else 400
    if arguments.dry_run:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
        # It computes in NumPy, which remarks on the NaN and infinity in masked lanes and padding.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=r"numpy|triton\.runtime")
        device, name = torch.device("cpu"), "the interpreter: its times mean nothing"
    elif torch.cuda.is_available():
        device, name = torch.device("cuda", 0), torch.cuda.get_device_name(0)
    else:
        parser.error(f"torch {torch.__version__} sees no GPU; --dry-run needs none")
    import triton

    new_numpy = np.lib.NumpyVersion(np.__version__) >= "2.4.0"
    if arguments.dry_run and new_numpy and triton.__version__.startswith("3.6."):
        parser.error("--dry-run needs numpy<2.4 for Triton 3.6's interpreter; a GPU run does not")
    print(f"torch {torch.__version__}, triton {triton.__version__}, on {name}", flush=True)
    began = time.monotonic() - spent
    if device.type == "cuda":  # A kernel that hangs ends the run, with a traceback.
        left = max(arguments.seconds - spent, 0)
        faulthandler.dump_traceback_later(left + _GRACE_SECONDS, exit=True)
    gc.freeze()  # Each case ends with a collection, which then skips all of torch.
    cases = cases_of(arguments.only or PARTS, device)
    for done, (label, run) in enumerate(islice(cases, skipped, None), skipped + 1):
        if time.monotonic() - began > arguments.seconds:
            print(f"FAIL  {label}: not run, for lack of time")
            failures += 1
        elif not _passes(label, run):
            failures += 1
            if _is_poisoned(device):
                state = map(str, (done, failures, round(time.monotonic() - began)))
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume", *state])
        if device.type == "cuda":
            gc.collect()  # The next case may need all of the GPU's memory.
    print(f"{failures} failed, in {time.monotonic() - began:.0f} s")
    return 1 if failures else 0


def _passes(label: str, run: Callable[[], str]) -> bool:
    try:
        print(f"ok    {label}: {run()}", flush=True)
    except Exception as error:  # noqa: BLE001 - one fault must not hide the others
        print(f"FAIL  {label}: {type(error).__name__}: {error}"[:2000], flush=True)
        if not isinstance(error, AssertionError):
            traceback.print_exc(limit=-6, chain=False)
        return False
    return True


def _is_poisoned(device: torch.device) -> bool:
    """Whether only a new process can go on.

    After an illegal address every CUDA call fails, and after a failed capture random numbers do.
    """
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return True
    return False


if __name__ == "__main__":
    sys.exit(main())
