"""What users install: the C library under a prefix, and the package in a new environment."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "c"
WITHOUT_TORCH = """
import importlib.resources, importlib.util, numpy as np, shapefuse as sf
from shapefuse.kmeans import KMeans

assert not importlib.util.find_spec("torch")
for name in ("py.typed", "_C.pyi"):
    assert (importlib.resources.files("shapefuse") / name).is_file()
x = np.float32([[0, 1], [0, 2], [9, 9]])
assert sf.jit(lambda x: (x * x).sum(-1))(x).tolist() == [1, 4, 162]
assert KMeans(2, random_state=0).fit(x).inertia_ == 0.5
np.save("x", x)
"""


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(build_folder, tmp_path_factory):
    """Moved after installing, since nothing in it may depend on where it is."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", build_folder, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_the_libraries_define_the_headers_names_and_no_others(prefix):
    headers = "".join(path.read_text() for path in prefix.glob("include/shapefuse/*.h"))
    declared = set(re.findall(r"^SF_API [^(]*?(\w+)\(", headers, re.M))
    shared, static = (next(prefix.rglob(f"libshapefuse.{kind}")) for kind in ("so", "a"))
    assert set(run("nm", "-Dj", "--defined-only", shared).split()) == declared
    linked = re.findall(r" [A-Z] (\S+)", run("nm", "-g", "--defined-only", static))
    assert [name for name in linked if not name.startswith("sf_")] == []


def test_the_command_has_the_packages_version(prefix):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run(prefix / "bin" / "shapefuse", "--version") == f"shapefuse {version}\n"


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "-std=c11"), ("c++", "-std=c++17")])
def test_each_header_stands_alone(prefix, compiler, standard):
    language = "c" if compiler == "cc" else "c++"
    flags = [standard, "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", "-x", language]
    run(compiler, *flags, "-I", prefix / "include", *prefix.glob("include/shapefuse/*.h"))


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("linking", ["shared", "static"])
def test_an_example_builds_by_pkg_config(prefix, tmp_path, device, linking):
    folder = next(prefix.rglob("pkgconfig"))
    asked = ["pkg-config", "--cflags", "--libs", *(["--static"] if linking == "static" else [])]
    flags = run(*asked, "shapefuse", env={**os.environ, "PKG_CONFIG_PATH": folder})
    if linking == "static":
        flags = flags.replace("-lshapefuse", "-l:libshapefuse.a")
    else:
        flags += f" -lm -Wl,-rpath,{folder.parent}"
    run("cc", EXAMPLES / "block.c", *shlex.split(flags), "-o", tmp_path / "block")
    assert "512 tokens: 0 wrong" in run(tmp_path / "block", device)


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_the_examples_build_by_find_package(prefix, tmp_path, device):
    run("cmake", "-S", EXAMPLES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    printed = {
        path.stem: run(tmp_path / f"example_{path.stem}", device) for path in EXAMPLES.glob("*.c")
    }
    assert "512 tokens: 0 wrong" in printed["block"]
    assert "300 rows of 77: 0 wrong" in printed["schedule"]
    assert " 0 points astray" in printed["kmeans"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_pip_installs_the_last_commit(source, tmp_path, monkeypatch):
    """Needs a package index, for NumPy and the build's tools."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    run("git", "clone", "--quiet", ROOT, "checkout")
    run(sys.executable, "-m", "venv", "env")
    python, command = (tmp_path / "env" / "bin" / name for name in ("python", "shapefuse"))
    package = f"git+file://{tmp_path}/checkout"
    if source != "git":
        run(python, "-m", "pip", "install", "build")
        run(python, "-m", "build", f"--{source}", "--outdir", "dist", "checkout")
        (package,) = Path("dist").iterdir()
    run(python, "-m", "pip", "install", "--no-cache-dir", package)
    Path("checkout").rename("gone")

    run(python, "-c", WITHOUT_TORCH)
    assert "inertia     0.5\n" in run(command, "kmeans", "x.npy", "-k", 2)
    assert "copy rate" in run(command, "bench", "gone/examples/block.sf", "tokens=2", "--seconds=0")

    # PyTorch is too large to install again, so the environment borrows this one's.
    torch = pytest.importorskip("torch")
    packages = next(Path("env").glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    Path("example.py").write_text(
        f"{example}\nimport shapefuse\nassert shapefuse.stats()['launches']"
    )
    run(python, "example.py")

    prefix = (packages / "shapefuse").resolve()
    run("cmake", "-S", "gone/examples/bundles", "-B", "programs", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "programs")
