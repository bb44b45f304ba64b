"""Comparing compiled PyTorch functions with eager."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import shapefuse as sf

# Relative and absolute. Two steps of the last place for 16 bits: eager rounds once or twice itself.
TOLERANCES = {
    torch.float64: (1e-9, 1e-10),
    torch.float32: (2e-5, 2e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 8e-3),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Import this into a test module to start each test with nothing traced or counted."""
    torch.compiler.reset()
    torch.manual_seed(0)
    sf.reset_stats()


def compiled(fn, **options):
    return torch.compile(fn, backend="shapefuse", dynamic=True, fullgraph=True, options=options)


def _weights(y):
    return torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(y)


def weighted_sum(results):
    reals = (torch.view_as_real(y) if y.is_complex() else y for y in results if y.requires_grad)
    return sum((y * _weights(y)).sum() for y in reals)


def with_gradients(fn, tensors):
    results = fn(*tensors)
    outputs = [x for x in tree_leaves(results) if getattr(x, "requires_grad", False)]
    wanted = [x for x in tensors if getattr(x, "requires_grad", False)]
    if not outputs or not wanted:
        return results, []
    weights = list(map(_weights, outputs))
    found = torch.autograd.grad(outputs, wanted, weights, allow_unused=True, materialize_grads=True)
    return results, found


def significant_strides(x):
    return [
        stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()
    ]


def assert_same(got, want, tolerance=None, strides=True):
    """Dicts name their entries in a failure."""
    names = list(want) if isinstance(want, dict) else [""]
    for name in names:
        pair = (got[name], want[name]) if name else (got, want)
        for ours, theirs in zip(*map(tree_leaves, pair), strict=True):
            if not isinstance(theirs, torch.Tensor):
                assert (type(ours), ours) == (type(theirs), theirs), name
                continue
            rtol, atol = tolerance or TOLERANCES.get(theirs.dtype.to_real(), (0, 0))
            if not (theirs.is_floating_point() or theirs.is_complex()):
                rtol = atol = 0
            torch.testing.assert_close(
                ours,
                theirs,
                rtol=rtol,
                atol=atol,
                equal_nan=True,
                msg=lambda m, n=name: f"{n}: {m}",
            )
            if strides:
                assert significant_strides(ours) == significant_strides(theirs), name


def assert_matches_eager(fn, calls, **comparison):
    """Compiles once, makes every call, and allows no fallback."""
    fast = compiled(fn)
    for args in calls:
        assert_same(fast(*args), fn(*args), **comparison)
    assert sf.stats()["fallbacks"] == {}
