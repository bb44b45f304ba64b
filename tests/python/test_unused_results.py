"""A backward pass from some of a compiled function's results."""

import itertools

import pytest
import torch
from against_eager import assert_same, compiled, fresh_compiler, weighted_sum  # noqa: F401

import shapefuse as sf

pytestmark = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


class AddsAnotherLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        return x * 2, w * 2

    @staticmethod
    def backward(ctx, g, h):
        return g + h.sum(), h + torch.ones_like(h)


def infinite_slopes(x, w):
    return x * 2, (x - x.detach()).sqrt() @ w, w.sin()


def pieces(x, w):
    first, second = (x @ w).chunk(2, 1)
    return first.exp(), x.shape[0], (second - second.detach()).sqrt(), first.t()


def written_input(x, w):
    return torch.var_mean(x.mul_(w[0]), 1)


def custom(x, w):
    return AddsAnotherLoss.apply(x, w)


def gradients(fn, chosen, rows):
    torch.manual_seed(0)
    x, w = torch.randn(rows, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    results = [y for y in fn(x * 1, w) if torch.is_tensor(y)]
    loss = weighted_sum(itertools.compress(results, chosen))
    return torch.autograd.grad(loss, (x, w), allow_unused=True)


@pytest.mark.parametrize("fn", [infinite_slopes, pieces, written_input, custom])
def test_gradients_are_eagers(fn, target):
    fast = compiled(fn)
    for rows, chosen in itertools.product((3, 5), [(1, 0, 0), (1, 1, 1), (1, 0, 1), (0, 1, 0)]):
        assert_same(gradients(fast, chosen, rows), gradients(fn, chosen, rows), strides=False)
    assert sf.stats()["traces"] == 2


def test_the_hook_of_an_unused_weight_is_not_handed_none(target):
    x, w = (torch.randn(3, requires_grad=True) for _ in range(2))
    w.register_hook(lambda gradient: gradient.clamp(-1, 1))
    compiled(lambda x, w: (x * 2, w.sin()))(x, w)[0].sum().backward()
    assert_same(x.grad, torch.full((3,), 2.0))
