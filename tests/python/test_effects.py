"""Calls with effects run once each, in eager's order among reads and writes."""

import pytest
import torch
from against_eager import assert_same, compiled, fresh_compiler  # noqa: F401
from torch.utils.checkpoint import checkpoint

import shapefuse as sf

on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)
on_gpu = pytest.mark.parametrize("target", ["cuda"], indirect=True)

SHARED, LOG = torch.zeros(4), []


@torch.library.custom_op("shapefuse_effects::advance", mutates_args=())
def advance(step: int) -> None:
    LOG.append((step, SHARED.sum().item()))
    SHARED.numpy()[:] += step


@torch.library.custom_op("shapefuse_effects::peek", mutates_args=())
def peek(like: torch.Tensor) -> torch.Tensor:
    LOG.append("peek")
    return like + SHARED.sum() + len(LOG)


advance.register_fake(lambda step: None)
peek.register_fake(torch.empty_like)


class Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        advance(1)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        advance(2)
        advance(2)
        return gradient * 2


def reads_on_both_sides(x, shared):
    before, copy = x * (shared + 1), shared.clone()
    advance(5)
    advance(5)
    return before, x * (shared + 1), copy


def writes_on_both_sides(x, shared):
    shared.add_(1)
    advance(2)
    shared[1:].mul_(3)
    return (x + shared,)


def reads_what_it_was_not_given(x, shared):
    shared.add_(2)
    return (peek(x.detach()) * x,)


def equal_and_unused_calls(x, shared):
    y = x.detach()
    peek(y)
    return (x * peek(y) + peek(y),)


def inside_a_function(x, shared):
    return (Noted.apply(x).sin(),)


def inside_a_checkpoint(x, shared):
    return (checkpoint(lambda x: (peek(x.detach()) * 0 + x * 2) + 1, x, use_reentrant=False),)


def under_settings(x, shared):
    with torch.autocast("cpu"):
        first = x @ x.t()
        with torch.no_grad():
            advance(1)
            second = x @ x.t()
    return first, second, x @ x.t()


def between_sizes(x, shared):
    flat, size = x.flatten().repeat(2), x.size()
    picked = flat[flat > 0.5]
    advance(1)
    return flat.view(2, *size) + picked.sum() + picked.shape[0], picked * 2


def beside_vmap(x, shared):
    advance(1)
    return (torch.vmap(torch.sin)(x) + shared,)


@on_interpreter
@pytest.mark.parametrize(
    "fn",
    [
        reads_on_both_sides,
        writes_on_both_sides,
        reads_what_it_was_not_given,
        equal_and_unused_calls,
        inside_a_function,
        inside_a_checkpoint,
        under_settings,
        between_sizes,
        beside_vmap,
    ],
)
def test_effects_keep_their_place(fn, target):
    fast = sf.compile(fn, fullgraph=True)
    for rows in (3, 6):
        found = []
        for run in fast, fn:
            SHARED.zero_()
            LOG.clear()
            x = torch.linspace(0, 1, rows * 4).view(rows, 4).clone().requires_grad_()
            results = run(x, SHARED)
            LOG.append("backward")
            results[0].sum().backward()
            found.append([results, [y.requires_grad for y in results], x.grad, SHARED + 0, [*LOG]])
        assert_same(*found)


@on_interpreter
def test_numbers_pass_over_an_effect(target):
    def fn(x, scale):
        y, half, total = x * scale, scale / 2, x.sum().item()
        torch.cpu.synchronize()
        return y * half + total, half

    fast = sf.compile(fn, fullgraph=True)
    for length, scale in (3, 0.5), (5, 1.5):
        assert_same(fast(torch.ones(length), scale), fn(torch.ones(length), scale))
    assert sf.stats()["traces"] == 2


@on_interpreter
def test_prints_come_in_order(target, capfd):
    def fn(x):
        torch._higher_order_ops.print("before {}", x)
        x.add_(1)
        torch._higher_order_ops.print("after {}", x)
        return x * 2

    assert_same(compiled(fn)(torch.zeros(1)), torch.full((1,), 2.0))
    assert capfd.readouterr().out == "before tensor([0.])\nafter tensor([1.])\n"


@pytest.mark.parametrize("target", ["interpreter", "cuda"], indirect=True)
def test_work_runs_on_the_stream_of_its_block(device):
    side = torch.Stream(device)

    def fn(late, x):
        with side:
            total = late + x * 2
        side.synchronize()
        return total + 1

    fast = compiled(fn)
    for value in (3, 5):
        late, x = torch.zeros(64, device=device), torch.ones(64, device=device)
        if device == "cuda":
            torch.cuda.synchronize()
        with side:
            if device == "cuda":
                torch.cuda._sleep(100_000_000)
            late.fill_(value)
        assert fast(late, x).tolist() == [value + 3] * 64
    assert sf.stats()["traces"] == 2


@on_gpu
@pytest.mark.parametrize("kind", [torch.cuda.Event, torch.Event])
def test_each_way_to_wait_for_a_stream(kind, target):
    side, event = torch.cuda.Stream(), kind()

    def by_a_new_event(late):
        torch.cuda.current_stream().wait_event(side.record_event())
        return late + 1

    def by_a_given_event(late):
        event.record(side)
        event.wait()
        return late + 1

    def by_the_stream(late):
        torch.cuda.current_stream().wait_stream(side)
        return late + 1

    for fast in map(compiled, [by_a_new_event, by_a_given_event, by_the_stream]):
        for value in (3, 5):
            late = torch.zeros(64, device="cuda")
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(100_000_000)
                late.fill_(value)
            assert fast(late).tolist() == [value + 1] * 64


@on_gpu
def test_an_event_is_recorded_after_the_writes_before_it(target):
    side, written = torch.cuda.Stream(), torch.cuda.Event()

    def fn(buffer, w):
        buffer.add_(1)
        written.record()
        return w @ w @ w

    fast, w = compiled(fn), torch.zeros(4096, 4096, device="cuda")
    buffer = torch.zeros(64, device="cuda")
    for step in (1, 2, 3):
        torch.cuda._sleep(50_000_000)
        fast(buffer, w)
        with torch.cuda.stream(side):
            written.wait()
            assert buffer.tolist() == [step] * 64


@on_gpu
def test_a_stream_that_is_made_inside_the_function(target):
    def fn(x):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = (x @ x).relu()
        torch.cuda.current_stream().wait_stream(side)
        return y + 1

    fast = torch.compile(fn, backend="shapefuse", dynamic=True)
    for size in (64, 512):
        x = torch.zeros(size, size, device="cuda")
        torch.cuda._sleep(50_000_000)
        assert_same(fast(x.fill_(1)), torch.full_like(x, size + 1))


@on_interpreter
def test_asking_for_determinism_traces_again(target):
    fast = compiled(lambda x, ids: x.index_add(0, ids, x))
    arguments = torch.ones(3), torch.tensor([0, 0, 1])
    fast(*arguments)
    torch.use_deterministic_algorithms(True)
    try:
        assert fast(*arguments).tolist() == [3, 2, 1]
    finally:
        torch.use_deterministic_algorithms(False)
    assert sf.stats()["traces"] == 2
