"""NumPy as the library that a program's tensors come from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapefuse import _C
from shapefuse._dtypes import DTYPES, NOT_IN_NUMPY

Sizes = tuple[int, ...]


def _allocate(sizes: Sizes, strides: Sizes, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    if dtype is None:
        raise _C.DTypeError("NumPy has no bfloat16 or float8. Use float32, or PyTorch tensors.")
    last = (
        0
        if 0 in sizes
        else sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    )
    memory = np.empty(last + 1, dtype)
    return np.ndarray(sizes, dtype, memory, 0, [stride * dtype.itemsize for stride in strides])


class _Window:
    """Shows NumPy a window on an array's memory, and keeps that array alive."""

    def __init__(self, base: NDArray[Any], interface: dict[str, Any]) -> None:
        self.base = base
        self.__array_interface__ = interface


def _view_as(
    base: NDArray[Any], sizes: Sizes, strides: Sizes, byte_offset: int, dtype: np.dtype[Any]
) -> NDArray[Any]:
    address, read_only = base.__array_interface__["data"]
    interface = {
        "version": 3,
        "data": (address + byte_offset, read_only),
        "typestr": dtype.str,
        "shape": sizes,
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(_Window(base, interface))


def _view(base: NDArray[Any], sizes: Sizes, strides: Sizes, offset: int) -> NDArray[Any]:
    return _view_as(base, sizes, strides, offset * base.itemsize, base.dtype)


def _matmul(a: NDArray[Any], b: NDArray[Any], *_bias_and_attributes: Any) -> NDArray[Any]:
    """The only product that NumPy's functions make. It has no bias."""
    return a @ b


LIBRARY = (_matmul,)
FRAMEWORK = _C.Framework(
    cuda_index=-1,
    tensor_type=np.ndarray,
    dtypes=tuple(None if dtype in NOT_IN_NUMPY else np.dtype(dtype.name) for dtype in DTYPES),
    allocate=_allocate,
    view=_view,
    view_as=_view_as,
    copy=np.copyto,
    allocate_row_major=np.empty,
)
