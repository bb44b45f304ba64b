"""Reductions, scans and normalisation."""

from collections.abc import Callable, Sequence
from typing import Any

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse._dtypes import INT64, math_type
from shapefuse._operators import complex_math, norms
from shapefuse._operators import reductions as real
from shapefuse._operators.axes import count_over
from shapefuse._operators.complex_math import Complex
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item, Lowering
from shapefuse.nvfuser._ops.table import (
    Arguments,
    Axes,
    Flag,
    Int,
    MaybeAxes,
    MaybeScalar,
    MaybeTensor,
    Scalar,
    Tensor,
    Type,
    distinct_axes,
    operator,
    require_category,
    require_ordered,
    wrap,
)
from shapefuse.nvfuser._types import Category


def _reduced_axes(lowering: Lowering, x: Item, dims: Sequence[int] | None) -> list[int]:
    if dims is not None and not dims:
        raise _C.ShapeError("`dims` is empty. Name an axis, or leave `dims` out to reduce all.")
    named = distinct_axes(range(x.rank) if dims is None else dims, max(x.rank, 1))
    axes = sorted(named) if x.rank else []
    lowering.summed_counts.append(count_over(x.real, axes))
    lowering.reduced_shapes.append((x.shape, axes))
    return axes


def _combined(x: Item, op: str, combine: Callable[[Value, str], Value]) -> Item:
    """A complex product multiplies the lengths and adds the angles."""
    if op in ("maximum", "minimum"):
        require_ordered(x.dtype)
    if op != "mul" or not types.is_complex(x.dtype):
        return x.map(lambda part: combine(part, op))
    z = complex_math.widened(Complex(*x.parts))
    length, turn = combine(complex_math.magnitude(z), "mul"), combine(complex_math.angle(z), "add")
    return Item(x.dtype, tuple(part.to(x.real.dtype) for part in complex_math.polar(length, turn)))


def _dtype_may_come_second(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    if len(args) == 2 and isinstance(args[1], DataType):
        return args[:1], {"dtype": args[1], **kwargs}
    return args, kwargs


def _define_reduction(name: str, op: str) -> None:
    @operator(name, adapt=_dtype_may_come_second, dim="dims", axes="dims", axis="dims")
    def reduction(
        lowering: Lowering,
        arg: Tensor,
        dims: MaybeAxes = None,
        keepdim: Flag = False,
        dtype: Type = DataType.Null,
    ) -> Item:
        if op in ("maximum", "minimum"):
            if dtype is not DataType.Null:
                raise _C.DTypeError("a dtype is not accepted. Cast the operand or the result.")
        elif dtype is not DataType.Null:
            arg = lowering.cast(arg, dtype)
        elif arg.category <= Category.INTEGER:
            arg = lowering.cast(arg, DataType.Int)
        axes = _reduced_axes(lowering, arg, dims)
        return _combined(arg, op, lambda part, by: part.reduce(by, axes, keepdim))


def _define_scan(name: str, op: str) -> None:
    @operator(name)
    def scan(lowering: Lowering, arg: Tensor, dim: Int, init: MaybeScalar = None) -> Item:
        axes = _reduced_axes(lowering, arg, [dim])
        result = _combined(arg, op, lambda part, by: part.scan(by, *axes) if axes else part)
        if init is None:
            return result
        start = lowering.values(init, arg.dtype)
        if op == "mul" and len(start) == 2:
            return Item(arg.dtype, complex_math.mul(Complex(*result.parts), Complex(*start)))
        parts = (part.apply(op, first) for part, first in zip(result.parts, start, strict=True))
        return Item(arg.dtype, tuple(parts))


for _name, _op in (("sum", "add"), ("prod", "mul"), ("max", "maximum"), ("min", "minimum")):
    _define_reduction(_name, _op)
    _define_scan(f"cum{_name}", _op)


def _moments(
    lowering: Lowering, x: Item, dims: Sequence[int], correction: int, keepdim: bool
) -> tuple[Item, Item]:
    if correction < 0:
        raise _C.ArgumentError(f"the correction is {correction}. Use one that is not negative.")
    axes = _reduced_axes(lowering, x, dims)
    dtype = x.dtype if x.category >= Category.FLOAT else DataType.Float
    variances, means = zip(
        *(
            real.var_mean(part, axes, correction=correction, keepdim=keepdim)
            for part in lowering.values(x, dtype)
        ),
        strict=True,
    )
    return Item(types.real_type(dtype), (sum(variances[1:], variances[0]),)), Item(dtype, means)


@operator(dim="dims", axes="dims")
def var(
    lowering: Lowering, arg: Tensor, dims: Axes, correction: Int = 1, keepdim: Flag = False
) -> Item:
    return _moments(lowering, arg, dims, correction, keepdim)[0]


@operator(dim="dims", axes="dims")
def var_mean(
    lowering: Lowering, arg: Tensor, dims: Axes, correction: Int = 1, keepdim: Flag = False
) -> tuple[Item, Item]:
    if arg.dtype in types.NARROW_FLOATS:
        raise _C.DTypeError(f"{arg.dtype} is not allowed here. Cast to Float first.")
    return _moments(lowering, arg, dims, correction, keepdim)


@operator(dim="dims", axes="dims")
def welford(lowering: Lowering, arg: Tensor, dims: Axes) -> tuple[Item, Item, Item]:
    """The mean, the sum of squared deviations and the count."""
    variance, mean = _moments(
        lowering, lowering.cast(arg, types.floating(arg.dtype)), dims, 0, False
    )
    count = lowering.full(
        mean.shape, count_over(arg.real, distinct_axes(dims, arg.rank) if arg.rank else []), INT64
    )
    squares = count.eq(0).select(0, variance.real * count.to(variance.real.dtype))
    return mean, Item(variance.dtype, (squares,)), Item(DataType.Index, (count,))


@operator()
def batch_norm(
    lowering: Lowering,
    arg: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    momentum: Scalar,
    eps: Scalar,
    training: Flag,
    channels_last: Flag = False,
) -> tuple[Item, Item, Item]:
    """The result, the mean and 1 / std. Training updates the running statistics in place."""
    require_category(arg.dtype, Category.FLOAT)
    if (running_mean is None) != (running_var is None) or not (training or running_mean):
        raise _C.ArgumentError("give both running statistics or, in training only, neither.")
    dtype, channel = types.widened(arg.dtype), wrap(-1 if channels_last else 1, arg.rank)
    axes = _reduced_axes(lowering, arg, [axis for axis in range(arg.rank) if axis != channel])
    kept = [size if axis == channel else 1 for axis, size in enumerate(arg.shape)]
    x, epsilon = lowering.value(arg, dtype), lowering.value(eps, dtype)

    def per_channel(vector: Item) -> Value:
        return lowering.value(vector, dtype).reshape(kept)

    if training:
        y, mean, rstd = norms.standardise(x, axes, epsilon)
        if running_mean and running_var:
            count, centred = count_over(x, axes), x - mean
            unbiased = (centred * centred).reduce("add", axes, keep=True) / (count - 1)
            share = lowering.value(momentum, dtype).to(math_type(x.dtype))
            for running, found in ((running_mean, mean), (running_var, unbiased)):
                moved = (
                    per_channel(lowering.write_backs.get(running, running)) * (1 - share)
                    + found * share
                )
                update = Item(dtype, (moved.reshape(running.shape),))
                lowering.write_backs[running] = lowering.cast(update, running.dtype)
    else:
        assert running_mean and running_var
        mean, rstd = per_channel(running_mean), (per_channel(running_var) + epsilon).apply("rsqrt")
        y = (x - mean) * rstd
    y = y * per_channel(weight) if weight else y
    y = y + per_channel(bias) if bias else y
    channels = [arg.shape[channel]]
    return Item(dtype, (y,)), *(Item(dtype, (v.reshape(channels),)) for v in (mean, rstd))  # type: ignore[return-value]
