"""Softmax, normalisation layers and the likelihood losses, with their gradients.

The compiler recognises softmax and variance by the shapes in which they are written here.
"""

import math
from collections.abc import Sequence

from shapefuse._builder import Operand, Shape, Size, Value
from shapefuse._dtypes import FLOAT32, DType, math_type
from shapefuse._operators.axes import reduced_axes, replaced
from shapefuse._operators.promotion import composite
from shapefuse._operators.reductions import average
from shapefuse._operators.table import lowers

NO_REDUCTION, MEAN = range(2)  # a loss's reduction, which is otherwise a sum


def _wide(x: Value) -> Value:
    return x.to(math_type(x.dtype))


@composite
def softmax(x: Value, dim: int) -> Value:
    axes = reduced_axes(x, dim)
    weights = (x - x.builder.detach(x.reduce("maximum", axes, keep=True))).apply("exp")
    return weights * weights.reduce("add", axes, keep=True).apply("reciprocal")


@composite
def log_softmax(x: Value, dim: int) -> Value:
    axes = reduced_axes(x, dim)
    shifted = x - x.builder.detach(x.reduce("maximum", axes, keep=True))
    return shifted - shifted.apply("exp").reduce("add", axes, keep=True).apply("log")


lowers("_softmax")(lambda x, dim, to_float: softmax(x.to(FLOAT32) if to_float else x, dim))
lowers("_log_softmax")(lambda x, dim, to_float: log_softmax(x.to(FLOAT32) if to_float else x, dim))


@lowers("_safe_softmax")
def safe_softmax(x: Value, dim: int, dtype: DType | None = None) -> Value:
    """A row of nothing but minus infinity gives zeros."""
    x = x.to(dtype or x.dtype)
    masked = _wide(x).reduce("maximum", reduced_axes(x, dim), keep=True).eq(-math.inf)
    return masked.select(0, softmax(x, dim))


@lowers("_softmax_backward_data")
def softmax_backward(grad: Value, y: Value, dim: int, dtype: DType) -> Value:
    grad, y = _wide(grad), _wide(y)
    return (y * (grad - (grad * y).reduce("add", reduced_axes(y, dim), keep=True))).to(dtype)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(grad: Value, y: Value, dim: int, dtype: DType) -> Value:
    axes = reduced_axes(y, dim)
    known = grad.builder.sums.get((grad.id, axes[0])) if axes else None
    total = _wide(known) if known else _wide(grad).reduce("add", axes, keep=True)
    return (_wide(grad) - _wide(y).apply("exp") * total).to(dtype)


def standardise(x: Value, axes: Sequence[int], eps: Operand) -> tuple[Value, Value, Value]:
    """(x - mean) * rstd, the mean and rstd, all unrounded and with every axis kept."""
    x = _wide(x)
    mean = average(x, axes)
    centred = x - mean
    rstd = (average(centred * centred, axes) + x.builder.constant(eps, x.dtype)).apply("rsqrt")
    return centred * rstd, mean, rstd


def _affine(x: Value, weight: Value | None, bias: Value | None, shape: Shape) -> Value:
    if weight is not None:
        x = x * weight.to(x.dtype).reshape(shape)
    return x if bias is None else x + bias.to(x.dtype).reshape(shape)


@lowers("native_layer_norm")
def layer_norm(
    x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: Operand
) -> tuple[Value, Value, Value]:
    first = x.rank - len(shape)
    normed, mean, rstd = standardise(x, list(range(first, x.rank)), eps)
    return _affine(normed, weight, bias, x.shape[first:]).to(x.dtype), mean, rstd


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Shape,
    mean: Value,
    rstd: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> list[Value | None]:
    first = x.rank - len(shape)
    rows, columns = list(range(first)), list(range(first, x.rank))
    grad = _wide(grad)
    per_row = [*x.shape[:first], *[1] * len(shape)]
    mean, rstd = (each.to(grad.dtype).reshape(per_row) for each in (mean, rstd))
    normed = (_wide(x) - mean) * rstd
    scaled = _affine(grad, weight, None, x.shape[first:])
    along = normed * average(scaled * normed, columns)
    gradients = (
        (scaled - average(scaled, columns) - along) * rstd,
        (grad * normed).reduce("add", rows),
        grad.reduce("add", rows),
    )
    return [
        gradient.to(of.dtype) if want and of is not None else None
        for gradient, of, want in zip(gradients, (x, weight, bias), wanted, strict=True)
    ]


@lowers("native_group_norm")
def group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: Size,
    eps: Operand,
) -> tuple[Value, Value, Value]:
    grouped = x.reshape([batch, groups, channels // groups * pixels])
    normed, mean, rstd = standardise(grouped, [2], eps)
    y = _affine(normed.reshape(x.shape), weight, bias, [channels, *[1] * (x.rank - 2)])
    return y.to(x.dtype), mean.reshape([batch, groups]), rstd.reshape([batch, groups])


def _class_weights(
    target: Value, weight: Value | None, ignored: Size, dtype: DType
) -> tuple[Value, Value, Value]:
    """Which targets count, a class for each that is safe to look up, and their weights."""
    counts = target.ne(ignored)
    classes = counts.select(target, 0)
    if weight is None:
        return counts, classes, counts.to(dtype)
    return counts, classes, counts.select(weight.gather([classes], target.shape).to(dtype), 0)


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size
) -> tuple[Value, Value]:
    axis = min(1, x.rank - 1)
    target = target.reshape(replaced(x.shape, axis))
    counts, classes, weights = _class_weights(target, weight, ignored, math_type(x.dtype))
    axes = list(range(target.rank))
    picked = -_wide(x.gather([*axes[:axis], classes, *axes[axis:]], target.shape))
    losses = counts.select(picked if weight is None else picked * weights, 0)
    if reduction == NO_REDUCTION and axes:
        return losses.to(x.dtype), x.builder.constant(0, x.dtype)
    loss, total_weight = losses.reduce("add", axes), weights.reduce("add", axes)
    loss = loss / total_weight if reduction == MEAN else loss
    return loss.to(x.dtype), total_weight.to(x.dtype)


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: Size,
    total_weight: Value,
) -> Value:
    """Compares with an iota rather than scattering, so that it fuses into its consumer."""
    axis = min(1, x.rank - 1)
    target = target.reshape(replaced(x.shape, axis))
    counts, classes, weights = _class_weights(target, weight, ignored, math_type(x.dtype))
    grad = _wide(grad) / _wide(total_weight) if reduction == MEAN else _wide(grad)
    column = replaced(x.shape, axis, 1)
    share = counts.select(-grad * weights, 0).to(x.dtype).reshape(column)
    every_class = x.builder.iota(x.shape[axis], x.rank - 1 - axis)
    spread = every_class.eq(classes.to(every_class.dtype).reshape(column)).select(share, 0)
    x.builder.sums[spread.id, axis] = share
    return spread


@lowers("binary_cross_entropy")
@composite
def binary_cross_entropy(
    x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    for_zero, for_one = (log.maximum(-100) for log in ((-x).apply("log1p"), x.apply("log")))
    losses = (target - 1) * for_zero - target * for_one
    losses = losses if weight is None else losses * weight
    if reduction == NO_REDUCTION:
        return losses
    axes = list(range(losses.rank))
    return average(losses, axes, keep=False) if reduction == MEAN else losses.reduce("add", axes)
