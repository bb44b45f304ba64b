"""The `shapefuse` command, as a user runs it."""

import os
import pty
import re
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from shapefuse import __version__

BLOCK = Path(__file__).parents[2] / "examples" / "block.sf"
SCALE = """shapefuse 1
symbol n max=100
input x: f32[n, d]
input by: f32
output y = x * by
"""


def write(text, name="p.sf"):
    Path(name).write_text(text)
    return name


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_run_gives_numpys_answer(shapefuse, device):
    random = np.random.default_rng(0)
    shapes = {"x": (5, 24), "weight": (24,), "gate": (24, 7), "up": (24, 7), "down": (7, 24)}
    x, weight, gate, up, down = arrays = [random.normal(size=s) for s in shapes.values()]
    for name, array in zip(shapes, arrays, strict=True):
        np.save(name, np.asfortranarray(array, ">f8" if name == "up" else "f4"))
    shapefuse("run", BLOCK, *(f"{n}={n}.npy" for n in shapes), "-o", "a/b", "--device", device)
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight
    g = normed @ gate
    expected = x + (g / (1 + np.exp(-g)) * (normed @ up)) @ down
    np.testing.assert_allclose(np.load("a/b/y.npy"), expected, rtol=1e-4, atol=1e-4)


def test_run_saves_every_kind_of_output_inside_the_folder(shapefuse):
    program = """shapefuse 1
    input x: bf16[n, 2] strides [1, n]
    input k: size
    input state: i32[]
    output "../up" = slice(x, 0, 0, k)
    output permute(x, [1, 0]) > 2
    output _: size(n * k)
    update state = state + 1
    """
    np.save("state", np.int16(41))
    table = write("a;b\n1;2,5\n3;4\n5;6\n", "x.csv")
    shapefuse("run", write(program), f"x={table}", "k=2", "state=state.npy", "-o", "out")
    assert {path.name: np.load(path).tolist() for path in Path("out").iterdir()} == {
        "___up.npy": [[1, 2.5], [3, 4]],
        "output.1.npy": [[False, True, True], [True, True, True]],
        "output.2.npy": 6,
        "state.npy": 42,
    }
    assert np.load("state.npy") == 41


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("x=x.npy", "input 'by' is missing. Pass by=NUMBER"),
        ("x=x.npy by=two", "takes a number, not 'two'"),
        ("x=x.npy by=2 z=1", "no input or size named 'z'. Its inputs are: x, by"),
        ("x=x.npy by=2 n=4", "contradicts n=4"),
        ("x=nowhere.npy by=2", "cannot read nowhere.npy"),
        ("x=flat.npy by=2", "holds float64[3], but input 'x' takes float32 of rank 2"),
        ("x=long.npy by=2", "101"),
        ("x=x.npy by=2 -o p.sf", "cannot write p.sf/y.npy"),
    ],
)
def test_run_names_what_is_wrong_and_writes_nothing(shapefuse, words, message):
    for name, shape in {"x": (3, 2), "flat": 3, "long": (101, 2)}.items():
        np.save(name, np.ones(shape))
    write(SCALE)
    before = files()
    assert message in shapefuse("run", "p.sf", *words.split(), status=1).stderr
    assert files() == before


def copy_program(kind):
    return write(f"shapefuse 1\n# copies\ninput x: {kind}\noutput y = x\n")


def given(value):
    """The word that passes a number, the text of a table, or an array."""
    if isinstance(value, np.ndarray):
        np.save("x", value)
        return "x=x.npy"
    return f"x={write(value, 'x.csv') if value[-1].isspace() else value}"


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("u8", "255", 255),
        ("i32", "1e3", 1000),
        ("f16", "-inf", -np.inf),
        ("i64[n]", "1\n2.0\n9007199254740993\n-9223372036854775808\n", [1, 2, 2**53 + 1, -(2**63)]),
        ("i16[n]", "id\n1\n2\n", [1, 2]),
        ("bool[n]", "0,1,1\n", [False, True, True]),
        ("f32[]", "2.5\n", 2.5),
        ("i8[n]", np.array([-128, 127]), [-128, 127]),
        ("u8[n]", np.array([0.0, 255.0]), [0, 255]),
        ("f16[n]", np.array([65519, np.inf]), [65504, np.inf]),
    ],
    ids=str,
)
def test_a_value_that_fits_its_input_is_taken(shapefuse, kind, value, expected):
    shapefuse("run", copy_program(kind), given(value))
    assert np.load("y.npy").tolist() == expected


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("u8", "300", "x: 300 does not fit uint8"),
        ("u8", "-1", "-1 does not fit uint8"),
        ("bool", "2", "2 does not fit bool"),
        ("i32", "2.5", "takes a whole number"),
        ("i64", "9223372036854775808", "must fit int64"),
        ("f32", "1e39", "does not fit float32"),
        ("f64", "1e999", "must fit float64"),
        ("f16[n]", np.array([1e5]), "x.npy: 100000 at [0] does not fit float16"),
        ("f16[n]", np.int32([1, 65520]), "65520 at [1] does not fit float16"),
        ("bf16[n]", np.float32([3.4e38]), "does not fit bfloat16"),
        ("i32[m, n]", np.array([[1, 2], [3, 2**31], [4, 5]]).T, "2147483648 at [1, 1]"),
        ("u8[n]", np.int8([-1]), "-1 at [0] does not fit uint8"),
        ("i64[n]", np.array([np.nan]), "nan at [0] does not fit int64"),
        ("i64[n]", np.array([0.5]), "0.5 at [0] does not fit int64"),
        ("i8[n]", "1\n128\n", "128 at [1] does not fit int8"),
        ("i64[n]", "1\n2.5\n", "line 2, column 1: '2.5' is not a whole number"),
        ("f32[n]", "1\n1e39\n", "does not fit float32"),
    ],
    ids=str,
)
def test_a_value_that_does_not_fit_is_refused(shapefuse, kind, value, message):
    assert message in shapefuse("run", copy_program(kind), given(value), status=1).stderr


@pytest.mark.parametrize(
    "words",
    [
        "run p.sf x=y.npy",
        "run p.sf x=./y.npy -o new/..",
        "run p.sf x=linked.npy",
        "run p.sf x=y.npy -o links",
        "run p.sf x=-",
        "run update.sf y=y.npy",
        "explain p.sf -o p.sf",
        "explain p.sf x=y.npy -o y.npy",
        "kmeans y.npy -k3 --init y.centers.npy",
        "kmeans y.npy -k3 -o links",
    ],
)
def test_no_output_overwrites_an_input(shapefuse, words):
    copy_program("f32[n]")
    write("shapefuse 1\ninput y: f32[n]\nupdate y = y + 1\n", "update.sf")
    for name in "y.npy", "y.centers.npy":
        np.save(name, np.arange(3, dtype="f4"))
    Path("links").mkdir()
    for name in "linked.npy", "links/y.npy", "links/y.labels.npy":
        Path(name).symlink_to(Path("y.npy").absolute())
    before = {name: Path(name).read_bytes() for name in files()}
    with open("y.npy", "rb") as stdin:
        done = shapefuse(*words.split(), status=1, stdin=stdin)
    assert "would overwrite the input" in done.stderr and not done.stdout
    assert {name: Path(name).read_bytes() for name in files()} == before


def test_an_output_is_written_through_a_link_and_keeps_its_mode(shapefuse):
    Path(write("earlier", "kept.html")).chmod(0o600)
    Path("page.html").symlink_to("kept.html")
    shapefuse("explain", write(SCALE), "-o", "page.html")
    assert files() == ["kept.html", "p.sf", "page.html"]
    assert "<h3>Step" in Path("kept.html").read_text()
    assert Path("kept.html").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r", "\r\n"], ids=repr)
def test_a_program_as_editors_save_it(shapefuse, end, encoding):
    text = "shapefuse 1\n# größer\ninput x: f32[n]\noutput y = x * 2\n".replace("\n", end)
    Path("p.sf").write_bytes(text.encode(encoding))
    shapefuse("run", "p.sf", given(np.arange(3)))
    assert np.load("y.npy").tolist() == [0, 2, 4]
    Path("p.sf").write_bytes(text.replace("x * 2", "z").encode(encoding))
    assert "p.sf:4:12: unknown name 'z'" in shapefuse("explain", "p.sf", status=1).stderr


def test_a_fault_in_a_program_has_a_caret(shapefuse):
    error = shapefuse("explain", write(SCALE.replace("x * by", "x * z")), status=1).stderr
    assert "p.sf:5:16: unknown name 'z'" in error
    assert error.splitlines()[-1].index("^") == error.splitlines()[-2].index("z")


def test_explain_needs_no_data_and_builds_nothing(shapefuse, monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_CC", "/nowhere")
    text = shapefuse("explain", write(SCALE), "d=3000000000", "--source").stdout
    assert "n = 100, from 0 to 100" in text
    assert "d = 3000000000" in text
    assert "SF_KERNEL" in text
    shapefuse("explain", BLOCK, "-o", "page.html")
    steps = shapefuse("explain", BLOCK).stdout.count("\nStep ")  # more with a BLAS than without
    assert Path("page.html").read_text().count("<h3>Step") == steps >= 2


def test_bench_counts_the_bytes(shapefuse, device):
    text = shapefuse("bench", write(SCALE), "n=10", "d=64", "--seconds=0.01", "--device", device)
    assert re.search(r"^bytes +5120 ", text.stdout, re.M)
    assert re.search(r"^time .* in 1 launch$", text.stdout, re.M)
    assert re.search(r"^share +\d+% of the copy rate", text.stdout, re.M)


def test_kmeans_gives_scikit_learns_answer(shapefuse, device):
    from sklearn.cluster import KMeans

    points = np.random.default_rng(0).normal(100, 3, size=(2000, 5))
    np.savetxt("points.tsv", points, delimiter="\t")
    np.save("start", points[:7])
    words = ["-k7", "--init=start.npy", "--tolerance=1e-3", "--device", device]
    text = shapefuse("kmeans", "points.tsv", *words).stdout
    expected = KMeans(7, init=points[:7], tol=1e-3).fit(points)
    np.testing.assert_array_equal(np.loadtxt("points.labels.csv"), expected.labels_)
    centers = np.loadtxt("points.centers.csv", delimiter=",")
    np.testing.assert_allclose(centers, expected.cluster_centers_, rtol=1e-12)
    summary = dict(line.split() for line in text.splitlines())
    assert int(summary["iterations"]) == expected.n_iter_
    assert float(summary["inertia"]) == pytest.approx(expected.inertia_)


def test_kmeans_repeats_itself_and_gains_from_more_starts(shapefuse):
    np.save("points", np.random.default_rng(0).random((500, 2), "f4"))

    def inertia(*words):
        return float(shapefuse("kmeans", "points.npy", "-k30", *words).stdout.split()[7])

    assert inertia() == inertia("--seed=0") != inertia("--seed=1")
    assert inertia("--starts=20") < inertia()


def test_kmeans_shows_progress_and_an_interrupt_leaves_nothing(shapefuse, build_folder):
    np.save("points", np.random.default_rng(0).random((20000, 8), "f4"))
    screen, terminal = pty.openpty()
    line = [build_folder / "shapefuse", "kmeans", "points.npy", "-k100", "--starts=1000000"]
    with subprocess.Popen(line, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        try:
            while b"centres" not in shown:
                shown += os.read(screen, 100)
        finally:
            process.terminate()
    os.close(screen)
    assert b"of 1000000" in shown
    assert process.returncode == -signal.SIGTERM
    assert files() == ["points.npy"]


def test_a_full_disk_keeps_the_earlier_results(shapefuse):
    np.save("points", np.random.default_rng(0).random((300_000, 1), "f4"))
    shapefuse("kmeans", "points.npy", "-k3")
    write("earlier", "points.centers.npy")
    before = {name: Path(name).read_bytes() for name in files()}

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    done = shapefuse("kmeans", "points.npy", "-k3", status=1, preexec_fn=limit)
    assert "cannot write points.labels.npy: File too large" in done.stderr
    assert {name: Path(name).read_bytes() for name in files()} == before


def test_doctor_names_a_missing_compiler(shapefuse, monkeypatch):
    assert re.search(r"^ok +C compiler +/", shapefuse("doctor").stdout, re.M)
    monkeypatch.setenv("SHAPEFUSE_CC", "/nowhere/cc")
    monkeypatch.setenv("SHAPEFUSE_NVRTC", "/nowhere/libnvrtc.so")
    text = shapefuse("doctor", status=1).stdout
    assert re.search(r"^missing +C compiler .*/nowhere/cc", text, re.M)
    assert re.search(r"^missing +NVRTC .*SHAPEFUSE_NVRTC", text, re.M)


def test_cache_counts_and_clears(shapefuse, monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_CACHE_DIR", "kernels")
    shapefuse("run", write("shapefuse 1\noutput y = iota(9) * 3\n"))
    assert "kernels  1\n" in shapefuse("cache", "info").stdout
    shapefuse("cache", "clear")
    assert "kernels  0\n" in shapefuse("cache", "info").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Usage:"),
        ("frobnicate", "unknown command 'frobnicate'"),
        ("run", "expected PROGRAM.sf"),
        ("run p.sf x.npy", "Write NAME=FILE"),
        ("run p.sf --fast", "unknown option --fast"),
        ("run p.sf --device tpu", "takes cpu, cuda or cuda:N, not 'tpu'"),
        ("kmeans a.csv", "-k"),
        ("kmeans a.csv -k", "-k needs a value"),
        ("kmeans a.csv -k 0", "from 1 up, not '0'"),
        ("cache wipe", "expected info or clear"),
    ],
)
def test_a_wrong_usage_exits_with_2(shapefuse, words, message):
    done = shapefuse(*words.split(), status=2)
    assert (message in done.stderr, done.stdout) == (True, "")


def test_the_manual_has_every_command_and_option(shapefuse):
    manual = (BLOCK.parents[1] / "docs" / "command-line.md").read_text()
    commands = re.findall(r"^  (\w+) ", shapefuse("--help").stdout, re.M)
    assert len(commands) == 6
    for command in commands:
        assert f"shapefuse {command}" in manual
        for option in re.findall(r"--[\w-]+", shapefuse(command, "--help").stdout):
            assert option in manual
    assert re.fullmatch(r"\d+\.\d+\.\d+", __version__)
    assert shapefuse("--version").stdout == f"shapefuse {__version__}\n"
