"""Complex tensors, which kernels hold as pairs of reals."""

import pytest
import torch
from against_eager import fresh_compiler  # noqa: F401

import shapefuse as sf

on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)
both_fronts = pytest.mark.parametrize("front", [sf.jit, sf.compile])


def rope(x, z):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * z[: x.shape[0]].view(x.shape[0], -1)).flatten(1).type_as(x)


def arithmetic(x, z):
    w = torch.polar(x[:, ::2].abs(), x[:, 1::2]) / (z + 3j) - z.conj() * x[:, :1] * (2 - 1j)
    return w, w.abs() + w.angle(), torch.complex(w.imag, z.real).t().sum(0)


def movement(x, z):
    w = torch.cat([z.flip(-1), z[:, 1:] ** 2], -1).unsqueeze(-1).permute(1, 2, 0)
    return torch.where(w.real > 0, w, 1j).sum(), x.to(torch.cdouble)[torch.tensor([1, 0])]


def operands(rows, needs_gradients=False, device="cpu"):
    x, z = torch.randn(rows, 8), torch.randn(rows, 4, dtype=torch.cfloat)
    return [each.to(device).requires_grad_(needs_gradients) for each in (x, z)]


def as_tuple(made):
    return made if isinstance(made, tuple) else (made,)


@on_interpreter
@both_fronts
@pytest.mark.parametrize(
    "fn", [rope, *(pytest.param(fn, marks=pytest.mark.slow) for fn in (arithmetic, movement))]
)
def test_values_and_gradients(fn, front, target):
    fast = front(fn)
    sf.reset_stats()
    for rows in (3, 5):
        given = operands(rows, needs_gradients=True)
        got, want = as_tuple(fast(*given)), as_tuple(fn(*given))
        torch.testing.assert_close(got, want, check_stride=True)
        seeds = list(map(torch.randn_like, want))
        slopes = [torch.autograd.grad(ys, given, seeds) for ys in (got, want)]
        torch.testing.assert_close(*slopes, rtol=1e-4, atol=1e-4)
    assert sf.stats()["traces"] <= 2
    assert fn is not rope or not sf.stats()["fallbacks"]


@on_interpreter
def test_slopes_of_size_and_angle_have_no_fallback(target):
    sf.reset_stats()
    sf.compile(lambda x, z: (z.abs() + z.angle()).sum())(*operands(3, True)).backward()
    assert not sf.stats()["fallbacks"]


@on_interpreter
@both_fronts
def test_inference_has_no_fallback(front, target):
    def fn(x, z):
        return *arithmetic(x, z), *movement(x, z), z.exp().sqrt(), z.mean(), z**z, z == z.conj()

    given = operands(3)
    sf.reset_stats()
    torch.testing.assert_close(front(fn)(*given), fn(*given), check_stride=True)
    assert not sf.stats()["fallbacks"]


def test_rope_is_one_kernel(target, device):
    x, z = operands(37, device=device)
    sf.reset_stats()
    got = sf.jit(lambda x: rope(x, z))(x.bfloat16())
    torch.testing.assert_close(got, rope(x.bfloat16(), z))
    assert sf.stats()["launches"] == 1


@on_interpreter
@both_fronts
def test_views_share_memory(front, target):
    def fn(x, z):
        z.mul_(1j)
        w = torch.view_as_complex(x.view(-1, 4, 2))
        w[1:] += z[1:]
        product = w * z
        return product, torch.view_as_real(product), z[0]

    ours = operands(3)
    theirs = [each.clone() for each in ours]
    got, want = front(fn)(*ours), fn(*theirs)
    for product, _, row in (got, want):
        product += 1
        row += 2
    torch.testing.assert_close((got, ours), (want, theirs))
