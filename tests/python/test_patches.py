"""The corrections to PyTorch: on behind any wrapper, off for others, and loud once they fail."""

import collections
import functools
import os
import pkgutil

import pytest
import torch
from against_eager import assert_same, compiled, fresh_compiler  # noqa: F401
from torch._dynamo.output_graph import SubgraphTracer
from torch.autograd import forward_ad

import shapefuse as sf
from shapefuse._torch import patches
from shapefuse._torch.backend import backend

pytestmark = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


def phase(x, t):
    return x + t % 1


class Logged:
    def __call__(self, module, inputs):
        return torch._dynamo.lookup_backend("shapefuse")(module, inputs)


@pytest.mark.parametrize("wrapper", [Logged(), functools.partial(backend, options={})])
def test_corrections_stay_on_behind_a_wrapper(wrapper, target):
    fast = torch.compile(phase, backend=wrapper, dynamic=True, fullgraph=True)
    for t in (2.5, 7.25):
        assert_same(fast(torch.zeros(2), t), phase(torch.zeros(2), t))
    assert sf.stats()["traces"] == 1


def test_a_graph_that_was_traced_for_another_back_end_is_refused(target):
    def later(module, inputs):
        return lambda *given: backend(module, given)(*given)

    with pytest.raises(sf.ArgumentError, match="another back end"):
        torch.compile(phase, backend=later, dynamic=True)(torch.zeros(2), 2.5)


def test_other_back_ends_see_pytorch_as_it_is(target):
    seen = []

    def other(module, inputs):
        seen.extend(node.target for node in module.graph.nodes)
        return module.forward

    torch.compile(lambda x: torch.take_along_dim(x, x.long(), 0), backend=other)(torch.ones(3))
    assert torch.take_along_dim in seen


def test_every_patch_finds_its_name(target):
    assert all(map(pkgutil.resolve_name, patches.PATCHES))


def test_a_name_that_has_gone_is_an_error_if_results_depend_on_it(target, monkeypatch):
    internals = torch._functorch._aot_autograd
    monkeypatch.delattr(internals.graph_compile, "tensorify_python_scalars")
    with patches.applied(f"{internals.__name__}.graph_compile:tensorify_python_scalars", repr):
        assert not hasattr(internals.graph_compile, "tensorify_python_scalars")
    monkeypatch.delattr(internals.runtime_wrappers, "compute_overlapping_inputs")
    with pytest.raises(sf.Error, match="compute_overlapping_inputs"):
        sf.compile(lambda x: x.add_(1))(torch.ones(3))


def test_a_patch_that_the_tracer_passes_by_is_an_error(target, monkeypatch):
    monkeypatch.setattr(SubgraphTracer, "create_proxy", SubgraphTracer.create_proxy.__wrapped__)
    with pytest.raises(sf.Error, match="create_proxy"):
        sf.compile(phase)(torch.zeros(2), 2.5)


def test_a_weight_that_is_unfrozen_later_gets_its_gradient(target):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3).requires_grad_(False), torch.nn.Linear(3, 3))
    fast, x, weight = compiled(model), torch.randn(2, 3), model[0].weight
    for _ in range(3):
        fast(x)
    model.requires_grad_()
    assert_same(*(torch.autograd.grad(f(x).sum(), weight) for f in (fast, model)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_hook_that_is_added_later_runs(mode, target):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
    fast, x = compiled(model), torch.randn(2, 3)
    with mode():
        for _ in range(3):
            fast(x)
        model[1].register_forward_hook(lambda _module, _inputs, y: y * 2)
        assert_same(fast(x), model(x))


def test_a_key_that_was_absent_is_looked_for_again(target):
    settings = collections.ChainMap({}, {"scale": 2})
    fast, x = compiled(lambda x: x * settings["scale"]), torch.randn(3)
    fast(x)
    settings["scale"] = 3
    assert_same(fast(x), x * 3)


def test_only_the_variable_that_was_unset_is_guarded(target, monkeypatch):
    fast, x = compiled(lambda x: x * int(os.environ.get("SCALE_OF_X", "2"))), torch.randn(3)
    fast(x)
    monkeypatch.setenv("UNRELATED_TO_X", "1")
    assert_same(fast(x), x * 2)
    assert sf.stats()["traces"] == 1
    monkeypatch.setenv("SCALE_OF_X", "3")
    assert_same(fast(x), x * 3)


def test_a_default_that_changes_is_used(target):
    class Scale(torch.nn.Module):
        def forward(self, x, scale=2):
            return x * scale

    fast, x = compiled(torch.nn.Sequential(Scale())), torch.randn(3)
    for _ in range(3):
        fast(x)
    Scale.forward.__defaults__ = (3,)
    assert_same(fast(x), x * 3)


def test_a_tangent_passes_through_a_compiled_function(target):
    fast, x = compiled(lambda x: x.sin() * 2), torch.randn(3)
    fast(x)
    with forward_ad.dual_level():
        y = fast(forward_ad.make_dual(x, torch.ones(3)))
        assert_same(forward_ad.unpack_dual(y).tangent, x.cos() * 2)


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda x: torch.randint_like(x, 1000),
        lambda x: torch.nn.functional.rrelu(-x, training=True),
    ],
)
def test_equal_calls_draw_apart_in_training(draw, target):
    x = torch.ones(50, requires_grad=True)
    assert compiled(lambda x: (draw(x) - draw(x)) * x)(x).count_nonzero() > 45


def test_a_diagonal_that_wraps_is_filled_at_any_size(target):
    fast = compiled(lambda x: x.fill_diagonal_(2, wrap=True))
    for size in [(7, 2), (9, 3), (3, 5)]:
        assert_same(fast(torch.zeros(size)), torch.zeros(size).fill_diagonal_(2, wrap=True))


def test_zeros_keep_their_signs_in_training(target):
    compiled = torch.compile(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)), backend="shapefuse")
    above, below = compiled(torch.ones(2, requires_grad=True))
    assert (above.tolist(), below.tolist()) == ([torch.inf] * 2, [-torch.inf] * 2)


def test_a_memory_budget_does_not_draw_again(target):
    x = torch.ones(40, 40, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        y = compiled(lambda x: torch.dropout(x, 0.5, True) * torch.rand_like(x))(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)


def test_what_is_kept_out_of_autocast_has_a_backward_in_float32(target):
    def fn(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    x, w = torch.randn(4, 64, requires_grad=True), torch.randn(64, 4)
    with torch.autocast("cpu", torch.bfloat16):
        results = [f(x, w) for f in (compiled(fn), fn)]
    assert_same(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_a_write_in_inference_mode_that_the_function_enters(target):
    def fn(x):
        with torch.inference_mode():
            return (x * 2).add_(1)

    x = torch.randn(3)
    assert_same(compiled(fn)(x), fn(x))


def test_a_write_under_another_name_changes_what_a_tensor_reports(target):
    def fn(x, w):
        whole = x * 1
        row = whole[0]
        whole.contiguous().unsqueeze_(0).mul_(w)
        return whole.dim(), whole.shape[0], row.requires_grad

    x, w = torch.randn(3, 4), torch.randn(4, requires_grad=True)
    assert torch.compile(fn, backend="shapefuse")(x, w) == fn(x, w)
