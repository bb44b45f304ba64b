"""Matmuls, attention and convolutions: by the host's library, and generated."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compiled, fresh_compiler  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel

import shapefuse as sf
from shapefuse._torch import host, products
from shapefuse.nvfuser import FusionDefinition

on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)
on_real_devices = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
on_gpu = pytest.mark.parametrize("target", ["cuda"], indirect=True)
front_ends = pytest.mark.parametrize("front_end", [compiled, sf.jit], ids=["compile", "jit"])

attend = F.scaled_dot_product_attention
HEADS = (2, 4, 5, 8)
CASES = {
    "stacks": (torch.matmul, (2, 1, 3, 4), (3, 4, 5)),
    "linear": (F.linear, (2, 3, 4), (5, 4), (5,)),
    "scaled": (lambda *xs: torch.baddbmm(*xs, alpha=0.5, beta=-2), (3, 1), (2, 3, 4), (2, 4, 5)),
    "vector": (torch.addmv, (3,), (3, 4), (4,)),
    "causal": (partial(attend, is_causal=True, scale=0.3), HEADS, HEADS, HEADS),
    "grouped": (partial(attend, enable_gqa=True), HEADS, (2, 2, 7, 8), (2, 2, 7, 8)),
    "masked": (lambda q, mask: attend(q, q, q, mask.detach() > 0.5), HEADS, (5, 5)),
    "biased": (lambda q, bias: attend(q, q, q, bias), HEADS, (4, 1, 5)),
    "convolution": (
        lambda *xs: F.conv2d(*xs, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        *((2, 4, 6, 5), (6, 2, 3, 2), (6,)),
    ),
    "transposed": (
        lambda *xs: F.conv_transpose1d(*xs, stride=3, padding=1, output_padding=2, groups=2),
        *((2, 4, 5), (4, 3, 2), (6,)),
    ),
}


def with_gradients(function, args):
    y = function(*args)
    return y.detach(), torch.autograd.grad(y.sin().sum(), args, materialize_grads=True)


def draw(shapes, device, dtype=torch.float32):
    return [
        (torch.randn(shape, device=device, dtype=dtype) / 2).requires_grad_() for shape in shapes
    ]


@pytest.fixture
def computed(monkeypatch):
    """The kind and the arguments of each product that PyTorch is given."""
    seen = []

    def spy(function, *given):
        seen.append((function.__name__, given))
        return function(*given)

    monkeypatch.setattr(host, "LIBRARY", [partial(spy, each) for each in products.LIBRARY])
    return seen


def check_case(name, front_end, device, computed, use_libraries):
    function, *shapes = CASES[name]
    args = draw(shapes, device)
    fast = front_end(lambda *xs: function(*xs), use_libraries=use_libraries)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got, want = with_gradients(fast, args), with_gradients(function, args)
    assert_same(got[0], want[0], (1e-4, 1e-4))
    assert_same(got[1], want[1], (1e-4, 1e-4), strides=False)
    assert sum(sf.stats()["library_calls"].values()) == len(computed)
    assert bool(computed) == use_libraries


@on_interpreter
@front_ends
@pytest.mark.parametrize("name", CASES)
def test_the_host_computes_products_and_their_gradients(name, front_end, target, computed):
    check_case(name, front_end, "cpu", computed, True)


@on_interpreter
@pytest.mark.parametrize("name", CASES)
def test_the_reference_agrees_with_pytorch(name, target, computed):
    check_case(name, sf.jit, "cpu", computed, False)


@pytest.mark.slow
@front_ends
@pytest.mark.parametrize("name", CASES)
def test_generated_products(name, front_end, target, device, computed):
    check_case(name, front_end, device, computed, False)


@on_gpu
@front_ends
@pytest.mark.parametrize("use_libraries", [True, False])
@pytest.mark.parametrize("name", ["linear", "grouped", "biased", "convolution"])
def test_products_on_a_gpu(name, use_libraries, front_end, target, device, computed):
    check_case(name, front_end, device, computed, use_libraries)


@on_gpu
@pytest.mark.parametrize(
    ("kernel", "has_bias"),
    [
        ("FLASH", False),
        ("EFFICIENT", False),
        ("EFFICIENT", True),
        ("CUDNN", False),
        ("CUDNN", True),
    ],
)
def test_attention_runs_the_kernel_that_eager_would(
    kernel, has_bias, target, device, computed, monkeypatch
):
    def fn(packed, *bias):
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        return attend(query, key, value, *bias, is_causal=len(bias) == 0)

    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "none")
    fast = compiled(fn)
    for length in (72, 200):
        args = draw([(2, length, 3, 4, 64)], device, torch.bfloat16)
        bias = [torch.randn(2, 4, length, length, device=device).bfloat16()] * has_bias
        with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
            results = [with_gradients(lambda x, f=f, b=bias: f(x, *b), args) for f in (fast, fn)]
            with torch.no_grad():
                assert torch.equal(fast(*args, *bias), fn(*args, *bias))
        assert_same(*results, (2e-2, 2e-2))
    assert [name for name, _ in computed] == ["attention", "attention_backward", "attention"] * 2
    assert {given[-2] for _, given in computed} == {products.Kernel[kernel]}


@on_gpu
@front_ends
def test_cudnn_gradients_do_not_depend_on_an_earlier_layout(front_end, target, device, monkeypatch):
    def fn(packed):
        return attend(*packed.permute(2, 0, 3, 1, 4), is_causal=True)

    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "none")
    (packed,) = draw([(2, 88, 3, 4, 64)], device, torch.bfloat16)
    seed, fast = torch.randn(2, 4, 88, 64, device=device).bfloat16(), front_end(fn)
    seeds = seed, seed.transpose(1, 2).contiguous().transpose(1, 2)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        want = torch.autograd.grad(fn(packed), packed, seed)
        for each in seeds:
            got = torch.autograd.grad(fast(packed), packed, each)
            assert_same(got, want, (2e-2, 2e-2), strides=False)


@on_real_devices
def test_jit_extends_odd_matmuls_only_in_the_calls_that_gain(target, device, computed, monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "none")
    fast = sf.jit(F.linear, pad_dynamic_shapes=True)
    weight, bias = torch.randn(259, 257, device=device) / 8, torch.randn(259, device=device)
    for rows, extended in ((260, (288, 288)), (5, (257, 259))):
        x = torch.randn(rows, 257, device=device) / 8
        assert_same(fast(x, weight, bias), F.linear(x, weight, bias), (1e-4, 1e-4))
        _, (_, b, added, *_) = computed.pop()
        assert b.shape == extended and (added is bias) == (rows == 5)
    assert sf.stats()["traces"] == 1


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_numpy_products_can_be_generated(target):
    a, b = np.arange(24).reshape(2, 3, 4), np.arange(4)
    assert np.array_equal(sf.jit(np.matmul, use_libraries=False)(a, b), a @ b)
    assert sf.stats()["library_calls"] == {}


@on_real_devices
def test_nvfuser_multiplies_a_stack_where_it_lies(target, device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.linear(fd.define_tensor([-1] * 3), fd.define_tensor([-1] * 2)))
    x, weight = torch.randn(2, 6, 4, device=device), torch.randn(5, 4, device=device)
    assert_same(fd.execute([x, weight])[0], F.linear(x, weight))
    assert sf.stats()["launches"] == 0
    assert_same(fd.execute([x[:, :3], weight])[0], F.linear(x[:, :3], weight))


@on_interpreter
@front_ends
def test_a_matrix_times_a_vector_runs_the_kernel_for_that(front_end, target):
    args, fast = draw([(3, 4), (4,)], "cpu"), front_end(lambda a, v: a @ v)
    with torch.no_grad():
        assert_same(fast(*args), torch.mv(*args))
        with torch.profiler.profile(acc_events=True) as profile:
            fast(*args)
    assert "aten::mv" in {event.name for event in profile.events()}


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_a_product_counts_once_the_library_has_computed_it(target):
    fast, weight = sf.jit(lambda x, w: (x @ w).relu()), torch.ones(1024, 1024)
    fast(torch.ones(4, 1024), weight.T)
    assert sf.stats()["library_calls"] == {}
    for _ in range(2):
        for _ in range(3):
            fast(torch.ones(4, 64), weight[:64, :64].T)
        assert sf.stats()["library_calls"] == {"aten.mm.default": 1}
        sf.reset_stats()


@on_interpreter
def test_a_product_that_nothing_uses_is_not_counted(target):
    sf.jit(lambda x: (x @ x, x.t() @ x)[1])(torch.ones(2, 2))
    assert sf.stats()["library_calls"] == {"aten.mm.default": 1}


@on_interpreter
@front_ends
def test_a_bias_that_counts_for_nothing_may_hold_nan(front_end, target):
    def fn(bias, x, alpha):
        return [torch.addmm(bias, x, x, beta=0, alpha=each) for each in (2, alpha)]

    args = torch.full((2,), torch.nan), torch.ones(2, 2), 0.5
    assert_same(front_end(fn)(*args), fn(*args))


@on_interpreter
def test_run_time_factors_of_an_integer_product_are_truncated(target):
    def fn(x, alpha, beta):
        return torch.baddbmm(x, x, x, alpha=alpha, beta=beta)

    args = torch.arange(8).view(2, 2, 2), 2.6, 0.6
    assert_same(sf.jit(fn)(*args), fn(*args))
