"""Between PyTorch's types and nvFuser's."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from shapefuse import _C
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._types import number_type

__all__ = [
    "nvfuser_dtype_to_torch_dtype",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

_FROM_TORCH: dict[Any, DataType] = {
    torch.float64: DataType.Double,
    torch.float32: DataType.Float,
    torch.float16: DataType.Half,
    torch.bfloat16: DataType.BFloat16,
    torch.int64: DataType.Int,
    torch.int32: DataType.Int32,
    torch.uint64: DataType.UInt64,
    torch.bool: DataType.Bool,
    torch.complex64: DataType.ComplexFloat,
    torch.complex128: DataType.ComplexDouble,
    torch.float8_e4m3fn: DataType.Float8_e4m3fn,
    torch.float8_e5m2: DataType.Float8_e5m2,
    torch.float8_e8m0fnu: DataType.Float8_e8m0fnu,
    torch.float4_e2m1fn_x2: DataType.Float4_e2m1fn_x2,
}
_TO_TORCH = {DataType.Index: torch.int64} | {ours: theirs for theirs, ours in _FROM_TORCH.items()}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Takes a `torch.dtype`, or one of Python's number types."""
    if dtype in (bool, int, float, complex):
        return number_type(dtype())  # type: ignore[operator]
    if dtype not in _FROM_TORCH:
        raise _C.DTypeError(f"nvFuser's API has no DataType for {dtype}. Convert the tensor.")
    return _FROM_TORCH[dtype]


def nvfuser_dtype_to_torch_dtype(dtype: DataType) -> torch.dtype:
    if dtype not in _TO_TORCH:
        raise _C.DTypeError(f"PyTorch has no dtype for {dtype}.")
    return _TO_TORCH[dtype]


def python_scalar_to_nvfuser_dtype(a: complex) -> DataType:
    return number_type(a)


def retry_on_oom_or_skip_test(func: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a test once more, with memory freed, if it runs out; and skips it the second time."""

    @functools.wraps(func)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        for _ in range(2):
            try:
                return func(*args, **kwargs)
            except (torch.OutOfMemoryError, _C.OutOfMemoryError) as error:
                reason = f"out of memory: {error}"
            gc.collect()
            torch.cuda.empty_cache()
        import pytest  # only tests need it

        pytest.skip(reason)

    return retrying
