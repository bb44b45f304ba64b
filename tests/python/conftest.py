"""Fixtures for every test: a private kernel cache, and the targets to run on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Last, so that bench/kernels.py does not hide the `kernels` package that transformers imports.
sys.path.append(str(Path(__file__).parents[2] / "bench"))
os.environ["SHAPEFUSE_VERIFY"] = "1"
# JAX would take most of the GPU's memory from the other workers.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Starts each run with an empty cache, unless SHAPEFUSE_TEST_CACHE_DIR names one to reuse."""
    folder = os.environ.get("SHAPEFUSE_TEST_CACHE_DIR") or tmp_path_factory.mktemp("kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHAPEFUSE_CACHE_DIR", str(folder))
        yield


@pytest.fixture(params=["cpu", "cuda-emulated", "cuda"])
def target(request, monkeypatch):
    """Runs a test on each target. Narrow it with parametrize("target", [...], indirect=True)."""
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if request.param in ("cuda-emulated", "interpreter"):
        monkeypatch.setenv("SHAPEFUSE_TARGET", request.param)
    else:
        monkeypatch.delenv("SHAPEFUSE_TARGET", raising=False)
    return request.param


@pytest.fixture
def device(target):
    """Where the target's tensors live."""
    return "cuda" if target == "cuda" else "cpu"


@pytest.fixture(scope="session")
def build_folder():
    """The CMake build that made the extension in this tree, which has the command and libraries."""
    root = Path(__file__).parents[2]
    built = [path for path in root.glob("build/*/libshapefuse.so") if is_python_build(path.parent)]
    assert built, "the C library is not built. Run `make build`."
    return max(built, key=lambda path: path.stat().st_mtime).parent


def is_python_build(folder):
    return "SF_PYTHON:BOOL=ON" in (folder / "CMakeCache.txt").read_text()


@pytest.fixture
def shapefuse(build_folder, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and requires the exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, **options):
        line = [build_folder / "shapefuse", *map(str, words)]
        done = subprocess.run(line, capture_output=True, text=True, errors="replace", **options)
        assert done.returncode == status, done.stderr
        return done

    return run
