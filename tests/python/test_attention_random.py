"""Seeded masks and score functions against float64, forward and backward, on every target."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from attention_cases import check_gradients, random_functions

import shapefuse as sf

QUICK = {"cpu": 3, "cuda-emulated": 0, "cuda": 3}
CASES = [
    pytest.param(target, seed, marks=() if seed < quick else pytest.mark.slow)
    for target, quick in QUICK.items()
    for seed in range(60 if target == "cuda" else 30)
]


def random_operands(seeded, target, device):
    """A GPU also gets sizes that fill it, at which blocks share their keys and rank their jobs."""
    dtype = torch.float32 if target == "cpu" else seeded.choice([torch.bfloat16, torch.float16])
    scale = seeded.choice([1, 1, 1, 6]) if target == "cuda" else 1
    queries, keys = (
        seeded.randint(130, 290) * scale + 1,
        seeded.randint(200, 400) + 200 * (scale - 1),
    )
    group = seeded.choice([1, 1, 2])
    heads = 20 // group if scale > 1 else 2
    widths = [16, 24, 32, 64, 64, 80, 96, 128] if target == "cuda" else [16, 24, 72]
    width = seeded.choice(widths)
    value_width = seeded.choice([width, width, *widths[-2:]])

    def matrices(heads, rows, width, factor=1):
        order = seeded.choice(
            [(0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3), (0, 1, 3, 2)]
        )
        sizes = 2, heads, rows, width + seeded.choice([0, 0, 8])
        x = torch.randn([sizes[axis] for axis in order], device=device) * factor
        return x.to(dtype).permute(order)[..., :width]

    rows, columns = ((torch.rand(n, device=device) < 0.1).cumsum(0) * 9 for n in (queries, keys))
    return (
        matrices(heads * group, queries, width, math.sqrt(16 / width)),
        matrices(heads, keys, width),
        matrices(heads, keys, value_width),
        torch.randn(heads * group, 1, keys, device=device).to(dtype),
        rows[:, None],
        columns,
        torch.randint(keys, (2, 1, 1, 1), device=device),
    )


@pytest.mark.parametrize(("target", "seed"), CASES, indirect=["target"])
def test_random_masks_and_score_functions(target, device, seed):
    seeded = random.Random(seed)
    scores, is_hidden = random_functions(seeded)
    is_a_node = seed % 3 == 2
    torch.manual_seed(seed)
    q, k, v, bias, *rest = random_operands(seeded, target, device)
    group = q.shape[1] // k.shape[1]

    def attend(q, k, v, *rest):
        if group > 1:
            k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        hidden = is_hidden(q, k, *rest)
        if is_a_node:
            bias = rest[0].masked_fill(hidden, -math.inf)
            return F.scaled_dot_product_attention(q, k, v, bias)
        softmax = torch._safe_softmax if seed % 3 else torch.softmax
        return softmax(scores(q, k, *rest).masked_fill(hidden, -math.inf), -1).to(v.dtype) @ v

    compiled, may_round = sf.jit(attend), target != "cpu" and not is_a_node
    got, eager = compiled(q, k, v, bias, *rest), attend(q, k, v, bias, *rest)
    exact = attend(*(x.double() for x in (q, k, v, bias)), *rest)
    tolerance = 1e-5 if target == "cpu" else 1.6e-2
    rounding = 2 * (eager - exact).nan_to_num().abs().max().item() * may_round
    torch.testing.assert_close(
        got.double(), exact, rtol=tolerance, atol=max(tolerance, rounding), equal_nan=True
    )
    assert "library call" not in str(compiled.explain(q, k, v, bias, *rest))

    # With columns of the identity as values, the output is the weights: none that is live may be 0.
    keys, width = v.shape[-2:]
    identity = F.pad(torch.eye(keys, device=device) * 2**14, (0, -keys % width))
    zeros, values = (
        torch.empty_strided(q.shape, q.stride(), dtype=q.dtype, device=device),
        v.clone(),
    )
    parts = (
        compiled(zeros.zero_(), k, values.copy_(x), bias, *rest) for x in identity.split(width, -1)
    )
    weights = torch.cat(list(parts), -1)[..., :keys]
    is_live = ~is_hidden(q, k.repeat_interleave(group, 1), bias, *rest).expand_as(weights)
    assert torch.equal(weights > 0, is_live)

    check_gradients(attend, compiled, q, k, v, bias, *rest, may_round=may_round)
