"""Compiling, caching and falling back. A stand-in compiler copies the real library, for speed."""

import math
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from render_serve.kernels.cpu import build, host
from render_serve.kernels.interface import KernelsUnavailable
from render_serve.kernels.select import select_kernels


def select(name="auto", dtype=torch.bfloat16):
    build.load_library.cache_clear()
    return select_kernels(name, "cpu", dtype)


@pytest.fixture
def compilations(fastest, tmp_path, monkeypatch):
    """Starts with an empty cache, and counts the compiler's runs."""
    real = build.load_library(fastest.isa, True, build.cache_folder())._name
    log, compiler = tmp_path / "runs", tmp_path / "cc"
    log.touch()
    compiler.write_text(f'echo >> "{log}"; for out; do :; done; sleep 0.1; cp "{real}" "$out"')
    monkeypatch.setenv("CC", f"sh {compiler}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: len(log.read_text())


def test_workers_that_start_together_compile_once(fastest, compilations):
    # A file lock belongs to an open file, so threads contend for it as processes do.
    load = partial(build.load_library.__wrapped__, fastest.isa, True)
    with ThreadPoolExecutor(4) as workers:
        assert all(library.run_program for library in workers.map(load, [build.cache_folder()] * 4))
    assert compilations() == 1


def test_a_cached_library_needs_no_compiler(compilations, monkeypatch):
    select()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert (select().name, compilations()) == ("cpu", 1)


@pytest.mark.parametrize("kept", [0, 5000, -2000])
def test_a_damaged_library_is_rebuilt(compilations, tmp_path, monkeypatch, kept):
    select()
    # This process has the first path loaded, so the damage goes to a copy.
    shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "copy"))
    (library,) = build.cache_folder().glob("*.so")
    library.write_bytes(library.read_bytes()[:kept])
    assert (select().name, compilations()) == ("cpu", 2)


def test_a_cache_that_cannot_be_written_only_costs_time(compilations, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert select().name == "cpu"
    assert "Cannot keep the cpu kernels" in caplog.text


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "need a C compiler"), ("false", "could not compile")],
)
def test_without_a_working_compiler(compilations, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    assert select().name == "torch"
    assert cause in caplog.text
    with pytest.raises(KernelsUnavailable, match=cause):
        select("cpu")


def test_on_another_cpu(monkeypatch, caplog):
    monkeypatch.setattr(host, "supported_isas", tuple)
    assert select().name == "torch"
    assert "need Linux on x86-64 with avx2" in caplog.text


def test_float16_goes_to_torch(caplog):
    assert select(dtype=torch.float16).name == "torch"
    assert "bfloat16 or float32" in caplog.text


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_container_quota(files, cores, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert host.cpu_quota(tmp_path) == cores


@pytest.mark.slow
@pytest.mark.parametrize("isa", host.ISAS)
def test_sources_compile_without_warnings(fastest, isa):
    warnings = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", "-fsyntax-only"]
    sources = sorted(build._SOURCES.glob("*.c"))
    subprocess.run(["cc", *build.compiler_flags(isa, True), *warnings, *sources], check=True)
