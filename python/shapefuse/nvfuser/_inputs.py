"""What a definition says of its inputs."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shapefuse import _C
from shapefuse._builder import Size, parameter
from shapefuse._dtypes import extreme
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item, Lowering, Window
from shapefuse.nvfuser._layout import compute_tensor_descriptor, innermost_first
from shapefuse.nvfuser._storage import is_native, stored_shape, unpacked
from shapefuse.nvfuser._types import Category
from shapefuse.nvfuser.pytorch_utils import nvfuser_dtype_to_torch_dtype

_SYMBOLIC = -1
_TYPICAL_SIZE = 1024


def _integers(name: str, given: Any) -> tuple[int, ...]:
    if not isinstance(given, Sequence) or not all(
        isinstance(x, numbers.Integral) and -(1 << 63) <= int(x) < 1 << 63 for x in given
    ):
        raise TypeError(f"define_tensor: '{name}' must be a list of 64-bit ints, not {given!r}.")
    return tuple(map(int, given))


def _described(given: Any) -> str:
    if isinstance(given, torch.Tensor):
        return f"a {given.dtype} tensor of rank {given.dim()}"
    return f"the {type(given).__name__} {given!r}"


@dataclass(frozen=True)
class TensorInput:
    shape: tuple[int, ...]
    contiguity: tuple[bool | None, ...]  # outermost in memory first
    dtype: DataType
    is_cpu: bool
    stride_order: tuple[int, ...]  # empty if row-major

    @staticmethod
    def from_shape(
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorInput:
        sizes = _integers("shape", shape)
        if any(size < _SYMBOLIC for size in sizes):
            raise _C.ShapeError(
                f"define_tensor: the shape {list(sizes)} has a size below -1. Use -1 for a size "
                "that is known only at run time."
            )
        if is_cpu and sizes:
            raise _C.DeviceError(
                "define_tensor: is_cpu marks a tensor of rank 0 that stays on the CPU beside CUDA "
                "tensors. Leave it out: a definition runs where its inputs are."
            )
        axes = innermost_first(_integers("stride_order", stride_order), len(sizes))
        if isinstance(contiguity, bool) or contiguity in ([], ()):
            contiguity = [None if sizes[axis] == 1 else bool(contiguity) for axis in reversed(axes)]
        if not isinstance(contiguity, Sequence) or any(
            x not in (True, False, None) for x in contiguity
        ):
            raise TypeError(f"define_tensor: {contiguity!r} is no bool, or list of bools and None.")
        if len(contiguity) != len(sizes):
            raise _C.ShapeError(
                f"define_tensor: contiguity has {len(contiguity)} entries, and the shape "
                f"{len(sizes)}. Give one for each axis."
            )
        order = tuple(axes.index(axis) for axis in range(len(sizes)))
        is_row_major = axes == sorted(axes, reverse=True)
        return TensorInput(
            sizes,
            tuple(None if x is None else bool(x) for x in contiguity),
            types.supported(dtype),
            bool(is_cpu),
            () if is_row_major else order,
        )

    @staticmethod
    def from_strides(
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorInput:
        sizes = _integers("sizes", sizes)
        if any(size < 0 for size in sizes):
            raise _C.ShapeError(f"define_tensor: {list(sizes)} has a negative size. Use `shape=`.")
        contiguity, order = compute_tensor_descriptor(sizes, _integers("strides", strides))
        shape = [size if static_sizes or size == 1 else _SYMBOLIC for size in sizes]
        return TensorInput.from_shape(shape, contiguity, dtype, is_cpu, order)

    def source(self) -> str:
        order = f", stride_order={list(self.stride_order)}" if self.stride_order else ""
        return (
            f"fd.define_tensor(shape={list(self.shape)}, contiguity={list(self.contiguity)}, "
            f"dtype={self.dtype}, is_cpu={self.is_cpu}{order})"
        )

    def check(self, position: int, given: Any) -> None:
        dtype, rank = nvfuser_dtype_to_torch_dtype(self.dtype), len(self.shape)
        if isinstance(given, torch.Tensor) and given.dtype is dtype and given.dim() == rank:
            return
        only_rank = isinstance(given, torch.Tensor) and given.dtype is dtype
        raise (_C.ShapeError if only_rank else _C.DTypeError)(
            f"input {position} is {_described(given)}, but it was defined as a {dtype} tensor of "
            f"rank {rank}. Pass one, or define it otherwise."
        )

    def made_up(self, size: int, device: torch.device) -> torch.Tensor:
        """Uninitialised, and as dense as the declaration allows."""
        sizes = [size if each == _SYMBOLIC else each for each in self.shape]
        strides, dense = [0] * len(sizes), 1
        axes = innermost_first(self.stride_order, len(sizes))
        for axis, is_contiguous in zip(axes, reversed(self.contiguity), strict=True):
            if is_contiguous is not None:
                strides[axis], dense = dense, dense * sizes[axis]
        dtype = nvfuser_dtype_to_torch_dtype(self.dtype)
        place = "cpu" if self.is_cpu else device
        return torch.empty_strided(sizes, strides, dtype=dtype, device=place)

    def is_passed_as_number(self, on_gpu: bool) -> bool:
        return self.is_cpu and on_gpu and not types.is_complex(self.dtype)

    def declare(self, lowering: Lowering, position: int, name: str, example: Any) -> Item:
        env, stored = lowering.env, types.storage(self.dtype)
        if self.is_passed_as_number(lowering.on_gpu):
            return Item(self.dtype, (lowering.scalar_input(parameter(position), name, stored),))
        hints = [None] * len(self.shape) if example is None else example.shape
        sizes: list[Size] = [
            env.symbol(f"{name}_size{axis}", hint=hint) if size == _SYMBOLIC else size
            for axis, (size, hint) in enumerate(zip(self.shape, hints, strict=True))
        ]
        strides: list[Size] = [0] * len(sizes)
        typical, expanded = 1 + types.is_complex(self.dtype), set()
        dense: Size = typical
        axes = innermost_first(self.stride_order, len(sizes))
        for axis, is_contiguous in zip(axes, reversed(self.contiguity), strict=True):
            if self.shape[axis] == 1:
                strides[axis] = dense
            elif is_contiguous is None:
                expanded.add(axis)
            else:
                if not is_contiguous:
                    dense = env.symbol(f"{name}_stride{axis}")
                    env.suggest(dense, typical)
                strides[axis], dense = dense, dense * sizes[axis]
                extent = _TYPICAL_SIZE if self.shape[axis] == _SYMBOLIC else self.shape[axis]
                typical = min(typical * max(extent, 2), 1 << 48)
                lowering.rigid_sizes.add(sizes[axis])
        shape = stored_shape(self.dtype, sizes)
        strides += [1] * (len(shape) - len(sizes))
        whole = lowering.input(parameter(position), name, stored, shape, strides)
        lowering.inputs[position] = whole
        if example is not None:
            lowering.example_layouts[position] = example.shape, example.stride()
        window = Window(position, strides) if is_native(self.dtype) else None
        return replace(unpacked(whole, self.dtype), expanded=frozenset(expanded), window=window)


@dataclass(frozen=True)
class ScalarInput:
    dtype: DataType

    def source(self) -> str:
        return f"fd.define_scalar(None, dtype={self.dtype})"

    def made_up(self, size: int, _: torch.device) -> int:
        return size

    def check(self, position: int, given: Any) -> None:
        kind = (numbers.Integral, numbers.Integral, numbers.Real, numbers.Complex)
        if not isinstance(given, kind[types.category(self.dtype)]):
            raise _C.DTypeError(
                f"input {position} is {_described(given)}, but it was defined as a {self.dtype} "
                "scalar. Pass such a number, or define it otherwise."
            )

    def declare(self, lowering: Lowering, position: int, name: str, example: Any) -> Item:
        stored, source = types.storage(self.dtype), parameter(position)
        if types.category(self.dtype) is Category.INTEGER and self.dtype is not DataType.UInt64:
            is_narrow = self.dtype is DataType.Int32
            low, high = (int(extreme(stored, top)) if is_narrow else None for top in (False, True))
            hint = None if example is None else int(example)
            symbol = lowering.env.symbol(name, low, high, hint)
            lowering.size_input(source, name, symbol)
            return Item(self.dtype, (symbol,), is_tensor=False)
        parts = [lowering.scalar_input(source, name, stored)]
        if types.is_complex(self.dtype):
            parts.append(lowering.scalar_input(lowering.extra_parameter(), f"{name}_imag", stored))
        return Item(self.dtype, tuple(parts), is_tensor=False)


Input = TensorInput | ScalarInput
