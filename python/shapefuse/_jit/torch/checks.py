"""What PyTorch's kernels demand of their arguments, where a mistake could pass for a result.

Eager is asked only about the call that is traced, after the operator table has taken its arguments
on trust. Each check here takes the builder and then the operator's arguments, and every call tests
what it says of sizes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shapefuse import _C
from shapefuse._builder import Builder, Operand, Shape, Value
from shapefuse._dtypes import BOOL, UINT8, DType
from shapefuse._operators import views
from shapefuse._operators.axes import replaced, wrap_axis

Check = Callable[..., None]

CHECKS: dict[str, list[Check]] = {}  # by overload, or by operator for all of its overloads


def _checks(*names: str) -> Callable[[Check], Check]:
    def decorate(check: Check) -> Check:
        for name in names:
            CHECKS.setdefault(name, []).append(check)
        return check

    return decorate


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise _C.ArgumentError(message)


def _require_shape(x: Value, shape: Shape, reason: str) -> None:
    x.builder.check(x.rank == len(shape), f"{reason}: rank {len(shape)}, not {x.rank}")
    for size, wanted in zip(x.shape, shape, strict=True):
        x.builder.check(size == wanted, reason)


# Settings


@_checks("gelu")
def _gelu(_builder: Builder, _x: Value, *, approximate: str = "none") -> None:
    known = approximate in ("none", "tanh")
    _require(known, f"gelu has no approximation {approximate!r}. Use 'none' or 'tanh'.")


@_checks("div")
def _div(_builder: Builder, *_operands: Operand, rounding_mode: str | None = None) -> None:
    known = rounding_mode in (None, "floor", "trunc")
    _require(known, f"div has no rounding mode {rounding_mode!r}. Use None, 'floor' or 'trunc'.")


@_checks("empty_permuted")
def _empty_permuted(_builder: Builder, shape: Shape, order: Sequence[int], **_: Any) -> None:
    _require(sorted(order) == list(range(len(shape))), f"{order} must name each axis once.")


# Dtypes


@_checks("mean", "var", "std", "var_mean", "std_mean", "linalg_vector_norm")
def _of_floats(_builder: Builder, x: Value, *_: Any, dtype: DType | None = None, **__: Any) -> None:
    if not (dtype or x.dtype).is_float:
        raise _C.DTypeError(
            f"means, variances and norms need floats, not {dtype or x.dtype}. Convert the tensor."
        )


def _is_mask(place: int, _builder: Builder, *args: Any) -> None:
    if args[place].dtype not in (BOOL, UINT8):
        raise _C.DTypeError(f"a mask must be bool, not {args[place].dtype}. Compare it with 0.")


def _has_one_dtype(place: int, _builder: Builder, *args: Any, **_: Any) -> None:
    x, source = args[0], args[place]
    if type(source) is Value and source.rank and source.dtype is not x.dtype:
        raise _C.DTypeError(
            f"{source.dtype} values cannot be put in a {x.dtype} tensor. Convert them first."
        )


_checks("where.self")(partial(_is_mask, 0))
_checks("masked_fill", "masked_scatter", "masked_select")(partial(_is_mask, 1))
_checks("index_put", "put", "masked_scatter")(partial(_has_one_dtype, 2))
_checks("index_add", "index_copy", "index_reduce")(partial(_has_one_dtype, 3))
_checks("scatter", "scatter_add", "scatter_reduce")(partial(_has_one_dtype, 3))


# Shapes


@_checks("masked_fill.Tensor", "index_fill.int_Tensor")
def _fill(_builder: Builder, *args: Any) -> None:
    _require_shape(args[-1], [], "the value to fill with must have no axes")


@_checks("cat")
def _cat(builder: Builder, parts: Sequence[Value], _dim: int = 0) -> None:
    rank = max(part.rank for part in parts)
    for part in parts:
        if part.rank != rank and not (part.rank == 1 and builder.holds(part.shape[0] == 0)):
            raise _C.ShapeError(f"cat was given ranks {part.rank} and {rank}. Reshape one.")


@_checks("repeat")
def _repeat(builder: Builder, x: Value, counts: Shape) -> None:
    builder.check(len(counts) >= x.rank, "repeat needs a count for every axis")


@_checks("constant_pad_nd")
def _constant_pad(builder: Builder, x: Value, widths: Shape, _fill: Operand = 0) -> None:
    in_pairs = len(widths) % 2 == 0 and len(widths) <= 2 * x.rank
    _require(in_pairs, "pad takes a pair of widths for each of the last axes.")
    for size, before, after in zip(x.shape[::-1], widths[::2], widths[1::2], strict=False):
        left = size + _C.sym_min(before, 0) + _C.sym_min(after, 0)
        builder.check(left >= 0, "negative widths must not remove more than an axis has")


@_checks("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def _reflection_pad(builder: Builder, x: Value, widths: Shape) -> None:
    for place, width in enumerate(widths[: 2 * x.rank]):
        builder.check(
            width < x.shape[-1 - place // 2], "a reflection must be shorter than its axis"
        )


@_checks("slice_scatter")
def _slice_scatter(_builder: Builder, x: Value, source: Value, *place: Any) -> None:
    reason = "the source of slice_scatter must have the slice's shape"
    _require_shape(source, views.slice_axis(x, *place).shape, reason)


@_checks("diagonal_scatter")
def _diagonal_scatter(_builder: Builder, x: Value, source: Value, *place: Any) -> None:
    reason = "the source of diagonal_scatter must have the diagonal's shape"
    _require_shape(source, views.diagonal(x, *place).shape, reason)


@_checks("index_add", "index_copy", "index_reduce")
def _index_update(
    builder: Builder, x: Value, dim: int, vector: Value, source: Value, *_: Any, **__: Any
) -> None:
    builder.check(vector.rank <= 1, "the indices along an axis must be a vector")
    if x.rank and source.rank:
        shape = replaced(x.shape, wrap_axis(dim, x.rank), math.prod(vector.shape))
        _require_shape(source, shape, "the source must have one slice of the tensor for each index")


@_checks("put")
def _put(builder: Builder, _x: Value, places: Value, source: Value, *_: Any) -> None:
    builder.check(math.prod(places.shape) == math.prod(source.shape), "put needs a value an index")


def _has_ranks(ranks: tuple[int, int], builder: Builder, *operands: Value, **_: Any) -> None:
    a, b = operands[-2:]
    if (a.rank, b.rank) != ranks:
        raise _C.ShapeError(f"this product takes ranks {ranks}, not {a.rank, b.rank}. Use matmul.")
    if a.rank == 3:
        builder.check(a.shape[0] == b.shape[0], "bmm needs stacks of one size")


_checks("dot.default")(partial(_has_ranks, (1, 1)))
_checks("mv.default", "addmv.default")(partial(_has_ranks, (2, 1)))
_checks("mm.default", "addmm.default")(partial(_has_ranks, (2, 2)))
_checks("bmm.default", "baddbmm.default")(partial(_has_ranks, (3, 3)))


@_checks("native_layer_norm")
def _layer_norm(builder: Builder, x: Value, shape: Shape, *weights_and_eps: Any) -> None:
    reason = "normalized_shape must be the last sizes of the input"
    builder.check(0 < len(shape) <= x.rank, reason)
    for size, wanted in zip(x.shape[-len(shape) :], shape, strict=True):
        builder.check(size == wanted, reason)
    for each in filter(None, weights_and_eps[:2]):
        _require_shape(each, shape, "the weight and bias of layer_norm must have normalized_shape")


@_checks("native_batch_norm", "_native_batch_norm_legit.default", "_batch_norm_with_update")
def _batch_norm(builder: Builder, x: Value, *vectors_and_settings: Any) -> None:
    channels, is_empty = math.prod(x.shape[1:2]), math.prod(x.shape) == 0
    for each in filter(None, vectors_and_settings[:4]):
        reason = "the weights and statistics of batch_norm must have a value for each channel"
        builder.check((math.prod(each.shape) == channels) | is_empty, reason)


@_checks("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(builder: Builder, x: Value, _target: Value, weight: Value | None, *_: Any) -> None:
    if weight is not None:
        classes = x.shape[min(1, x.rank - 1)]
        builder.check(math.prod(weight.shape) == classes, "a loss needs a weight for each class")


def _is_image(rank: int, builder: Builder, x: Value, *_window: Any) -> None:
    reason = f"pooling over {rank} axes takes a rank of {rank + 1} or {rank + 2}, not {x.rank}"
    builder.check(x.rank in (rank + 1, rank + 2), reason)


for _rank in (2, 3):
    _pools = "max_pool{}d_with_indices", "avg_pool{}d", "_adaptive_avg_pool{}d"
    _checks(*(name.format(_rank) for name in _pools))(partial(_is_image, _rank))


@_checks("avg_pool3d")
def _window_fits(builder: Builder, x: Value, window: Shape, *_: Any) -> None:
    for size, width in zip(x.shape[-3:], [*window] * 3, strict=False):
        builder.check(size >= width, "avg_pool3d's window must fit in the image, without padding")
