"""Building kernels, as Python sees it. tests/c/test_toolchain.c has the many ways to fail."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shapefuse as sf

X = np.arange(5, dtype=np.float32)


@pytest.fixture(autouse=True)
def _nothing_cached(monkeypatch, tmp_path):
    monkeypatch.delenv("SHAPEFUSE_TARGET", raising=False)
    monkeypatch.setenv("SHAPEFUSE_CACHE_DIR", str(tmp_path / "cache"))


def test_a_missing_compiler_is_an_error_that_can_be_mended(monkeypatch):
    cube = sf.jit(lambda x: x * x * x)
    monkeypatch.setenv("SHAPEFUSE_CC", "no-such-compiler")
    with pytest.raises(sf.ToolchainError, match=r"'no-such-compiler'.* gcc or clang"):
        cube(X)
    monkeypatch.delenv("SHAPEFUSE_CC")
    np.testing.assert_array_equal(cube(X), X**3)


def test_a_missing_nvrtc_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("SHAPEFUSE_TARGET", "cuda-emulated")
    monkeypatch.setenv("SHAPEFUSE_CHECK_ARCHS", "90")
    monkeypatch.setenv("SHAPEFUSE_NVRTC", str(tmp_path / "libnvrtc.so"))
    with pytest.raises(sf.ToolchainError, match=r"NVRTC.* the path of libnvrtc\.so"):
        sf.jit(lambda x: x * x * x)(X)


def test_other_threads_run_during_a_build(monkeypatch, tmp_path):
    """The compiler waits for a file that only another Python thread will write."""
    compiler, asked, allowed = tmp_path / "cc", tmp_path / "asked", tmp_path / "allowed"
    compiler.write_text(
        f'#!/bin/sh\ntouch {asked}\nuntil [ -e {allowed} ]; do sleep 0.02; done\nexec cc "$@"\n'
    )
    compiler.chmod(0o700)
    monkeypatch.setenv("SHAPEFUSE_CC", str(compiler))
    monkeypatch.setenv("SHAPEFUSE_BUILD_TIMEOUT", "60")

    def allow():
        while not asked.exists():
            time.sleep(0.01)
        allowed.touch()

    threading.Thread(target=allow, daemon=True).start()
    np.testing.assert_array_equal(sf.jit(lambda x: x * x * x)(X), X**3)
    assert allowed.exists()


def test_ctrl_c_stops_a_build(monkeypatch, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(f"#!/bin/sh\nkill -INT {os.getpid()}\nexec sleep 1000\n")
    compiler.chmod(0o700)
    monkeypatch.setenv("SHAPEFUSE_CC", str(compiler))
    monkeypatch.setenv("SHAPEFUSE_BUILD_TIMEOUT", "2000")
    cube, usual = (
        sf.jit(lambda x: x * x * x),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with pytest.raises(KeyboardInterrupt):
        cube(X)
    signal.signal(signal.SIGINT, usual)
    monkeypatch.delenv("SHAPEFUSE_CC")
    np.testing.assert_array_equal(cube(X), X**3)


def test_every_thread_follows_pytorch_s_count_of_threads():
    torch = pytest.importorskip("torch")
    double, x, usual = sf.jit(lambda x: x * 2), np.ones(1 << 20), torch.get_num_threads()
    double(x)
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(1) as pool:
            report = pool.submit(double.explain, x).result()
    finally:
        torch.set_num_threads(usual)
    assert [kernel.threads for kernel in report.kernels] == [3]
