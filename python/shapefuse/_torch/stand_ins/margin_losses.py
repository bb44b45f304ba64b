"""Stand-ins for the margin losses, which PyTorch 2.11 traces as other functions than it computes.

Its traces count the padding after a list of labels as class 0, and keep an axis on the unreduced
loss of one sample. It takes them apart before a back end's decompositions are consulted.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapefuse._torch.precision import under_autocast
from shapefuse._torch.stand_ins.table import REDUCTIONS, stands_in_for


def _is_valid(input: Tensor, target: Tensor, reduction: str) -> bool:
    has_types = input.is_floating_point() and target.dtype is torch.int64
    return has_types and input.dim() <= 2 and reduction in REDUCTIONS


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The deprecated arguments cannot be left to PyTorch, whose trace is the wrong one."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


@stands_in_for(F.multilabel_margin_loss)
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    reduction = _reduction(size_average, reduce, reduction)
    if not _is_valid(input, target, reduction) or target.shape != input.shape:
        return None
    scores, target = torch.atleast_2d(under_autocast(input), target)
    is_listed = (target == -1).cumsum(1) == 0
    labels = target * is_listed
    is_other = torch.zeros_like(labels).scatter_add(1, labels, is_listed.long()) == 0
    margins = 1 - scores.gather(1, labels).unsqueeze(2) + scores.unsqueeze(1)
    counts = is_listed.unsqueeze(2) & is_other.unsqueeze(1) & (margins > 0)
    losses = (torch.where(counts, margins, 0) / scores.shape[1]).sum((1, 2))
    return _reduced(losses.view(input.shape[:-1]), reduction)


@stands_in_for(F.multi_margin_loss)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: Any = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    reduction = _reduction(size_average, reduce, reduction)
    if not _is_valid(input, target, reduction) or target.dim() > 1 or p not in (1, 2):
        return None
    scores, labels = torch.atleast_2d(under_autocast(input)), target.view(-1, 1)
    samples, classes = scores.shape
    if labels.shape[0] != samples or (weight is not None and weight.shape != (classes,)):
        return None
    margins = margin - scores.gather(1, labels) + scores
    counts = (torch.arange(classes, device=scores.device) != labels) & (margins > 0)
    terms = torch.where(counts, margins, 0) ** p / classes
    if weight is not None:
        terms = terms * weight[labels]
    return _reduced(terms.sum(1).view(target.shape), reduction)
