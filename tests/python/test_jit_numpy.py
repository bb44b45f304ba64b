"""sf.jit on NumPy functions, and on other libraries' arrays through DLPack."""

import contextvars
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from jit_targets import traced_only

import shapefuse as sf

pytestmark = pytest.mark.usefixtures("target")
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"]
generator = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _fresh():
    sf.reset_stats()
    with np.errstate(all="ignore"):
        yield


def r(*shape, dtype="float32"):
    values = generator.normal(size=shape) * 3
    return (values > 0 if dtype == "bool" else abs(values) if dtype == "uint8" else values).astype(
        dtype
    )


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
        return
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    tolerance = 32 * np.finfo(want.dtype).eps if want.dtype.kind == "f" else 0
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def assert_serves(fn, calls, traces=1):
    fast = sf.jit(fn)
    sf.reset_stats()
    for args in calls:
        ours, theirs = ([x.copy() if isinstance(x, np.ndarray) else x for x in args] for _ in "ab")
        assert_same((fast(*ours), ours), (fn(*theirs), theirs))
    assert sf.stats()["traces"] == traces


@traced_only
def test_promotion_is_numpy_s():
    def fn(a, b):
        return a + b, a * b, a / (b + b * 0 + 20), a < b, np.where(a > 0, a, b), np.maximum(a, b)

    pairs = itertools.combinations_with_replacement(DTYPES, 2)
    calls = [(r(4, dtype=a), r(dtype=b)[()] if a == b else r(4, dtype=b)) for a, b in pairs]
    calls = [(a, np.asarray(b)) for a, b in calls]
    assert_serves(fn, calls, traces=len(calls))


@traced_only
@pytest.mark.parametrize("dtype", DTYPES)
def test_python_numbers_are_weak_and_numpy_s_are_not(dtype):
    def fn(x, number):
        return x + number, x * 2, x * 2.5, x < 1000, x * x.shape[0], x.mean(), x.max(), np.sqrt(x)

    numbers = [3, 4, 0.5, -1.5, np.float64(2), np.float64(3), np.int32(7)]
    assert_serves(fn, [(r(3, dtype=dtype), number) for number in numbers], traces=4)


@traced_only
def test_a_number_that_does_not_fit_raises():
    fast = sf.jit(lambda x, k: x + k)
    fast(r(3, dtype="int8"), 100)
    with pytest.raises(OverflowError):
        fast(r(3, dtype="int8"), 200)


ONE = """negative positive absolute fabs sign square sqrt reciprocal exp exp2 expm1 log log2 log10
    log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh floor ceil trunc
    rint isnan isinf isfinite signbit logical_not deg2rad rad2deg"""
TWO = """add subtract multiply divide floor_divide remainder fmod power float_power arctan2 hypot
    copysign maximum minimum fmax fmin equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logaddexp heaviside divmod"""
BITS = "bitwise_and bitwise_or bitwise_xor left_shift right_shift floor_divide remainder power"


@traced_only
def test_ufuncs():
    x = np.array([0.0, -0.0, 0.5, -2.5, 3, np.inf, -np.inf, np.nan])
    for name in ONE.split():
        assert_serves(getattr(np, name), [(x,)])
    for name in TWO.split():
        assert_serves(getattr(np, name), [(x[:, None], x)])
    for name in BITS.split():
        assert_serves(getattr(np, name), [(np.arange(-4, 4)[:, None], np.arange(4))])


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def stencil(x):
    out = np.zeros(x.shape, x.dtype)
    out[1:-1, 1:-1] = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4
    out[::-1, 0] += np.arange(x.shape[0])
    return out


def in_place(x):
    column = x[:, 0]
    x[x < 0] = 0
    x.T[1] *= 2
    np.add(x, 1, out=x, where=x > 1)
    x[[0, 2], 1:3] = [5, 6]
    total = first = x.sum()
    total += 1
    return column * 1, total, first, x


FUNCTIONS = {
    "softmax": softmax,
    "stencil": stencil,
    "in place": in_place,
    "reductions": lambda x: (
        *(x.sum(), x.sum(()), np.prod(x, 0), x.mean(1, keepdims=True), x.var(0, ddof=1), x.std()),
        *(x.argmax(), x.argmin(1), x.min((0, 1)), np.max(x, 0, initial=1), (x > 0).sum(0)),
        *((x > 0).any(1), np.all(x), np.count_nonzero(x > 1), np.linalg.norm(x, axis=1)),
        *(x.cumsum(), np.cumprod(x, 1), np.add.reduce(x), np.multiply.accumulate(x, axis=1)),
    ),
    "views": lambda x: (
        *(x.T, x.reshape(-1, 1), x.T.ravel(), x[None, ..., ::-2], x[-1], x[1, 2], x[1, 2, ...]),
        *(np.expand_dims(x, (0, -1)).squeeze(0), np.moveaxis(x[None], 0, -1), np.flip(x)),
        *(np.broadcast_to(x[0], (2, *x.shape)), x.swapaxes(0, 1), np.split(x, [1, 3], 1)),
    ),
    "indexing": lambda x: (
        *(
            x[[0, -1]],
            x[:, [1, 0]],
            x[[0, 1], [2, 0]],
            x[x > 0],
            x[x[:, 0] > 0],
            x[None][0, :, [1]],
        ),
        *(
            np.take(x, [1, 4]),
            np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
            np.where(x > 0),
        ),
        *(np.sort(x), x.argsort(0), np.flatnonzero(x > 0)),
    ),
    "joining": lambda x: (
        *(np.concatenate([x, x > 0], 1), np.stack([x, x], -1), np.vstack([x, x[0]])),
        *(np.hstack([x, x]), np.tile(x, 2), x.repeat(2, 0), np.roll(x, 2, 1), np.roll(x, -1)),
        *(np.pad(x, ((1, 0), (2, 1)), constant_values=7), np.diff(x, 2), np.tril(x), np.triu(x, 1)),
    ),
    "elementwise": lambda x: (
        *(np.clip(x, -1, 1), x.clip(None, x[0]), x.round(1), np.nan_to_num(np.log(x)), x**2, 2**x),
        *(
            np.isclose(x, x.round(), atol=0.2),
            x.astype(np.int16) // 2,
            ~(x > 0),
            x / np.sqrt(x.size),
        ),
    ),
    "making": lambda x: (
        *(np.ones_like(x), np.full_like(x, 2, dtype=int), np.full(x.shape[0], x[0, 0])),
        *(np.arange(1, x.shape[1], 2), np.arange(0.0, x.shape[0], 0.4), np.eye(x.shape[0], k=1)),
        *(np.linspace(0, 1, x.shape[1]), np.array([x[0, 0], x[1, 1]]), np.asarray(x, np.float64)),
        *(np.arange(3), x.shape, x.shape[0] / 2, x.ndim),
    ),
    "products": lambda x: (
        *(x @ x.T, x.dot(x[0]), x[0] @ x[1], np.outer(x[0], x[1]), x[None] @ x.T[None]),
        *(np.subtract.outer(x[0], x[:, 0]), (x > 0).astype(int) @ x.T),
    ),
}


@traced_only
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_from_one_trace(name):
    assert_serves(FUNCTIONS[name], [(r(3, 4, dtype="float64"),), (r(6, 5, dtype="float64"),)])


@pytest.mark.parametrize("target", ["cpu", "cuda-emulated"], indirect=True)
def test_any_strides_in_kernels():
    fast, x = sf.jit(softmax), r(6, 40)
    for each in (x, x[::-1, ::-2], np.asfortranarray(x), np.broadcast_to(x[0], (3, 40))):
        assert_same(fast(each), softmax(each))


@pytest.mark.parametrize("target", ["cuda-emulated"], indirect=True)
def test_a_row_reduction_that_loads_no_row():
    assert_serves(lambda x: x * (x[:, :1] + np.arange(x.shape[1])).sum(1)[:, None], [(r(7, 33),)])


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_reductions_along_and_across_rows_in_one_kernel():
    assert_serves(lambda x: (x.sum((0, 2)), x.sum((1, 3))), [(r(2, 3, 2, 4),)])
    assert_serves(lambda x: (x.prod(0), x.mean(1), x.sum(0)), [(r(3, 4),)])


def assigned(x, key, value):
    x[key] = value
    return x


def through_a_row(x, k, n):
    row = x[k[0, 1]]
    row += 1
    return x[n + np.int64(-1)]


def outcome(fn):
    x, k = np.arange(24.0).reshape(2, 3, 4), (np.arange(12).reshape(3, 4) % 5).astype(np.int8)
    made = fn(x, k, 2)
    array = np.asarray(made)
    strides = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    sharing = np.shares_memory(array, x), np.shares_memory(array, k), array.flags.writeable
    return type(made), array.dtype, array.tolist(), strides, sharing, x.tolist(), k.tolist()


@traced_only
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k, n: x.T + x.T.copy(),
        lambda x, k, n: x.T * x.T.sum(0, keepdims=True),
        lambda x, k, n: x.transpose(1, 2, 0).max(1),
        lambda x, k, n: np.cumsum(x.T, 0),
        lambda x, k, n: np.concatenate([k.T, k.T]),
        lambda x, k, n: np.stack([k.T, k.T]),
        lambda x, k, n: np.pad(np.sort(np.roll(k.T, 1, 0)), 1),
        lambda x, k, n: np.diff(x.T),
        lambda x, k, n: np.diff(x, 0),
        lambda x, k, n: np.zeros_like(k.T, shape=(2, 3)),
        lambda x, k, n: np.broadcast_to(k, (2, 3, 4)),
        lambda x, k, n: np.ascontiguousarray(x.sum()),
        lambda x, k, n: x.sum().T.copy(),
        through_a_row,
        lambda x, k, n: k * np.ceil(n / 4),
        lambda x, k, n: x.astype(np.float32) * np.prod(x.shape),
        lambda x, k, n: x.reshape(np.prod(x.shape) // 2, 2)[: int(np.ceil(n / 4))],
        lambda x, k, n: np.sum(k * 25, out=np.zeros(())),
        lambda x, k, n: assigned(k, 0, n * 1.7),
    ],
)
def test_types_layouts_and_sharing_are_numpy_s(fn):
    assert outcome(sf.jit(fn)) == outcome(fn)


@traced_only
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k, n: assigned(k, 0, n * 100),
        lambda x, k, n: assigned(k, 0, [300, 1, 1, 1]),
        lambda x, k, n: assigned(k, 0, n * np.inf),
        lambda x, k, n: assigned(x, (0, 0, 0), x[0, 0, :1]),
        lambda x, k, n: np.full(3, n * 100, np.int8),
        lambda x, k, n: np.pad(k, 1, constant_values=300),
        lambda x, k, n: np.clip(k, 300, 400),
        lambda x, k, n: k ** (k - 3),
        lambda x, k, n: x[k[0, 3]],
        lambda x, k, n: np.take(x, x),
        lambda x, k, n: np.sum(x, 0, out=x),
        lambda x, k, n: np.concatenate([x, x], dtype=np.int32),
        lambda x, k, n: np.array(k.T, copy=False, order="C"),
    ],
)
def test_what_numpy_refuses_is_refused(fn):
    for each in (fn, sf.jit(fn)):
        with pytest.raises((sf.Error, OverflowError, TypeError, ValueError, IndexError)):
            outcome(each)


@traced_only
@pytest.mark.parametrize("zero", [0, 0.0])
def test_python_s_numbers_do_not_divide_by_zero(zero):
    fast = sf.jit(lambda x, by: x * (1 / by))
    assert [fast(np.ones(()), zero + by) for by in (2, 4)] == [0.5, 0.25]
    assert sf.stats()["traces"] == 1
    with pytest.raises(ZeroDivisionError):
        fast(np.ones(()), zero)


@traced_only
def test_a_request_to_raise_at_faults_is_not_ignored():
    fast, x = sf.jit(lambda x: 1 / x), np.zeros(2)
    for context in (contextvars.Context(), contextvars.copy_context()):
        assert context.run(fast, x).tolist() == [np.inf] * 2
    with np.errstate(divide="raise"), pytest.raises(sf.Error, match="errstate"):
        fast(x)


@traced_only
def test_numpy_s_roundings_of_a_size_are_floats_beside_tensors():
    torch = pytest.importorskip("torch")
    fast = sf.jit(lambda i: i * np.ceil(i.shape[0] / 2))
    for n in (3, 6):
        torch.testing.assert_close(fast(torch.arange(n)), torch.arange(n) * np.ceil(n / 2))
    assert sf.stats()["traces"] == 1


@traced_only
def test_captured_arrays_are_never_stale():
    weights = {"pair": (r(3), r(3))}
    total = np.zeros(3, np.float32)

    def fn(x):
        first, second = weights["pair"]
        total[:] += x
        return x * (first * 2).sum() + second[0]

    fast, x = sf.jit(fn), r(3)
    fast(x)
    weights["pair"][0][:] = 7
    weights["pair"] = weights["pair"][0], r(3)
    assert_same(fast(x), fn(x))
    assert_same(total, x * 3)
    assert sf.stats()["traces"] == 1


@traced_only
def test_marks_and_checks():
    @sf.jit
    def fn(x):
        sf.check(x.shape[0] % 2 == 0, "rows come in pairs")
        return x.reshape(-1, 2).sum(1) if x.shape[0] % 2 == 0 else x

    sf.mark_unbacked(x := r(4), 0)
    assert_same(fn(x), x.reshape(-1, 2).sum(1))
    with pytest.raises(sf.ShapeError, match="rows come in pairs"):
        fn(r(5))


@traced_only
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: np.fft.fft(x), r"(?s)numpy\.fft.*sf\.compile.*np\.fft\.fft\(x\)"),
        (lambda x: np.spacing(x), r"numpy\.spacing"),
        (lambda x: np.sum(x, where=x > 0), "numpy.sum with these arguments"),
        (lambda x: x.tobytes(), r"ndarray\.tobytes"),
        (lambda x: x + np.random.rand(), "random generator"),
        (lambda x: x + generator.normal(), "random generator"),
        (lambda x: x.astype(np.uint8).sum(), "uint64"),
        (lambda x: x if x.sum() > 0 else -x, r"sf\.check"),
        (lambda x: np.add(x, 1, out=x.astype(int)), "cannot be written"),
        (lambda x: x[0, 0], "too many indices"),
        (lambda x: x[np.array([9])], "out of range"),
    ],
)
def test_errors(fn, message):
    with pytest.raises(sf.Error, match=message):
        sf.jit(fn)(r(4))


@traced_only
def test_a_read_only_array_is_not_written():
    x = r(3)
    x.flags.writeable = False
    with pytest.raises(sf.ArgumentError, match="read-only"):
        sf.jit(lambda x: x.fill(1))(x)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_pytorch_is_not_needed():
    script = """
import sys
sys.modules["torch"] = None
import numpy as np, shapefuse as sf
print(sf.jit(lambda x: (x * 2).sum())(np.arange(4)))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"12\n"
