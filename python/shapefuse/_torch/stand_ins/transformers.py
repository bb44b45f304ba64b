"""A stand-in for the one operator that `nn.TransformerEncoderLayer` becomes in inference."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapefuse._torch.stand_ins.table import stands_in_for

_BY_KEY = 1  # the kind of mask that has a row for each sequence


def _self_attention(packed: Tensor, heads: int, mask: Tensor | None, kind: int | None) -> Tensor:
    """As in the operator, any element of the mask but 0 hides a key, and no keys give NaN."""
    query, key, value = packed.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    if mask is None:
        mixed = F.scaled_dot_product_attention(query, key, value)
    else:
        is_seen = (mask[:, None, None] if kind == _BY_KEY else mask) == 0
        mixed = F.scaled_dot_product_attention(query, key, value, is_seen)
        mixed = mixed.where(is_seen.any(-1, keepdim=True), math.nan)
    return mixed.transpose(1, 2).flatten(2)


@stands_in_for(torch._transformer_encoder_layer_fwd)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor | None:
    if x.is_nested or len(rest) != 17:
        return None
    to_heads, from_heads, (uses_gelu, norms_first, epsilon) = rest[:2], rest[2:4], rest[4:7]
    first_norm, second_norm, up, down, masking = (rest[i : i + 2] for i in range(7, 17, 2))

    def attend(x: Tensor) -> Tensor:
        return F.linear(_self_attention(F.linear(x, *to_heads), heads, *masking), *from_heads)

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (gain, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = block(F.layer_norm(x, [width], gain, bias, epsilon)) + x
        else:
            x = F.layer_norm(block(x) + x, [width], gain, bias, epsilon)
    return x
