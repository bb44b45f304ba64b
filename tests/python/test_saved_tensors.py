"""A write to an input or a result, between the forward and the backward."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compiled, fresh_compiler  # noqa: F401
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import shapefuse as sf

on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


def gradients(fn, place, device, wrap=lambda x: x):
    """After a write to the tensor at this place among inputs and results. None if it was seen."""
    torch.manual_seed(0)
    leaves = [torch.randn(size, device=device, requires_grad=True) for size in [(3, 5), (4, 5)]]
    leaves = [wrap(x) for x in leaves]
    inputs = [x * 1 for x in leaves]
    results = fn(*inputs)
    loss = sum((y * torch.arange(y.shape[-1], device=device)).sum() for y in results)
    if place is not None:
        target = [*inputs, *results][place].detach()
        target.add_(3)
    try:
        return torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    except RuntimeError as error:
        assert "inplace operation" in str(error)
        return None


def check(fn, device="cpu", **options):
    fast, want = compiled(fn), gradients(fn, None, device, **options)
    for place in [None, *range(2 + len(fn(torch.ones(3, 5), torch.ones(4, 5))))]:
        got = gradients(fast, place, device, **options)
        if got is not None or gradients(fn, place, device, **options) is not None:
            assert got is not None, f"eager allows a write to tensor {place}"
            assert_same(got, want, strides=False)


def linear(x, w):
    return (F.linear(x, w), x[1:, ::2] @ w[:, :3].t())


def detached_statistic(x, w):
    mean = x.mean(1, keepdim=True)
    return mean.detach(), (x - mean).square()


def copies(x, w):
    return x.clone() @ w.t().contiguous(), x.double()[:, :2].sin()


def recomputed_from_an_input(x, w):
    return (x * 2 + w[0]).sin(), (w[:1, 1:].expand(4, 4) + 1).cos()


def lone_view_of_a_saved_result(x, w):
    return x.exp().view(-1), w.softmax(1).t()


def several_views_of_a_saved_result(x, w):
    y, z = x.exp(), w.tanh()
    return y, y[1:], z.detach(), z[0], z.t().sum(0)


def saved_view_of_a_result(x, w):
    y = x * 2
    return y, w @ y.t(), y.exp().clone()


def written_input(x, w):
    scale = x.detach()
    y = (scale[0] * 2) * w
    scale.add_(1)
    return (y,)


def checkpointed(x, w):
    return (checkpoint(lambda x, w: (x.sin() @ w.t()).relu(), x, w, use_reentrant=False),)


def log_probabilities(x, w):
    return (x.log_softmax(1),)


def complex_numbers(x, w):
    z = torch.view_as_complex(w.view(10, 2))
    return ((z * z).abs(),)


@on_interpreter
@pytest.mark.parametrize(
    "fn",
    [
        detached_statistic,
        copies,
        lone_view_of_a_saved_result,
        several_views_of_a_saved_result,
        saved_view_of_a_result,
        written_input,
        checkpointed,
        log_probabilities,
        complex_numbers,
    ],
)
def test_the_gradient_is_right_or_the_write_is_seen(fn, target):
    check(fn)


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("fn", [linear, recomputed_from_an_input])
def test_the_same_in_kernels(fn, device):
    check(fn, device)


@on_interpreter
def test_the_same_inside_a_tensor_subclass(target):
    check(linear, wrap=lambda x: TwoTensor(x.detach(), -x.detach()).requires_grad_())


@on_interpreter
def test_a_loss_keeps_its_logits_and_sees_a_write_to_them(target):
    logits = torch.randn(3, 5, requires_grad=True) * 1
    loss = compiled(lambda x, y: F.cross_entropy(x, y))(logits, torch.tensor([0, 4, 1]))
    logits.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@on_interpreter
def test_results_in_one_memory_share_a_version(target):
    def fn(x):
        y = x * 2
        return y[1:], y.t()

    rest, turned = sf.compile(fn)(torch.ones(3, 4))
    loss = (rest * torch.ones(4, requires_grad=True)).sum()
    turned.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert_same(sf.compile(fn)(torch.ones(3, 4)), fn(torch.ones(3, 4)))


@on_interpreter
def test_a_write_in_the_graph_to_an_alias_of_what_it_saves(target):
    def fn(x, alias, w):
        y = x * w
        alias.add_(1)
        return y

    fast, x, w = compiled(fn), torch.ones(4), torch.ones(4, requires_grad=True)
    fast(x, torch.ones(3), w).sum().backward()
    assert_same(w.grad, x)
    with pytest.raises(RuntimeError, match="inplace operation"):
        fast(x, x[1:], w).sum().backward()


@on_interpreter
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.t()[1:].mul_(2),
        lambda w: torch._foreach_add_([w], 1),
        lambda w: w.unfold(1, 2, 3).zero_(),
    ],
)
def test_a_compiled_write_is_seen_by_an_earlier_forward(write, target):
    w = torch.ones(3, 5, requires_grad=True)
    loss = w.sin().sum()
    with torch.no_grad():
        compiled(write)(w)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@on_interpreter
@pytest.mark.parametrize("front", [compiled, sf.jit])
def test_hooks_may_give_a_saved_tensor_another_layout(front, target):
    def fn(x, w, gain):
        return ((x @ w.t()).sin() @ w).softmax(0) * gain

    def gradient(call):
        torch.manual_seed(0)
        x, w, gain = torch.randn(4, 3), torch.randn(5, 3, requires_grad=True), torch.randn(3)
        with torch.autograd.graph.saved_tensors_hooks(by_columns, torch.detach):
            y = call(x, w, gain.expand(4, 3))
        return torch.autograd.grad(y.square().sum(), w)

    def by_columns(x):
        return x.mT.contiguous().mT if x.is_contiguous() and x.dim() > 1 else x.contiguous()

    assert_same(gradient(front(fn)), gradient(fn), strides=False)


@on_interpreter
def test_a_retained_graph_has_a_second_backward(target):
    def fn(x):
        return F.gelu(x @ x.t()).log_softmax(-1)

    x = torch.randn(3, 4, requires_grad=True)
    results = compiled(fn)(x), fn(x)
    for row in range(2):
        assert_same(*(torch.autograd.grad(y[row].sum(), x, retain_graph=True) for y in results))


@on_interpreter
def test_the_other_operand_of_a_write_keeps_its_version(target):
    def fn(x, w):
        return x.mul_(w).add_(w).sin()

    x, w = (torch.randn(3, 5, requires_grad=True) for _ in range(2))
    got, want = (torch.autograd.grad(f(x * 1, w).sum(), (x, w)) for f in (compiled(fn), fn))
    assert_same(got, want)
    assert w._version == 0
