"""Tensors made from scalars: constants, ranges and random numbers."""

import math

from shapefuse import _C
from shapefuse._builder import Shape
from shapefuse._operators import creation
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item, Lowering, host_scalar
from shapefuse.nvfuser._ops.table import (
    Extents,
    MaybeScalar,
    Scalar,
    Tensor,
    Type,
    operator,
    require_category,
)
from shapefuse.nvfuser._types import Category


@operator(size="shape", arg="fill_value")
def full(lowering: Lowering, shape: Extents, fill_value: Scalar, dtype: Type) -> Item:
    parts = lowering.values(fill_value, types.supported(dtype))
    return Item(dtype, tuple(part.expand(shape) for part in parts))


@operator()
def iota(
    lowering: Lowering,
    length: Scalar,
    start: MaybeScalar = None,
    step: MaybeScalar = None,
    dtype: Type = DataType.Int,
) -> Item:
    require_category(types.supported(dtype), Category.INTEGER, Category.FLOAT)
    require_category(length.dtype, Category.INTEGER)
    start, step = start or host_scalar(dtype, 0), step or host_scalar(dtype, 1)
    for name, x in (("start", start), ("step", step)):
        if x.category is not types.category(dtype):
            raise _C.DTypeError(f"the {name} is {x.dtype}, but the result is {dtype}. Cast it.")
        if x.is_constant and not math.isfinite(x.real):
            raise _C.ArgumentError(f"the {name} is {x.real}. Use a finite one.")
    if step.is_constant and step.real == 0:
        raise _C.ArgumentError("the step is 0. Use another, or `full` for equal elements.")
    exact = DataType.Double if types.category(dtype) is Category.FLOAT else DataType.Int
    counts = lowering.iota(lowering.size(length)).to(types.storage(exact))
    steps = counts * lowering.value(step, exact) + lowering.value(start, exact)
    return Item(dtype, (steps.to(types.storage(dtype)),))


def _start_drawing(
    lowering: Lowering, dtype: DataType, seed: Item | None, offset: Item | None
) -> None:
    require_category(types.supported(dtype), Category.FLOAT)
    if (seed is None) != (offset is None):
        raise _C.ArgumentError(
            "only one of rng_seed and rng_offset is given. Give both or neither."
        )
    lowering.start_stream(*(lowering.value(x, DataType.Int) for x in (seed, offset) if x))


def _normal(lowering: Lowering, shape: Shape, dtype: DataType) -> Item:
    return Item(dtype, (creation.randn(lowering, shape, dtype=types.storage(dtype)),))


def _uniform(lowering: Lowering, shape: Shape, dtype: DataType) -> Item:
    return Item(dtype, (creation.rand(lowering, shape, dtype=types.storage(dtype)),))


@operator(low="minval", high="maxval")
def uniform(
    lowering: Lowering,
    minval: Scalar,
    maxval: Scalar,
    shape: Extents,
    dtype: Type = DataType.Float,
    *,
    rng_seed: MaybeScalar = None,
    rng_offset: MaybeScalar = None,
) -> Item:
    _start_drawing(lowering, dtype, rng_seed, rng_offset)
    wide = types.widened(dtype)
    low, high = lowering.value(minval, wide), lowering.value(maxval, wide)
    drawn = lowering.value(_uniform(lowering, shape, dtype), wide) * (high - low) + low
    return Item(dtype, (drawn.to(types.storage(dtype)),))


@operator()
def normal(
    lowering: Lowering,
    mean: Scalar,
    std: Scalar,
    shape: Extents,
    dtype: Type = DataType.Float,
    *,
    rng_seed: MaybeScalar = None,
    rng_offset: MaybeScalar = None,
) -> Item:
    _start_drawing(lowering, dtype, rng_seed, rng_offset)
    wide = types.widened(dtype)
    drawn = _normal(lowering, shape, wide).real * lowering.value(std, wide)
    return Item(dtype, ((drawn + lowering.value(mean, wide)).to(types.storage(dtype)),))


@operator()
def rand_like(
    lowering: Lowering, arg: Tensor, rng_seed: MaybeScalar = None, rng_offset: MaybeScalar = None
) -> Item:
    _start_drawing(lowering, arg.dtype, rng_seed, rng_offset)
    return _uniform(lowering, arg.shape, arg.dtype)


@operator()
def randn_like(
    lowering: Lowering, arg: Tensor, rng_seed: MaybeScalar = None, rng_offset: MaybeScalar = None
) -> Item:
    _start_drawing(lowering, arg.dtype, rng_seed, rng_offset)
    return _normal(lowering, arg.shape, arg.dtype)
