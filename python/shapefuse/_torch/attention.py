"""Attention with its log-sum-exp: PyTorch's flash kernels where they apply, or the definition."""

import math

import torch
from torch import Tensor

from shapefuse._torch.precision import widened

aten = torch.ops.aten

_FLASH_HEAD_SIZES = range(8, 257, 8)
_SEED_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXING = (30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64))


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    """Flash attention aligns a causal mask that is not square with the other corner."""
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.dim() == 4
        and key.shape == value.shape
        and query.shape[:2] == key.shape[:2]
        and query.shape[-1] in _FLASH_HEAD_SIZES
        and query.numel() * key.numel() > 0
        and (not is_causal or query.shape[-2] == key.shape[-2])
    )


def _rows_dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _scores(query: Tensor, key: Tensor, is_causal: bool, scale: float) -> Tensor:
    scores = widened(query) @ widened(key).mT * scale
    if not is_causal:
        return scores
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(later, -math.inf)


def _uniform(seed: Tensor, shape: torch.Size) -> Tensor:
    """SplitMix64. A torch.Generator would need the seed on the host, which a CUDA graph forbids."""
    bits = torch.arange(shape.numel(), device=seed.device).mul_(_SEED_STEP).add_(seed)
    for shift, factor in _MIXING:
        bits = (bits ^ (bits >> shift & (1 << 64 - shift) - 1)) * factor
    return (bits >> 40 & 0xFFFFFF).view(shape) / (1 << 24)


def _dropped(weights: Tensor, chance: float, seed: Tensor) -> Tensor:
    if not chance:
        return weights
    kept = _uniform(seed.view(torch.int64).flatten()[0], weights.shape) >= chance
    return weights * kept * (0 if chance == 1 else 1 / (1 - chance))


def _weights(scores: Tensor, logsumexp: Tensor) -> Tensor:
    """A row that may attend to nothing gets zeros."""
    return (scores - logsumexp.masked_fill(logsumexp == -math.inf, 0)[..., None]).exp()


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float | None,
    is_causal: bool | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    chance, causal = dropout_p or 0.0, bool(is_causal)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if mask is None and _suits_flash(query, key, value, causal):
        operands = map(_rows_dense, (query, key, value))
        results = aten._scaled_dot_product_flash_attention(*operands, chance, causal, scale=scale)
        return results[0], results[1], results[6], results[7]
    scores = _scores(query, key, causal, scale)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    seed = torch.zeros(2, dtype=torch.int64, device=query.device)
    if chance:
        seed.random_()
    logsumexp = scores.logsumexp(-1)
    output = _dropped(_weights(scores, logsumexp), chance, seed) @ widened(value)
    return output.to(query.dtype), logsumexp, seed, seed.new_zeros(())


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout_p: float | None,
    is_causal: bool | None,
    scale: float | None,
    seed: Tensor,
    offset: Tensor,
) -> tuple[Tensor, ...]:
    chance, causal = dropout_p or 0.0, bool(is_causal)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if _suits_flash(query, key, value, causal):
        operands = map(_rows_dense, (grad, query, key, value, output))
        lengths = (None, None, query.shape[-2], key.shape[-2])
        return aten._scaled_dot_product_flash_attention_backward(
            *operands, logsumexp.contiguous(), *lengths, chance, causal, seed, offset, scale=scale
        )
    grad, weights = widened(grad), _weights(_scores(query, key, causal, scale), logsumexp)
    of_weights = _dropped(grad @ widened(value).mT, chance, seed)
    of_scores = weights * (of_weights - (grad * widened(output)).sum(-1, keepdim=True)) * scale
    gradients = (
        of_scores @ widened(key),
        of_scores.mT @ widened(query),
        _dropped(weights, chance, seed).mT @ grad,
    )
    pairs = zip(gradients, (query, key, value), strict=True)
    return tuple(gradient.sum_to_size(x.shape).to(x.dtype) for gradient, x in pairs)
