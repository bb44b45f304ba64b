"""Stand-ins for the PyTorch functions that cannot be traced for every size.

PyTorch wrote each of these, or its gradient, for fixed sizes: it takes a new trace for every shape,
or fails.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapefuse._torch.precision import under_autocast, widened
from shapefuse._torch.stand_ins.table import REDUCTIONS, stands_in_for

aten = torch.ops.aten

_NUMBER = int | float | torch.SymInt | torch.SymFloat


def _is_real_range(start: Any, end: Any, steps: Any, dtype: torch.dtype | None) -> bool:
    """An integer result would show any difference in rounding."""
    has_numbers = isinstance(start, _NUMBER) and isinstance(end, _NUMBER)
    return (
        has_numbers and isinstance(steps, torch.SymInt) and (not dtype or dtype.is_floating_point)
    )


@stands_in_for(torch.linspace)
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None) -> Any:
    if not _is_real_range(start, end, steps, dtype):
        return None
    return torch._refs.linspace(start, end, steps, dtype=dtype, device=device)


@stands_in_for(torch.logspace)
def logspace(
    start: Any, end: Any, steps: Any, base: Any = 10.0, *, dtype: Any = None, device: Any = None
) -> Any:
    has_negative_base = isinstance(base, int | float) and base < 0  # which PyTorch cannot trace
    if not (has_negative_base or _is_real_range(start, end, steps, dtype)):
        return None
    exponents = torch._refs.linspace(start, end, steps, dtype=torch.float64, device=device)
    return torch.pow(base, exponents).to(dtype or torch.get_default_dtype())


@stands_in_for(Tensor.new_tensor)
def new_tensor(x: Tensor, data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    items = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, int | float) for item in items):
        return None
    if not all(isinstance(item, _NUMBER) for item in items):
        return None
    made = [x.new_full((), item, dtype=dtype, device=device) for item in items]
    return torch.stack(made) if items is data else made[0]


@stands_in_for(F.one_hot, aten.one_hot, aten.one_hot.default)
def one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    """PyTorch also traces no test of the classes' range. Here a gather makes one."""
    if input.dtype is not torch.int64:
        return None
    count = input.max().item() + 1 if num_classes == -1 else num_classes
    torch._check(count > 0, lambda: "one_hot needs at least one class")
    classes = torch.arange(count, device=input.device)
    return (classes.gather(0, input.flatten()).view(*input.shape, 1) == classes).long()


@stands_in_for(torch.take_along_dim, Tensor.take_along_dim)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if indices.dtype is not torch.int64:
        return None
    if dim is None:
        return input.view(-1).gather(0, indices.view(-1))
    if input.dim() != indices.dim() or not -input.dim() <= dim < input.dim():
        return None
    dim %= input.dim()
    others = [x.new_empty(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in (input, indices)]
    common = torch.broadcast_tensors(*others)[0].shape
    input, indices = (x.expand(*common[:dim], -1, *common[dim + 1 :]) for x in (input, indices))
    return input.gather(dim, indices % input.shape[dim])


@stands_in_for(torch.masked_select, Tensor.masked_select)
def masked_select(input: Tensor, mask: Tensor) -> Any:
    if mask.dtype is not torch.bool:
        return None
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


@stands_in_for(Tensor.fill_diagonal_)
def fill_diagonal_(x: Any, fill_value: Any, wrap: bool = False) -> Any:
    if x.dim() != 2 or not isinstance(fill_value, _NUMBER):
        return None
    if wrap:  # the diagonal starts again after one row without it
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        return x.masked_fill_(rows[:, None] % (x.shape[1] + 1) == columns, fill_value)
    x.diagonal().fill_(fill_value)
    return x


@stands_in_for(torch.trace, Tensor.trace)
def trace(input: Tensor) -> Any:
    return input.diagonal().sum() if input.dim() == 2 else None


@stands_in_for(torch.kron, Tensor.kron)
def kron(input: Tensor, other: Tensor) -> Any:
    rank = max(input.dim(), other.dim())
    outer, inner = ((1,) * (rank - x.dim()) + tuple(x.shape) for x in (input, other))
    blocks = input.reshape([n for size in outer for n in (size, 1)])
    places = other.reshape([n for size in inner for n in (1, size)])
    return (blocks * places).reshape([a * b for a, b in zip(outer, inner, strict=True)])


@stands_in_for(torch.quantile, Tensor.quantile)
def quantile(input: Any, q: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """For one number, interpolated linearly."""
    is_wide = input.dtype in (torch.float32, torch.float64)
    if not (is_wide and input.dim() and isinstance(q, _NUMBER) and 0 <= q <= 1):
        return None
    ordered = (input.flatten() if dim is None else input.movedim(dim, -1)).sort().values
    last = ordered.shape[-1] - 1
    torch._check(last >= 0, lambda: "quantile() needs at least one element")
    rank = input.new_full((), q) * last
    rank = torch.where(ordered[..., -1:].isnan(), last, rank)  # NaN is sorted last, and wins
    below, above = (ordered.gather(-1, place.long()) for place in (rank, rank.ceil()))
    found = below.lerp(above, rank.frac()).squeeze(-1)
    if not keepdim:
        return found
    return found.view([1] * input.dim()) if dim is None else found.unsqueeze(dim)


@stands_in_for(F.affine_grid)
def affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Any:
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        return None
    if not theta.is_floating_point() or torch.is_autocast_enabled(theta.device.type):
        return None
    wide = widened(theta)
    *columns, grid = wide.view(size[0], *[1] * rank, rank, rank + 1).unbind(-1)
    for trailing, (column, count) in enumerate(zip(columns, size[:1:-1], strict=True), 1):
        steps = 2 * torch.arange(count, dtype=wide.dtype, device=theta.device) - (count - 1)
        places = steps / (torch.sym_max(count - 1, 1) if align_corners else count)
        grid = grid + column * places.view(count, *[1] * trailing)
    return grid.to(theta.dtype)


@stands_in_for(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """For a target that holds probabilities."""
    has_probabilities = target.is_floating_point() and input.dim() and target.shape == input.shape
    if not has_probabilities or (size_average, reduce) != (None, None):
        return None
    if reduction not in REDUCTIONS or ignore_index >= 0 or not 0 <= label_smoothing <= 1:
        return None
    axis = min(input.dim() - 1, 1)
    classes = input.shape[axis]
    if weight is not None and weight.shape != (classes,):
        return None
    input, target = under_autocast(input), under_autocast(target)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / classes
    terms = input.log_softmax(axis) * target
    if weight is not None:
        terms = terms * weight.view(-1, *[1] * (input.dim() - 1 - axis))
    losses = -terms.sum(axis)
    if reduction == "none":
        return losses
    total = -terms.sum()
    # With no class there is no term, and the mean is NaN.
    return total if reduction == "sum" else total / (losses.numel() * torch.sym_min(classes, 1))


@stands_in_for(F.binary_cross_entropy)
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    """With a weight."""
    if weight is None or (size_average, reduce) != (None, None) or reduction not in REDUCTIONS:
        return None
    if target.shape != input.shape:
        return None
    code = REDUCTIONS.index(reduction)
    return aten.binary_cross_entropy(input, target, weight.expand_as(target), code)
