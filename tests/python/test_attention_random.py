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
    for seed in range(30)
]


@pytest.mark.parametrize(("target", "seed"), CASES, indirect=["target"])
def test_random_masks_and_score_functions(target, device, seed):
    seeded, dtype = random.Random(seed), torch.float32 if target == "cpu" else torch.bfloat16
    scores, is_hidden = random_functions(seeded)
    is_a_node = seed % 3 == 2

    def attend(q, k, v, *rest):
        hidden = is_hidden(q, k, *rest)
        if is_a_node:
            bias = rest[0].masked_fill(hidden, -math.inf)
            return F.scaled_dot_product_attention(q, k, v, bias)
        softmax = torch._safe_softmax if seed % 3 else torch.softmax
        return softmax(scores(q, k, *rest).masked_fill(hidden, -math.inf), -1).to(v.dtype) @ v

    torch.manual_seed(seed)
    queries, keys = seeded.randint(130, 290), seeded.randint(200, 400)
    rows, columns = ((torch.rand(n, device=device) < 0.1).cumsum(0) * 9 for n in (queries, keys))
    lengths = torch.randint(keys, (2, 1, 1, 1), device=device)
    shapes = (2, 2, queries, 16), (2, 2, keys, 16), (2, 2, keys, 16), (2, 1, keys)
    q, k, v, bias = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    rest, compiled = (rows[:, None], columns, lengths), sf.jit(attend)

    got, exact = (
        compiled(q, k, v, bias, *rest),
        attend(*(x.double() for x in (q, k, v, bias)), *rest),
    )
    tolerance = 1e-5 if target == "cpu" else 1.6e-2
    torch.testing.assert_close(got.double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert "library call" not in str(compiled.explain(q, k, v, bias, *rest))

    # With columns of the identity as values, the output is the weights: none that is live may be 0.
    identity = torch.eye(keys, device=device, dtype=dtype).expand(2, 2, -1, -1)
    parts = (F.pad(part, (0, -part.shape[-1] % 64)) for part in identity.split(64, -1))
    weights = torch.cat([compiled(q * 0, k, part, bias, *rest) for part in parts], -1)[..., :keys]
    assert torch.equal(weights > 0, ~is_hidden(q, k, bias, *rest).expand_as(weights))

    may_round = target != "cpu" and not is_a_node
    check_gradients(attend, compiled, q, k, v, bias, *rest, may_round=may_round)
