"""The margin losses, which PyTorch 2.11 traces as other functions than it computes.

Its traces count the padding after a list of labels as class 0, and keep an axis on the unreduced
loss of one sample.
"""

from typing import Any

import torch
from torch import Tensor

from shapefuse._operators.norms import MEAN, NO_REDUCTION
from shapefuse._torch.composites.table import composes

aten = torch.ops.aten


def _scores(input: Tensor, target: Tensor) -> Tensor:
    """With a row for each sample."""
    has_types = input.is_floating_point() and target.dtype is torch.int64
    torch._check(has_types, lambda: "a margin loss takes float scores and int64 classes")
    torch._check(input.dim() <= 2, lambda: "a margin loss takes a vector or a matrix of scores")
    scores: Tensor = torch.atleast_2d(input)  # type: ignore[no-untyped-call]
    torch._check(scores.shape[1] > 0, lambda: "a margin loss needs at least one class")
    return scores


def _require_shape(x: Tensor, shape: Any, reason: str) -> None:
    torch._check(x.dim() == len(shape), lambda: reason)
    for size, wanted in zip(x.shape, shape, strict=True):
        torch._check(size == wanted, lambda: reason)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NO_REDUCTION:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


@composes(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    scores = _scores(input, target)
    _require_shape(torch.atleast_2d(target), scores.shape, "each sample needs a list of labels")
    listed = target.reshape(scores.shape)
    is_listed = (listed == -1).cumsum(1) == 0
    is_refused = (listed < -1) | (listed >= scores.shape[1])  # on a CPU, even in the padding
    labels = listed * (is_listed if scores.is_cuda else is_listed | is_refused)
    is_other = torch.zeros_like(labels).scatter_add(1, labels, is_listed.long()) == 0
    margins = 1 - scores.gather(1, labels).unsqueeze(2) + scores.unsqueeze(1)
    counts = is_listed.unsqueeze(2) & is_other.unsqueeze(1) & (margins > 0)
    losses = (torch.where(counts, margins, 0) / scores.shape[1]).sum((1, 2))
    is_target = (~is_other).to(input.dtype).reshape(target.shape)
    return _reduced(losses.view(input.shape[:-1]), reduction), is_target


@composes(aten.multi_margin_loss.default)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: Any = 1,
    margin: Any = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    torch._check(p in (1, 2), lambda: f"multi_margin_loss takes a p of 1 or 2, not {p}")
    scores = _scores(input, target)
    _require_shape(torch.atleast_1d(target), scores.shape[:1], "each sample needs one class")
    labels, classes = target.reshape(-1, 1), scores.shape[1]
    margins = margin - scores.gather(1, labels) + scores
    counts = (torch.arange(classes, device=scores.device) != labels) & (margins > 0)
    terms = torch.where(counts, margins, 0) ** p / classes
    if weight is not None:
        _require_shape(weight, [classes], "each class needs one weight")
        terms = terms * weight[labels]
    return _reduced(terms.sum(1).view(target.shape), reduction)
