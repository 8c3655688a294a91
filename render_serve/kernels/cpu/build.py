"""Compiles the C sources once for each instruction set and dtype, and keeps the result."""

import ctypes
import fcntl
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from render_serve.kernels.cpu.host import ISAS
from render_serve.kernels.interface import KernelsUnavailable

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("src")
_FLAGS = (
    *("-O3", "-std=gnu11", "-D_GNU_SOURCE", "-fno-math-errno"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "render-serve", "kernels")


def compiler_flags(isa: str, bf16: bool) -> list[str]:
    # Not -march=native: machines of different kinds may share the cache.
    features = [f"-m{feature.replace('_', '')}" for feature in ISAS[isa]]
    return [*_FLAGS, *features, *(["-DSTORE_BF16"] if bf16 else [])]


@functools.cache
def load_library(isa: str, bf16: bool, folder: Path) -> ctypes.CDLL:
    """Safe when several processes start at once. A cached library needs no compiler."""
    flags = compiler_flags(isa, bf16)
    digest = hashlib.sha256(repr((flags, platform.libc_ver())).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name = f"{isa}-{'bf16' if bf16 else 'f32'}-{digest.hexdigest()[:16]}.so"
    try:
        return _load_or_compile(folder / name, flags)
    except OSError as error:
        logger.warning("Cannot keep the cpu kernels in %s: %s", folder, error)
    try:
        with tempfile.TemporaryDirectory() as temporary:
            return _load_or_compile(Path(temporary, name), flags)
    except OSError as error:
        raise KernelsUnavailable(f"the cpu kernels cannot be built or loaded: {error}") from error


def _load_or_compile(path: Path, flags: list[str]) -> ctypes.CDLL:
    if library := _try_loading(path):
        return library
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library := _try_loading(path):
            return library
        # The file is replaced, not rewritten, since other processes may have it mapped.
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
            built = Path(temporary, path.name)
            _compile(built, flags)
            with open(built, "ab") as file:
                file.write(hashlib.sha256(built.read_bytes()).digest())
            built.replace(path)
    return ctypes.CDLL(str(path))


def _try_loading(path: Path) -> ctypes.CDLL | None:
    """A library ends with its own checksum, because loading a cut-off one kills the process."""
    try:
        data = path.read_bytes()
        whole = hashlib.sha256(data[:-32]).digest() == data[-32:]
        return ctypes.CDLL(str(path)) if whole else None
    except OSError:
        return None


def _compile(output: Path, flags: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or [
        next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    ]
    if not shutil.which(compiler[0]):
        raise KernelsUnavailable(
            f"the cpu kernels need a C compiler, and {compiler[0]} was not found. "
            "Install gcc or clang, or set CC"
        )
    logger.info("Compiling the cpu kernels with %s", compiler[0])
    sources = sorted(map(str, _SOURCES.glob("*.c")))
    command = [*compiler, *flags, *sources, "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise KernelsUnavailable(f"{compiler[0]} could not compile the cpu kernels: {cause}")
