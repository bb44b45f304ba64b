"""Work along the ragged axis of a jagged tensor, where PyTorch would pad or unpack it.

The sequences stay end to end, and each token gets the number of its own.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

from shapefuse._torch.precision import widened
from shapefuse._torch.stand_ins.table import stands_in_for

JAGGED_STAND_INS: dict[Any, Callable[..., Any]] = {}
_WIDEST, _WIDEST_BACKWARD = 256, 128


def is_jagged(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.jagged


def _is_packed_along(x: Any, axis: Any, ragged_axis: int) -> bool:
    """Floats, with no holes between the sequences."""
    if not (is_jagged(x) and x.is_floating_point() and x.lengths() is None):
        return False
    return x._ragged_idx == ragged_axis and axis in (ragged_axis, ragged_axis - x.dim())


def _is_summed_along(x: Any, axis: Any) -> bool:
    """A GPU would add the tokens atomically, in no fixed order."""
    return _is_packed_along(x, axis, 1) and x.is_cpu


def _sequences(x: Any) -> Tensor:
    """For each token, from 1. Any before the first or after the last count as sequences too."""
    offsets, tokens = x.offsets().long(), x.values().shape[x._ragged_idx - 1]
    starts = offsets.new_zeros(tokens + 1).index_add(0, offsets, torch.ones_like(offsets))
    return starts[:tokens].cumsum(0)


def _like(x: Any, values: Tensor) -> Tensor:
    lengths = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
    view: Any = nested_view_from_values_offsets_lengths
    return view(values, x.offsets(), None, **lengths)


def _totals(x: Tensor, terms: Tensor) -> Tensor:
    return terms.new_zeros(x.shape[0] + 2, *terms.shape[1:]).index_add(0, _sequences(x), terms)


def _reduced(x: Any, dim: Any, keepdim: bool, divides: bool) -> Tensor | None:
    if not _is_summed_along(x, dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim):
        return None
    totals = _totals(x, widened(x.values()))[1:-1]
    if divides:
        totals = totals / x.offsets().diff().view(-1, *[1] * (totals.dim() - 1))
    return (totals.unsqueeze(1) if keepdim else totals).to(x.dtype, copy=True)


@stands_in_for(torch.sum, Tensor.sum, table=JAGGED_STAND_INS)
def _sum(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor | None:
    return _reduced(input, dim, keepdim, divides=False)


@stands_in_for(torch.mean, Tensor.mean, table=JAGGED_STAND_INS)
def _mean(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor | None:
    return _reduced(input, dim, keepdim, divides=True)


@stands_in_for(torch.softmax, Tensor.softmax, F.softmax, table=JAGGED_STAND_INS)
def _softmax(input: Tensor, dim: Any) -> Tensor | None:
    if not _is_summed_along(input, dim):
        return None
    scores, own = widened(input.values()), _sequences(input)
    places = own.view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    tops = scores.new_full((input.shape[0] + 2, *scores.shape[1:]), -math.inf)
    weights = (scores - tops.scatter_reduce(0, places, scores.detach(), "amax")[own]).exp()
    return _like(input, (weights / _totals(input, weights)[own]).to(input.dtype))


def _is_generated(operands: tuple[Tensor, ...], dropout_p: float) -> bool:
    """Any other attention would store the mask, and compute every pair of sequences."""
    query = operands[0]
    widest = _WIDEST_BACKWARD if any(x.requires_grad for x in operands) else _WIDEST
    return query.is_cpu or (
        query.is_cuda
        and torch.cuda.get_device_capability(query.device) == (9, 0)
        and query.dtype in (torch.float16, torch.bfloat16)
        and not dropout_p
        and all(x.shape[-1] <= widest for x in operands)
    )


@stands_in_for(F.scaled_dot_product_attention, table=JAGGED_STAND_INS)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    operands = query, key, value
    if attn_mask is not None or not all(_is_packed_along(x, -2, 2) for x in operands):
        return None
    if not _is_generated(operands, dropout_p):
        return None
    is_self_attention = query.shape[2] == key.shape[2]
    if key.shape[2] != value.shape[2] or query.shape[0] != key.shape[0]:
        return None
    if is_causal and not is_self_attention:
        return None
    is_seen = _sequences(query)[:, None] == _sequences(key)
    if is_causal:
        is_seen = is_seen.tril()
    q, k, v = (x.values()[None] for x in operands)
    # For cuDNN, PyTorch would turn booleans into a finite bias, under which nothing is skipped.
    mask = torch.where(is_seen, 0, -math.inf).to(q.dtype) if q.is_cuda else is_seen
    mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, **options)
    return _like(query, mixed[0].transpose(0, 1).contiguous()).transpose(1, 2)
