"""The types that a graph lacks. A complex tensor enters and leaves it as a real one with a last
axis of size 2, and a UInt64 tensor as an int64 one."""

import torch

from shapefuse._builder import Shape, Size, Value
from shapefuse._operators import views
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item


def is_native(dtype: DataType) -> bool:
    return not types.is_complex(dtype) and dtype is not DataType.UInt64


def stored_shape(dtype: DataType, shape: Shape) -> list[Size]:
    return [*shape, 2] if types.is_complex(dtype) else list(shape)


def stored_strides(dtype: DataType, strides: Shape) -> list[Size]:
    return [*(2 * stride for stride in strides), 1] if types.is_complex(dtype) else list(strides)


def packed(x: Item) -> Value:
    if len(x.parts) == 1:
        return x.real
    return x.real.builder.cat([part.reshape([*part.shape, 1]) for part in x.parts], -1)


def unpacked(x: Value, dtype: DataType) -> Item:
    parts = [views.select(x, -1, part) for part in (0, 1)] if types.is_complex(dtype) else [x]
    return Item(dtype, tuple(parts))


def to_stored(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach().resolve_conj())
    return tensor.view(torch.int64) if tensor.dtype is torch.uint64 else tensor


def from_stored(tensor: torch.Tensor, dtype: DataType) -> torch.Tensor:
    if dtype is DataType.UInt64:
        return tensor.view(torch.uint64)
    if not types.is_complex(dtype):
        return tensor
    if not tensor.numel():
        return tensor.new_empty(tensor.shape[:-1], dtype=tensor.dtype.to_complex())
    *outer, innermost = tensor.stride()
    if innermost != 1 or any(step % 2 for step in (*outer, tensor.storage_offset())):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(tensor)
