"""Python numbers that vary between calls: arithmetic on them, and operators that take them."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from against_eager import assert_same, compiled, fresh_compiler, with_gradients  # noqa: F401

import shapefuse as sf

on_real_devices = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)

ARITHMETIC = {
    "fraction": lambda n, k, t: t % 1,
    "remainder": lambda n, k, t: (t % -1.5) + (k % t) + (t % n),
    "floor of a tenth": lambda n, k, t: n // 0.1 + k // t,
    "square": lambda n, k, t: t**2 + (k / n) ** 3 + k**-1,
    "alternating": lambda n, k, t: (-1.0) ** k,
    "twice by a constant": lambda n, k, t: k // n // -2,
    "twice by an argument": lambda n, k, t: n // 3 // k,
    "twice by a difference": lambda n, k, t: 9 // n // (k - 5),
    "towards zero": lambda n, k, t: int(k / n) + math.trunc(n / k),
    "smaller quotient": lambda n, k, t: min(6 / n, 1),
    "whole part": lambda n, k, t: float(int(t)),
    "grouping": lambda n, k, t: int(n * 0.7 * 10) + math.ceil(n * 0.1 * 3 / 0.3),
    "cancelling": lambda n, k, t: (t + 1e17) - 1e17 + int((n + 0.1) - 0.1),
    "shifts": lambda n, k, t: (1 << n) + (k * 40 >> n),
    "tens": lambda n, k, t: round(k * 5, -1),
}
NUMBERS = [(4, 3, 2.5), (5, -3, -0.7), (7, 7, 0.1), (2, -8, 3.1), (4, -1, -4.0), (4, -5, 0.001)]


def as_a_factor(x, number):
    return x * number


def as_a_size(x, number):
    return x[int(number) % 5 :].sum() * torch.arange(abs(int(number)) % 3 + 1)


def as_a_condition(x, number):
    return x + 1 if int(number) == -1 else x * 2 if number > 0.4 else x * 3


@on_interpreter
@pytest.mark.parametrize("use", [as_a_factor, as_a_size, as_a_condition])
@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("compile", [sf.compile, sf.jit])
def test_arithmetic_is_pythons(compile, name, use, target):
    def fn(x, k, t):
        return use(x, ARITHMETIC[name](x.shape[0], k, t))

    fast = compile(fn)
    for n, k, t in NUMBERS:
        x = torch.arange(1, n + 1, dtype=torch.float64)
        assert_same(fast(x, k, t), fn(x, k, t))
    assert not sf.stats()["fallbacks"]


@on_real_devices
def test_new_floats_need_no_trace_forward_or_backward(device):
    def fn(x, t):
        return (x * (t % 1 + t // 0.1 + t**2 + float(int(t)))).square()

    fast = sf.compile(fn, fullgraph=True)
    x = torch.arange(5, dtype=torch.float64, device=device, requires_grad=True)
    for t in 2.5, -0.7, 3.0, 0.001:
        got, want = ((y, *torch.autograd.grad(y.sum(), x)) for y in (fast(x, t), fn(x, t)))
        assert_same(got, want)
    assert (sf.stats()["traces"], sf.stats()["fallbacks"]) == (2, {})


@on_interpreter
def test_arithmetic_on_numbers_from_data(target):
    def fn(x):
        t, k = x[0].item(), x[1].long().item()
        return x * (t % 1), x * (7 // k // -2), x * int(k / 2)

    fast = sf.compile(fn, fullgraph=True)
    for values in [2.5, 3], [-0.25, -3], [0.5, 9]:
        x = torch.tensor(values, dtype=torch.float64)
        assert_same(fast(x), fn(x))


@on_interpreter
def test_arithmetic_in_a_graph_that_runs_in_parts(target):
    def fn(a, b, t):
        a.add_(t % 1)
        return b * t**2

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    got, want = sf.compile(fn)(ours[1:], ours[:-1], -2.5), fn(theirs[1:], theirs[:-1], -2.5)
    assert_same([got, ours], [want, theirs])


SCALED = {
    "add_": lambda x, y, scale: x.add_(y, alpha=scale),
    "add_ a number": lambda x, y, scale: x.add_(200, alpha=scale),
    "addcmul_": lambda x, y, scale: x.addcmul_(y, y, value=scale),
    "addcdiv_": lambda x, y, scale: x.addcdiv_(y, y.flip(0) / 65536, value=scale),
    "addcdiv": lambda x, y, scale: torch.addcdiv(x, y, y.flip(0) / 65536, value=scale),
}


@on_real_devices
@pytest.mark.parametrize("kind", ["constant", "argument", "tensor"])
def test_a_scaled_operand_is_widened_first(kind, device):
    def fn(xs, y, scale):
        scale = 0.25 if kind == "constant" else scale
        return [update(x, y, scale) for x, update in zip(xs, SCALED.values(), strict=True)]

    fast = sf.compile(fn, fullgraph=True)
    for dtype, scale in itertools.product([torch.half, torch.uint8], [301.0, 0.001]):
        y = torch.tensor([101.1, 127, 255], device=device).to(dtype)
        scale = torch.tensor(scale, device=device) if kind == "tensor" else scale
        got, want = (run([y.float() for _ in SCALED], y, scale) for run in (fast, fn))
        torch.testing.assert_close(got, want)
    assert (sf.stats()["traces"], sf.stats()["fallbacks"]) == (2, {})


@on_interpreter
@pytest.mark.parametrize("scale", [3, np.int64(3), torch.tensor(3, dtype=torch.uint8)], ids=repr)
@pytest.mark.parametrize("name", ["add_", "add_ a number", "addcmul_"])
def test_narrow_integers_do_not_wrap_on_their_way_in(name, scale, target):
    y, fast = torch.tensor([101, -128], dtype=torch.int8), sf.compile(SCALED[name], fullgraph=True)
    assert_same(fast(y.int(), y, scale), SCALED[name](y.int(), y, scale))


@on_interpreter
def test_integers_refuse_a_fractional_alpha(target):
    x = torch.arange(3)
    with pytest.raises(RuntimeError):
        sf.compile(SCALED["add_"], fullgraph=True)(x, x + 1, torch.tensor(0.5))
    assert x.tolist() == [0, 1, 2]


@on_interpreter
@pytest.mark.parametrize("weight", [1.0, torch.tensor(1.0)], ids=repr)
def test_a_list_reaches_its_end_points(weight, target):
    x, end = torch.tensor([1e9, -1e9]), torch.tensor([0.5, 3])
    sf.compile(lambda x, end, w: torch._foreach_lerp_([x], [end], w), fullgraph=True)(
        x, end, weight
    )
    assert x.tolist() == [0.5, 3]


@on_real_devices
def test_a_tensor_that_stands_for_a_number_has_a_numbers_dtype(device):
    def fn(x, steps):
        numbers = x.sum(), x.max().byte(), x.any(), x.half().min(), x.double().mean()
        filled = [torch.full(x.shape, each, device=x.device) for each in numbers]
        return *filled, *torch._foreach_pow(numbers[-1] / 2**40, [steps, steps[0].float()])

    x, steps = torch.tensor([2**40 + 1, 3], device=device), torch.tensor([1, 2], device=device)
    assert_same(sf.compile(fn, fullgraph=True)(x, steps), fn(x, steps))


@on_interpreter
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.arange(x[0], x[1]) * 2,
        lambda x: torch.full_like(x, x.sum()) * 2,
        lambda x: torch.add(x, x + 1, alpha=x[0]),
        lambda x: x[x[0] % 2] * x,
    ],
)
def test_an_operator_reads_a_tensor_as_a_number(fn, target):
    fast = sf.compile(fn)
    for values in [2, 5, 1], [3, 9, 0, 4]:
        assert_same(fast(torch.tensor(values)), fn(torch.tensor(values)))


@on_real_devices
@pytest.mark.parametrize("compile", [sf.compile, sf.jit])
def test_the_order_of_a_norm_is_an_argument(compile, device):
    def fn(x, order):
        return torch.linalg.vector_norm(x, order, dim=1)

    fast = compile(fn)
    x = torch.tensor([[1.0, -3, 0, 2], [0.5, 4, -2, 1]], device=device)
    for order in 3.0, math.inf, 0.0, -math.inf, 1.0, -1.5, 3, 0:
        assert_same(fast(x, order), fn(x, order))
    x = (x + 0.25).requires_grad_()
    for order in 3.0, math.inf, -math.inf, 1:
        assert_same(*(with_gradients(partial(run, order=order), [x]) for run in (fast, fn)))
    assert not sf.stats()["fallbacks"]


@on_interpreter
def test_a_range_of_integers_is_the_same_for_constants_and_arguments(target):
    fast = sf.compile(lambda x, start: x + torch.arange(start, 4, dtype=torch.int64))
    assert fast(torch.tensor(0), -0.7).tolist() == [0, 1, 2, 3]
    assert fast(torch.tensor(0), 1.5).tolist() == [1, 2, 3]


@on_real_devices
@pytest.mark.parametrize("compile", [sf.compile, sf.jit])
def test_a_range_of_narrow_integers_truncates_its_start_and_step(compile, target, device):
    def fn(x, *bounds):
        return x + torch.arange(*bounds, dtype=x.dtype, device=x.device)

    fast, x = compile(fn), torch.zeros((), dtype=torch.int32, device=device)
    for bounds, expected in ((2.1, -2.9, -1.0), [2, 1, 0, -1, -2]), ((0.5, 6.2, 1.5), [0, 1, 2, 3]):
        assert fast(x, *bounds).tolist() == fn(x, *bounds).tolist() == expected


@on_interpreter
def test_numpy_goes_on_from_the_first_two_integers_of_a_range(target):
    def fn(x, *bounds):
        return x + np.arange(*bounds, dtype=x.dtype)

    fast, x = sf.jit(fn), np.zeros((), np.int32)
    for bounds, expected in ((2.1, -2.9, -1.0), [2, 1, 0, -1, -2]), ((0.5, 6.2, 1.5), [0, 2, 4, 6]):
        assert fast(x, *bounds).tolist() == fn(x, *bounds).tolist() == expected


@on_interpreter
@pytest.mark.parametrize("compile", [sf.compile, sf.jit])
def test_a_beta_of_zero_hides_the_bias(compile, target):
    def fn(bias, x, beta):
        return torch.addmm(bias, x, x, beta=beta)

    fast, bias, x = compile(fn), torch.tensor([math.nan, 1]), torch.randn(2, 2)
    for beta in 0.5, 0.0, 2, 0:
        assert_same(fast(bias, x, beta), fn(bias, x, beta))


def test_other_back_ends_keep_pytorchs_graph():
    targets = []

    def record(module, _inputs):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return module.forward

    sf.compile(lambda: None)
    torch.compile(lambda x, t: x * (t % 1), backend=record, dynamic=True)(torch.ones(2), 2.5)
    assert "<built-in function mod>" in targets


@on_interpreter
def test_min_and_max_return_one_of_their_numbers(target):
    def fn(x, t):
        return x * max(x.shape[0], t), x * min(1, t, 2.5), max(t, 0.5), min(x.shape[0], 4)

    fast = compiled(fn)
    for length, t in (3, 7.5), (5, 0.25), (2, 2.0):
        assert_same(fast(torch.arange(length), t), fn(torch.arange(length), t))


@on_interpreter
@pytest.mark.parametrize("fullgraph", [False, True])
def test_min_and_max_return_one_of_their_tensors(fullgraph, target):
    def fn(a, b):
        return max(a, b) * 2, min([a, b]) + max(b * 3, 1e-3) * a

    fast = sf.compile(fn, fullgraph=fullgraph)
    for pair in (1.0, 1.0), (1.0, float("nan")), (2.0, -1.0):
        a, b = (torch.tensor(x, requires_grad=True) for x in pair)
        assert_same(with_gradients(fast, [a, b]), with_gradients(fn, [a, b]))


@on_interpreter
def test_max_of_a_tensor_and_a_number_keeps_the_type_of_the_larger(target):
    def fn(x, small):
        return x * max(x.sum(), 0.5), 1 / max(small, 1e-9)

    arguments = torch.arange(3), torch.zeros((), dtype=torch.half)
    assert_same(sf.compile(fn)(*arguments), fn(*arguments))


@on_interpreter
def test_min_and_max_of_numbers_from_data_keep_the_first_beside_nan(target):
    def fn(x):
        t, ones = x.item(), x.new_ones(2)
        return ones * max(0, t), ones * max(t, 0.5), ones * min(2.0, t)

    fast = sf.compile(fn, fullgraph=True)
    for t in (3.0, -1.0, math.nan):
        assert_same(fast(torch.tensor(t)), fn(torch.tensor(t)))


@on_interpreter
def test_numpy_calls_have_numpys_dtypes(target):
    def elementwise(x):
        a = x.numpy()
        return a / 3, np.arctan2(a, a + 1), a.reshape(-1, 1) * 2, np.sqrt(a)

    def others(x):
        return np.square(x.numpy()), x.numpy().cumprod(), np.identity(2) * x.numpy().mean()

    x = torch.arange(1, 5, dtype=torch.int32) * 1001
    for fast, fn in (compiled(elementwise), elementwise), (sf.compile(others), others):
        assert_same(*([torch.from_numpy(a) for a in run(x)] for run in (fast, fn)))
