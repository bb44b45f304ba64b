"""Random expressions of sizes and number arguments give what Python gives."""

import math
import random

import pytest
import torch
from against_eager import fresh_compiler  # noqa: F401

import shapefuse as sf

WHOLE = ["n", "m", "k", "j"] * 3 + ["1", "2", "3", "6", "(-1)", "(-3)"]
REAL = [*WHOLE, *["s", "t"] * 3, "0.5", "1.0", "(-1.5)", "0.1"]
ON_WHOLE = ["({}+{})", "({}-{})", "({}*{})", "max({},{})", "abs({})", "(-{})", "({}**2)"]
ON_WHOLE += ["({}//{})", "({}%{})"] * 2
ON_REAL = [*ON_WHOLE, "({}/{})", "int({}/{})", "int({})", "math.ceil({})", "round({})"]

# n, m, k, j, s, t
CALLS = [
    (4, 3, 3, 5, 2.5, 0.3),
    (5, 4, -3, 2, -0.7, 4.2),
    (7, 2, 7, -4, 1.5, -3.0),
    (2, 5, -8, -5, 3.1, 0.1),
    (9, 6, 0, 1, 6.0, 2.0),
    (12, 8, 12, 3, 1e-3, 1e3),
]


def expression(source, depth, is_real):
    if depth == 0 or source.random() < 0.1:
        return source.choice(REAL if is_real else WHOLE)
    operands = [expression(source, depth - 1, is_real) for _ in range(2)]
    return source.choice(ON_REAL if is_real else ON_WHOLE).format(*operands)


def check(text, compile):
    """Returns how many calls Python accepted."""
    names = {"math": math}
    exec(f"def fn(x, k, j, s, t):\n    n, m = x.shape\n    return x * ({text})", names)
    fn, accepted = names["fn"], 0
    fast = compile(fn)
    for n, m, *numbers in CALLS:
        x = torch.ones(n, m, dtype=torch.float64)
        try:
            want = fn(x, *numbers)
        except (ZeroDivisionError, OverflowError):
            continue
        accepted += 1
        assert torch.allclose(fast(x, *numbers), want, rtol=1e-14, atol=0), (text, n, m, numbers)
    return accepted


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize("compile", [sf.compile, sf.jit])
@pytest.mark.parametrize("count", [80, pytest.param(1000, marks=pytest.mark.slow)])
def test_expressions(count, compile, target):
    accepted = 0
    for seed in range(count):
        torch.compiler.reset()
        accepted += check(expression(random.Random(seed), 3, seed % 3 > 0), compile)
    assert accepted > count * len(CALLS) // 2
    assert not sf.stats()["fallbacks"]
