"""What sf.jit calls instead of compiling: custom operators, autograd.Function, and the rest."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, with_gradients
from jit_targets import traced_or_on_gpu
from torch import Tensor

import shapefuse as sf

pytestmark = [traced_or_on_gpu, pytest.mark.usefixtures("target")]
SEEN: list[str] = []


@torch.library.custom_op("jit_calls::noisy", mutates_args=())
def noisy(x: Tensor, scale: float, times: int) -> tuple[Tensor, Tensor]:
    SEEN.append("noisy")
    noise = torch.rand_like(x) * scale
    return (x * noise).repeat(times, 1), noise


noisy.register_fake(lambda x, _, n: (x.new_empty(x.shape[0] * n, x.shape[1]), torch.empty_like(x)))
noisy.register_autograd(
    lambda ctx, g, _: (g.unflatten(0, (ctx.times, -1)).sum(0) * ctx.saved_tensors[0], None, None),
    setup_context=lambda ctx, inputs, output: (
        ctx.save_for_backward(output[1]),
        setattr(ctx, "times", inputs[2]),
    ),
)


@torch.library.custom_op("jit_calls::positives", mutates_args=())
def positives(x: Tensor) -> Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


@torch.library.custom_op("jit_calls::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor) -> None:
    total += x


@torch.library.custom_op("jit_calls::say", mutates_args=())
def say(x: Tensor, word: str) -> None:
    SEEN.append(word)


@torch.library.custom_op("jit_calls::unknown", mutates_args=())
def unknown(x: Tensor) -> Tensor:
    return x.clone()


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, g: -g)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, step):
        ctx.save_for_backward(x)
        ctx.step, ctx.rows, ctx.weight = step, x.shape[0], weight * 2
        signs = x.sign()
        ctx.mark_non_differentiable(signs)
        return (x / step).round() * weight, signs, x.sum()

    @staticmethod
    def backward(ctx, g, _, of_sum):
        (x,) = ctx.saved_tensors
        of_weight = g * x if ctx.needs_input_grad[1] else None
        return g * ctx.weight * ctx.step + of_sum * ctx.rows, of_weight, None


class Cube(torch.autograd.Function):
    forward = staticmethod(lambda x, power=3: x**power)
    setup_context = staticmethod(lambda ctx, inputs, y: ctx.save_for_backward(y))
    backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[0], None))


def bags(x, _):
    ids = torch.arange(x.shape[0] * 2, device=x.device) % x.shape[0]
    return F.embedding_bag(ids, x * 2, ids.new_tensor([0, 1]), mode="max").sin()


def accumulated(x, _):
    total = x.detach().sin()
    accumulate(total[1:], x.detach()[0])
    return total * x


class Careless(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x.clone()), x * x)[1])
    backward = staticmethod(lambda ctx, g: ctx.saved_tensors[0].mul_(2).mul_(g))


CASES = {
    "backward writes": lambda x, _: Careless.apply(x) * x.sin(),
    "reversed": lambda x, _: Reverse.apply(x).sin() + Reverse.apply(x * 2) + x,
    "returned view": lambda x, _: Reverse.apply(x),
    "context": lambda x, k: Rounded.apply(x.sin(), x[0], k),
    "unused result": lambda x, k: Rounded.apply(x, x.detach(), k)[0].mul_(2),
    "setup_context": lambda x, _: Cube.apply(Cube.apply(x)),
    "size from data": lambda x, _: positives(x.detach() + 1).sum() * x,
    "writes": accumulated,
    "cummax": lambda x, _: (x * 2).cummax(0),
    "median": lambda x, _: x.sin().median(1).values + 1,
    "solve": lambda x, _: torch.linalg.solve(x.T @ x + torch.eye(3, device=x.device), x.T),
    "cholesky": lambda x, _: torch.linalg.cholesky(x.T @ x + torch.eye(3, device=x.device)),
    "unique": lambda x, _: torch.unique(x.detach().round(), return_counts=True),
    "bags": bags,
    "antialias": lambda x, _: F.interpolate(
        x[None, None], (x.shape[0] + 2, 2), mode="bicubic", antialias=True
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_eagers(name, device):
    fast = sf.jit(CASES[name])
    sf.reset_stats()
    for rows, k in ((4, 0.5), (7, 0.25)):
        args = torch.randn(rows, 3, device=device, requires_grad=True), k
        got, want = with_gradients(fast, args), with_gradients(CASES[name], args)
        assert_same(got[0], want[0], (1e-4, 1e-4))
        assert_same(got[1], want[1], (1e-4, 1e-4), strides=False)
    assert sf.stats()["traces"] == 1


def test_a_custom_operator_runs_once_for_both_passes(device):
    fast = sf.jit(lambda x, times: noisy(x + 1, 2.0, times))
    sf.reset_stats()
    xs = [torch.randn(rows, 2, device=device, requires_grad=True) for rows in (3, 5)]
    SEEN.clear()
    made = [fast(x, 2 + i) for i, x in enumerate(xs)]
    for i, (x, (y, noise)) in enumerate(zip(xs, made, strict=True)):
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        assert_same(x.grad, noise.detach() * (2 + i) * 2)
    assert SEEN == ["noisy"] * 2
    assert sf.stats()["traces"] == 1
    assert sf.stats()["fallbacks"] == {"jit_calls.noisy.default": 1}


def test_effects_and_writes_happen_in_every_call(device):
    @sf.jit
    def fast(total, x):
        say(x, "first")
        accumulate(total, x * 2)
        say(x, "second")

    total = torch.zeros(3, device=device)
    SEEN.clear()
    fast(total, total + 1), fast(total, total + 1)
    assert (total.tolist(), SEEN) == ([8] * 3, ["first", "second"] * 2)


def test_no_kernel_is_tried_on_made_up_pivots(device):
    a, b = torch.eye(3, device=device) * 2, torch.ones(3, 2, device=device)
    solve = sf.jit(lambda *xs: torch.linalg.ldl_solve(*xs))
    assert_same(solve(*torch.linalg.ldl_factor(a), b), b / 2, strides=False)


def test_what_cannot_be_called_is_refused(device):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (ctx.mark_dirty(x), x.mul_(2))[1])

    x = torch.ones(3, device=device)
    with pytest.raises(sf.Error, match=r"jit_calls\.unknown.*register_fake"):
        sf.jit(lambda x: unknown(x))(x)
    with pytest.raises(sf.Error, match="overlapping"):
        sf.jit(lambda x: accumulate(x[1:], x[:-1]))(x)
    with pytest.raises(sf.Error, match="Doubled, which changes an input"):
        sf.jit(lambda x: Doubled.apply(x + 1))(x.requires_grad_())
