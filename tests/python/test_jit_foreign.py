"""sf.jit on other libraries' arrays, which it takes through DLPack."""

import ctypes
import weakref

import numpy as np
import pytest
import torch
from test_dlpack import capsule_pointer
from test_jit_numpy import assert_same, r, softmax

import shapefuse as sf
from shapefuse._jit.core import foreign

pytestmark = pytest.mark.usefixtures("target")
on_cpu = pytest.mark.parametrize("target", ["interpreter"], indirect=True)
on_gpu = pytest.mark.parametrize("target", ["cuda"], indirect=True)
anywhere = pytest.mark.parametrize("target", ["interpreter", "cuda"], indirect=True)
libraries = pytest.mark.parametrize("library", [np, torch])


@pytest.fixture(autouse=True)
def _fresh():
    sf.reset_stats()


class Foreign:
    """An array of some other library, which shows only the DLPack protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(array)


@on_cpu
def test_dlpack_arrays_come_back_as_their_own_kind():
    fast = sf.jit(lambda pair, scale: {"y": softmax(pair[0] + pair[1]) * scale})
    for rows in (2, 5):
        x, y = r(rows, 3), r(rows, 3)
        got = fast((Foreign(x), y), scale=rows / 2)["y"]
        assert type(got) is Foreign
        assert_same(got.array, softmax(x + y) * (rows / 2))
    assert sf.stats()["traces"] == 1


@pytest.mark.parametrize("target", ["interpreter", "cuda"], indirect=True)
def test_dlpack_arrays_with_either_library_s_operators(device):
    x = torch.randn(3, 4, device=device)
    for fn in (softmax, lambda x: torch.softmax(x, -1)):
        torch.testing.assert_close(torch.as_tensor(sf.jit(fn)(Foreign(x)).array), x.softmax(-1))


def values(x):
    return np.from_dlpack(x).tolist()


def bump(library):
    return sf.jit(lambda x: library.add(x, 1, out=x))


@on_cpu
@libraries
def test_a_read_only_array_is_never_written(library):
    fast, array = bump(library), np.zeros(3)
    given = Foreign(array)
    assert fast(given) is given
    array.flags.writeable = False
    with pytest.raises(sf.ArgumentError, match="read-only"):
        fast(given)
    tail = np.from_dlpack(sf.jit(lambda x: library.swapaxes(x, 0, 0)[1:])(given))
    assert not (tail.flags.writeable and np.shares_memory(tail, array))
    assert array.tolist() == [1, 1, 1]


@on_cpu
@libraries
@pytest.mark.parametrize("key", [np.s_[::-1], np.s_[:, ::-2], np.s_[:1:-1, ::-1], np.s_[:0, ::-1]])
def test_negative_strides_are_read_and_written(library, key):
    array, want = np.arange(12.0).reshape(3, 4), np.arange(12.0).reshape(3, 4)
    assert values(sf.jit(lambda x: library.abs(x))(Foreign(array[key]))) == want[key].tolist()
    bump(library)(Foreign(array[key]))
    want[key] += 1
    assert_same(array, want)


@on_cpu
def test_a_reversed_array_that_is_written_through_another_is_refused():
    array = np.arange(4.0)
    with pytest.raises(sf.ArgumentError, match="share memory"):
        sf.jit(lambda a, b: torch.abs(a.add_(1)) + b)(Foreign(array), Foreign(array[::-1]))


@on_cpu
@libraries
def test_one_array_given_twice(library):
    given = Foreign(np.zeros(2))
    assert values(sf.jit(lambda a, b: library.add(a, 1, out=a) + b)(given, given)) == [2, 2]


class Offset(Foreign):
    """A producer from before DLPack 1.0, which points into its memory by an offset."""

    def __init__(self, array, offset):
        self.array, self.offset = array, offset

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        ctypes.c_uint64.from_address(capsule_pointer(capsule, b"dltensor") + 40).value = self.offset
        return capsule


@on_cpu
@libraries
def test_offsets_alignment_and_byte_order(library):
    fast, array = sf.jit(lambda x: library.abs(x)), np.arange(4.0)
    assert values(fast(Offset(array[:3], 8))) == [1, 2, 3]
    with pytest.raises(sf.ArgumentError, match="not aligned"):
        fast(Offset(array[:3], 3))
    with pytest.raises(sf.ArgumentError, match="byte order"):
        fast(Foreign(array.astype(">f8")))


class Unsigned(Foreign):
    """A producer that divides its stride in bytes without the sign, as CuPy has done."""

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        strides = ctypes.c_void_p.from_address(capsule_pointer(capsule, b"dltensor") + 32)
        stride = self.array.strides[0] % 2**64 // self.array.itemsize
        ctypes.c_int64.from_address(strides.value).value = stride
        return capsule


@on_cpu
def test_a_negative_stride_that_lost_its_sign():
    assert values(sf.jit(torch.abs)(Unsigned(np.arange(3.0)[::-1]))) == [2, 1, 0]


@on_cpu
def test_reversed_results_where_tensors_stand_for_the_arrays(monkeypatch):
    """They do on a GPU."""

    def function(x):
        y = x + 1
        return x[::-1], y, y[:, ::-2]

    monkeypatch.setattr(foreign, "as_ndarray", foreign.as_tensor)
    x = r(3, 4)
    assert list(map(values, sf.jit(function)(Foreign(x)))) == list(map(values, function(x)))


@on_cpu
def test_a_masked_array_is_refused():
    with pytest.raises(sf.ArgumentError, match="MaskedArray"):
        sf.jit(np.sum)(np.ma.array([1.0, 2.0], mask=[0, 1]))


@on_cpu
def test_an_array_lives_as_long_as_a_view_of_it():
    fast = sf.jit(lambda x: torch.narrow(x, 0, 1, 2))
    fast(Foreign(np.arange(4.0)))
    array = np.arange(4.0)
    reference, view = weakref.ref(array), fast(Foreign(array))
    del array
    assert (reference() is not None, values(view)) == (True, [1, 2])
    del view
    assert reference() is None


@on_cpu
def test_a_captured_array_is_read_and_written_by_every_call():
    state = {"total": Foreign(np.zeros(2))}

    def accumulate(x):
        state["total"] += x

    fast = sf.jit(accumulate)
    for _ in range(2):
        state["total"] = Foreign(array := np.zeros(2))
        fast(np.ones(2)), fast(np.ones(2))
        assert array.tolist() == [2, 2]
    assert sf.stats()["traces"] == 1


@anywhere
def test_jax_s_arrays_are_immutable(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def function(x):
        old, y = x, jnp.exp(x)
        kept = y
        x += 1
        y *= 2
        return old, x, kept, y, x[::-1], old[::2], jnp.broadcast_to(y, (2, 4)), y.sum()

    place = jax.devices("gpu" if str(device).startswith("cuda") else "cpu")[0]
    x = jax.device_put(np.arange(4, dtype=np.float32), place)
    for got, want in zip(sf.jit(function)(x), function(x), strict=True):
        assert isinstance(got, jax.Array)
        np.testing.assert_allclose(got, want, rtol=1e-5)
    for library in (np, torch):
        with pytest.raises(sf.ArgumentError, match="read-only"):
            bump(library)(x)
    assert (x + 0).tolist() == [0, 1, 2, 3]


@on_gpu
@libraries
def test_calls_are_ordered_on_cupy_s_stream_both_ways(library):
    cupy = pytest.importorskip("cupy")

    def slow(x, w):
        x += library.sum(w @ w @ w) * 0 + 1

    with cupy.cuda.Stream(non_blocking=True):
        fast, x, w = sf.jit(slow), cupy.zeros(8, "f"), cupy.zeros((4096, 4096), "f")
        for step in range(1, 4):
            for _ in range(100):
                w *= 0
            x *= 2
            fast(x, w)
            assert x.get()[0] == 2**step - 1


@on_gpu
@libraries
def test_a_reversed_array_on_a_gpu(library):
    cupy = pytest.importorskip("cupy")
    x = cupy.arange(4.0)
    assert sf.jit(lambda x: library.abs(x))(x[::-1]).tolist() == [3, 2, 1, 0]
    bump(library)(x[:1:-1])
    assert x.tolist() == [0, 1, 3, 4]
    assert sf.jit(lambda x: x[::-1])(x).tolist() == [4, 3, 1, 0]
