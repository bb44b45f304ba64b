"""What an sf.jit function reads from PyTorch's modules, tensors and settings."""

import concurrent.futures
import contextlib
import functools
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import shapefuse as sf

pytestmark = pytest.mark.usefixtures("target")
on_cpu = pytest.mark.parametrize("target", ["interpreter"], indirect=True)
X = torch.arange(1.0, 4.0)


def layers():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh())


def with_gain():
    x = torch.ones(3)
    x.gain = 2.0
    return x


# How to make the state, compute with it, and change it.
CHANGES = {
    "cached tensor": (
        lambda: functools.cache(lambda n: torch.ones(n)),
        lambda s, x: x * s(x.shape[0]),
        lambda s: s(3).mul_(2),
    ),
    "tensor's attribute": (with_gain, lambda s, x: x * s.gain, lambda s: setattr(s, "gain", 3.0)),
    "requires_grad": (with_gain, lambda s, x: x + s.requires_grad, torch.Tensor.requires_grad_),
    "parameters": (
        layers,
        lambda s, x: x + sum(each.sum() for each in s.parameters()),
        lambda s: s.append(nn.Linear(3, 3)),
    ),
    "forward": (layers, lambda s, x: s(x), lambda s: setattr(s[0], "forward", torch.neg)),
    **{
        f"tensors listed for {name}": (
            lambda: [torch.ones((), dtype=torch.int32), torch.ones(1), 0.1],
            lambda s, x, make=make: x * make(x, [s]),
            lambda s: s[0].add_(2),
        )
        for name, make in {
            "tensor": lambda _, data: torch.tensor(data),
            "as_tensor": lambda _, data: torch.as_tensor(data, dtype=torch.float64),
            "asarray": lambda _, data: torch.asarray(data),
            "new_tensor": torch.Tensor.new_tensor,
            "new": torch.Tensor.new,
        }.items()
    },
    "list as an argument": (lambda: [0, 1], lambda s, x: F.pad(x, s), list.reverse),
}


@on_cpu
@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_change_is_followed(name):
    make, compute, change = CHANGES[name]
    function = functools.partial(compute, state := make())
    fast = sf.jit(function)
    sf.reset_stats()
    before = [fast(X), fast(X)]
    torch.testing.assert_close(before, [function(X)] * 2)
    assert sf.stats()["traces"] == 1
    change(state)
    assert not torch.equal(function(X), before[0])
    torch.testing.assert_close(fast(X), function(X))


@on_cpu
def test_global_hooks_and_flags_are_followed(monkeypatch):
    act = nn.ReLU()
    fast = sf.jit(lambda x: act(x) * (1 + torch.backends.cudnn.benchmark))
    assert fast(X)[0] == 1
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert fast(X)[0] == 2
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
        assert fast(X)[0] == 4


@on_cpu
@pytest.mark.filterwarnings("error")
def test_a_mode_as_a_decorator_is_no_side_effect():
    fast = sf.jit(torch.autocast("cpu")(lambda x: x[None] @ x[:, None]))
    sf.reset_stats()
    assert [fast(X).dtype, fast(X).dtype] == [torch.bfloat16] * 2
    assert sf.stats()["traces"] == 1


@on_cpu
def test_the_clock_does_not_reach_an_operator():
    with pytest.raises(sf.ArgumentError, match="clock"):
        sf.jit(lambda x: F.leaky_relu(x, negative_slope=time.time() % 1))(X)


@on_cpu
def test_two_threads_trace_at_once():
    barrier = threading.Barrier(2, timeout=20)
    wait = functools.cache(lambda _thread: barrier.wait() * 0)  # which the tracer does not enter
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        calls = [
            pool.submit(sf.jit(lambda x, thread: x.exp() + wait(thread)), X, name) for name in "ab"
        ]
    torch.testing.assert_close([each.result() for each in calls], [X.exp()] * 2)
    assert not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("target", ["interpreter", "cuda"], indirect=True)
def test_without_tensor_arguments_captured_ones_choose_the_device(device):
    weight, calls = torch.ones(3, device=device), []
    with pytest.warns(UserWarning, match="changed 'calls'"):
        made = sf.jit(lambda scale: calls.append(1) or weight * scale)(2.0)
    torch.testing.assert_close(made, weight * 2)
    assert calls == [1]


@on_cpu
@pytest.mark.parametrize(
    "read", [lambda: X._version, lambda: torch.Tensor([X[0]]), lambda: torch.FloatTensor([X[0]])]
)
def test_reads_of_a_tensor_that_no_call_could_repeat_are_refused(read):
    with pytest.raises(sf.ArgumentError, match="cannot trace"):
        sf.jit(lambda x: x * read())(X)


def tagged(x, **attributes):
    vars(x).update(attributes)
    return x


@on_cpu
@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("fn", "others"),
    [
        (lambda x, y: x * 2 if x is y else x - y, [X, X + 1]),
        (lambda x, y: x * 2 if y is not X else x - y, [X, X + 1]),
        (lambda x, y: x * getattr(y, "gain", 5), [X, tagged(X + 1, gain=2), tagged(X + 1, gain=3)]),
        (lambda x, y: x * y.gain, [tagged(X + 1, gain=X * 2), tagged(X + 1, gain=X * 3)]),
        (lambda x, y: x + isinstance(y, nn.Parameter), [X + 1, nn.Parameter(X + 1, False)]),
        (lambda x, y: x + (y.__class__ is nn.Parameter), [X + 1, nn.Parameter(X + 1, False)]),
    ],
)
def test_an_argument_has_its_identity_class_and_attributes(fn, others, order):
    fast = sf.jit(fn)
    for y in order(others):
        assert torch.equal(fast(X, y), fn(X, y))


@on_cpu
def test_every_call_sets_attributes_on_results_and_arguments():
    def mark(x):
        y = x * 2
        x.seen, y.tag, y._source = True, "doubled", x + 1
        return y

    fast = sf.jit(mark)
    for x in X + 1, X + 2:
        y = fast(x)
        assert (x.seen, y.tag) == (True, "doubled") and torch.equal(y._source, x + 1)


@on_cpu
def test_a_generic_function_dispatches_as_in_eager():
    weight = functools.singledispatch(lambda _: 1)
    weight.register(torch.Tensor, lambda _: 2)
    weight.register(int, lambda _: 3)
    assert torch.equal(sf.jit(lambda x, n: x * weight(x) * weight(n))(X, 7), X * 6)


@on_cpu
def test_a_private_attribute_of_an_argument_is_read():
    fast, flagged = sf.jit(lambda x: x * getattr(x, "_scale", 1)), X.clone()
    flagged._scale = 3
    assert torch.equal(fast(X), X) and torch.equal(fast(flagged), X * 3)


@on_cpu
@pytest.mark.parametrize("ask", [lambda x: x._base is None, lambda x: x.is_inference()])
def test_what_a_stand_in_cannot_know_is_refused(ask):
    with pytest.raises(sf.Error, match="cannot trace Tensor"):
        sf.jit(lambda x: x * ask(x))(X)


@on_cpu
def test_a_set_of_one_tensor_that_is_passed_twice_is_refused():
    fast = sf.jit(lambda x, y: x * len({x, y}))
    assert torch.equal(fast(X, X + 1), X * 2)
    with pytest.raises(sf.Error, match="passed twice"):
        fast(X, X)


@on_cpu
@pytest.mark.parametrize("kind", [set, frozenset, dict.fromkeys])
@pytest.mark.parametrize("passes", [False, True])
def test_an_argument_that_is_a_key_outside_the_function_is_refused(kind, passes):
    chosen = kind([X])
    fast = sf.jit(lambda x, keys=None: x * 2 if x in (keys or chosen) else -x)
    rest = [chosen] * passes
    assert torch.equal(fast(X + 1, *rest), -X - 1)
    with pytest.raises(sf.Error, match="entry for 'x'"):
        fast(X, *rest)


@on_cpu
def test_an_argument_has_its_own_id():
    by_id, weakly = {id(X): 2}, torch.utils.weak.WeakIdKeyDictionary({X: 3})
    for fn in lambda x: x * by_id.get(id(x), 1), lambda x: x * weakly.get(x, 1):
        fast = sf.jit(fn)
        for x in X + 1, X, X + 2:
            assert torch.equal(fast(x), fn(x))


def by_match(x, n):
    match n:
        case int():
            return -x
    return x


@on_cpu
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x * (type(x) is torch.Tensor),
        lambda x, n: x * ((n > 2) is True) + ((n > 2) is not False),
        lambda x, n: x * {"level_2": 5}.get(f"level_{n}", 1),
        lambda x, n: x * len(str(n * 4)),
        lambda x, n: x * (f"{x.shape}" == "torch.Size([3])"),
        by_match,
    ],
)
def test_python_sees_the_real_class_and_text_of_a_stand_in(fn):
    fast = sf.jit(fn)
    for n in (3, 2):
        assert torch.equal(fast(X[:n], n), fn(X[:n], n))


@on_cpu
def test_a_size_in_a_message_takes_no_guard():
    @sf.jit
    def fn(x):
        torch._assert(x.dim() == 1, f"{x.shape} has {str(x.shape[0]).rjust(4)} rows")
        return x * 2

    sf.reset_stats()
    fn(X), fn(X[:2])
    assert sf.stats()["traces"] == 1


@on_cpu
@pytest.mark.parametrize(
    "read", [lambda x: x.numpy()[0], lambda x: float(x[0]), lambda x: {x.shape[0]: 1}[3]]
)
def test_a_refusal_that_the_function_catches_still_stands(read):
    def fn(x):
        with contextlib.suppress(Exception):
            return x * read(x)
        return -x

    with pytest.raises((sf.Error, TypeError)):
        sf.jit(fn)(X)
