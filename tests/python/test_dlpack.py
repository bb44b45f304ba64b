"""The C API's DLPack functions, with NumPy at the other end."""

import ctypes as c

import numpy as np
import pytest

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
RELEASE = c.CFUNCTYPE(None, c.c_void_p, c.c_void_p)
capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)
new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)


class Tensor(c.Structure):
    _fields_ = (
        *((name, c.c_void_p) for name in ("data", "owner")),
        *((name, c.c_int) for name in ("dtype", "kind", "index", "rank")),
        *((name, c.c_int64 * 16) for name in ("sizes", "strides")),
    )


class Host(c.Structure):
    _fields_ = (("before", c.c_void_p * 3), ("release", RELEASE), ("after", c.c_void_p * 16))


class Error(c.Structure):
    _fields_ = (("status", c.c_int), ("message", c.c_char * 2048))


class Exported:
    def __init__(self, managed):
        self.managed = managed

    def __dlpack__(self, **_options):
        return new_capsule(self.managed, b"dltensor_versioned", None)


@pytest.fixture(scope="module")
def library(build_folder):
    return c.CDLL(str(build_folder / "libshapefuse.so"))


def imported(library, array):
    tensor, error, capsule = Tensor(), Error(), array.__dlpack__()
    source = c.c_void_p(capsule_pointer(capsule, b"dltensor"))
    if library.sf_from_dlpack(source, c.byref(tensor), c.byref(error)):
        raise ValueError(error.message.decode())
    return tensor


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "bfloat16"])
def test_a_view_goes_in_and_out_and_is_released_once(library, dtype):
    array = (np.arange(60) % 7).astype(dtype).reshape(3, 4, 5).transpose(2, 0, 1)[1:, ::-1, ::2]
    tensor = imported(library, array)
    assert (DTYPES[tensor.dtype], tensor.data) == (dtype, array.ctypes.data)
    assert (tensor.sizes[: tensor.rank], tensor.strides[:3]) == ([4, 3, 2], [1, -20, 10])

    released, managed = [], c.c_void_p()
    host = Host(release=RELEASE(lambda _context, owner: released.append(owner)))
    tensor.owner = 42
    assert not library.sf_to_dlpack(c.byref(tensor), c.byref(host), c.byref(managed), None)
    again = np.from_dlpack(Exported(managed))
    assert (again.dtype, again.tolist(), tensor.owner) == (array.dtype, array.tolist(), None)
    assert released == []
    del again
    assert released == [42]


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros(2, np.complex64), "DLPack type 5 with 64 bits"),
        (np.zeros(2, np.uint16), "DLPack type 1 with 16 bits"),
        (np.zeros((1,) * 17), "17 axes"),
    ],
)
def test_refuses_what_it_cannot_compute_in(library, array, words):
    with pytest.raises(ValueError, match=words):
        imported(library, array)
