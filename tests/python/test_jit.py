"""sf.jit on PyTorch functions: arguments, guards, marks, captured state and updates."""

import collections
import copy
import dataclasses
import gc
import logging
import math
import os
import pickle
import random
import subprocess
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compiled
from jit_targets import traced_only, traced_or_on_gpu
from torch import nn
from workloads import WORKLOADS

import shapefuse as sf

pytestmark = pytest.mark.usefixtures("target")
r = torch.randn


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    sf.reset_stats()


def cloned(args):
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in args]


def assert_serves(fn, calls, traces=1):
    """Results and changed arguments are eager's, from so many traces."""
    fast = sf.jit(fn)
    sf.reset_stats()
    for args in calls:
        ours, theirs = cloned(args), cloned(args)
        assert_same((fast(*ours), ours), (fn(*theirs), theirs))
    assert sf.stats()["traces"] == traces
    return fast


@traced_only
class TestSizes:
    def test_zero_one_and_chance_equalities_are_ordinary(self):
        def fn(x, y):
            return torch.softmax(x * y, -1).t().reshape(-1) / x.shape[0]

        shapes = [(1, 1), (4, 4), (3, 5), (0, 2), (2, 0), (1, 7)]
        assert_serves(fn, [(r(shape), r(shape)) for shape in shapes])

    def test_a_broadcast_is_a_guard(self):
        calls = [(r(3, 4), r(3, 1)), (r(1, 5), r(1, 1)), (r(2, 1), r(2, 1))]
        fast = assert_serves(torch.add, [*calls, (r(3, 4), r(3, 4)), (r(1, 4), r(2, 4))], traces=3)
        with pytest.raises(sf.ShapeError, match=r"\[3, 4\] and \[3, 2\] cannot be broadcast"):
            fast(r(3, 4), r(3, 2))

    def test_slice_bounds_are_run_time_values(self):
        bounds = [(1, 3), (-4, -1), (5, 2), (-99, 99), (0, 0)]
        assert_serves(lambda x, a, b: x[:, a:b] * 2, [(r(2, 6), *each) for each in bounds])

    def test_pooling_channels_last(self):
        fast = sf.jit(nn.AdaptiveAvgPool2d(1))
        for side in (3, 4):
            x = r(2, side, side, 5).permute(0, 3, 1, 2)
            assert_same(fast(x), x.mean((2, 3), keepdim=True))

    def test_indices_are_run_time_values(self):
        def fn(x, i, j):
            x[j, ..., i] = x[None, i, :, torch.tensor(j)][0]
            return x[i] * 2

        assert_serves(fn, [(r(3, 2, 4), 0, 1), (r(5, 1, 5), -1, 3), (r(2, 2, 2), 1, -2)])

    def test_ints_and_floats_are_run_time_values(self):
        def fn(x, count, scale):
            return x * scale / math.sqrt(x.shape[0]) + count**2 - scale**count, count + 1, scale / 2

        assert_serves(fn, [(r(3), 2, 0.5), (r(8), 3, -1.5), (r(1), 0, 2.0)])

    def test_a_branch_on_a_size_or_float_is_a_guard(self):
        def fn(x, limit):
            y = x.sin() if x.shape[0] > 4 else x.cos()
            return y * limit if limit > 0 else y

        calls = [(r(5), 1.0), (r(9), 2.5), (r(2), 3.0), (r(6), -1.0), (r(7), 0.0), (r(4), 9.0)]
        assert_serves(fn, calls, traces=3)

    def test_a_number_used_as_a_constant_is_a_guard(self):
        def fn(x, dim, eps):
            return F.layer_norm(x, x.shape[-1:], eps=eps).sum(dim) + {0: 1, 1: 2}[dim]

        calls = [(r(2, 3), 0, 0.1), (r(4, 5), 0, 0.1), (r(2, 3), 1, 0.1), (r(2, 3), 1, 0.5)]
        assert_serves(fn, calls, traces=3)

    def test_a_size_computed_from_a_float(self):
        def fn(x, share):
            return x[: math.floor(x.shape[0] * share)] + isinstance(share, float)

        assert_serves(fn, [(r(10), 0.5), (r(7), 0.3), (r(4), 0.0)])

    def test_division_by_a_run_time_zero_raises(self):
        fast = assert_serves(lambda x, k: x[: x.shape[0] // k] + 1, [(r(6), 2), (r(7), 3)])
        with pytest.raises(ZeroDivisionError):
            fast(r(6), 0)

    def test_sizes_from_data(self):
        def fn(x, count):
            kept = x[x > 0]
            return kept.sum(), kept.shape[0], x[: count.item()] * x.max().item()

        assert_serves(fn, [(r(9), torch.tensor(3)), (-r(4).abs(), torch.tensor(0))])

    def test_a_branch_on_data_shows_the_line(self):
        @sf.jit
        def fn(x):
            if x.nonzero().shape[0] > 2:
                return x
            return -x

        with pytest.raises(
            sf.ShapeError, match=r"(?s)sf\.check.*if x\.nonzero\(\)\.shape\[0\] > 2"
        ):
            fn(r(4))

    def test_check_settles_a_branch_and_is_tested(self):
        @sf.jit
        def fn(x, count):
            n = count.item()
            sf.check(n > 2, "too few")
            return x[:n] + 1 if n > 1 else x

        assert fn(r(9), torch.tensor(4)).shape == (4,)
        with pytest.raises(sf.ShapeError, match="too few"):
            fn(r(9), torch.tensor(2))

    @pytest.mark.parametrize(
        "layout", [torch.t, lambda x: x[:, ::2], lambda x: x[:1].expand(3, -1)]
    )
    def test_other_layouts(self, layout):
        def fn(x):
            return x * 2, x.contiguous(), x[1:], x.flatten().cumsum(0)

        fast = sf.jit(fn)
        for x in (layout(r(4, 6)), layout(r(3, 8)), r(3, 5)):
            assert_same(fast(x), fn(x))
        assert sf.stats()["traces"] == 2


@traced_only
class TestMarks:
    def test_unbacked_needs_bounds_to_branch(self):
        fast = sf.jit(lambda x: x + 1 if x.shape[0] <= 64 else x)
        x = r(3)
        sf.mark_unbacked(x, 0)
        with pytest.raises(sf.ShapeError, match=r"sf\.check"):
            fast(x)
        sf.mark_unbacked(x, 0, min=1, max=64)
        for each in (x, r(1), r(64)):
            assert_same(fast(each), each + 1)
        assert sf.stats()["traces"] == 1
        assert_same(fast(beyond := r(65)), beyond)

    def test_a_marked_input_must_keep_its_marks(self):
        fast, x, y = sf.jit(torch.add), r(3), r(4)
        sf.mark_dynamic(x, 0, max=2)
        with pytest.raises(sf.ShapeError, match="max=2"):
            fast(x, x)
        for each in (x, y):
            sf.mark_unbacked(each, 0, shape_id="batch")
        with pytest.raises(sf.ShapeError, match="shape_id='batch'"):
            fast(x, y)

    def test_a_new_mark_traces_again_and_a_new_hint_does_not(self):
        fast = sf.jit(torch.sin)
        fast(r(3))
        for hint in (8, 16):
            sf.mark_unbacked(x := r(3), 0, hint_override=hint)
            fast(x)
        assert sf.stats()["traces"] == 2

    def test_static(self):
        fast = sf.jit(lambda x: type(x.shape[1]) is int)
        for width in (3, 3, 4):
            sf.mark_static(x := r(2, width), 1)
            assert fast(x) is True
        assert sf.stats()["traces"] == 2

    def test_unbacked_meets_unmarked(self):
        fast = sf.jit(torch.mul)
        sf.mark_unbacked(x := r(1, 4), 0)
        for a, b in ((x, r(1, 4)), (r(5, 4), r(5, 4)), (r(0, 2), r(0, 2))):
            assert_same(fast(a, b), a * b)
        assert sf.stats()["traces"] == 1


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    scale: float


Pair = collections.namedtuple("Pair", "low high")


@sf.jit
def halve(x):
    return x / 2


@traced_only
class TestArguments:
    def test_keywords_and_nesting(self):
        def fn(parts, *, batch, mode="sum", extra=None):
            total = sum(parts["xs"]) * batch.scale + batch.x
            found = total.sum() if mode == "sum" else total.max(0)
            return {"pair": Pair(total.min(), found), "same": [batch.x, None, "text", 3]}

        fast = sf.jit(fn)
        for n, mode in ((3, "sum"), (5, "sum"), (5, "max")):
            given = {"xs": (r(n), r(n))}, {"batch": Batch(r(n), n / 2), "mode": mode}
            got = fast(given[0], **given[1])
            assert_same(got, fn(given[0], **given[1]))
            assert type(got["pair"]) is Pair
            assert got["same"][0] is given[1]["batch"].x
        assert sf.stats()["traces"] == 2

    def test_dtype_rank_and_type_trace_again(self):
        calls = [(r(2), 1), (r(2).double(), 1), (r(2, 2), 1), (r(2), 1.0), (r(2), True), (r(3), 7)]
        assert_serves(lambda x, k: x.long() * k, calls, traces=5)

    def test_flags_that_dlpack_does_not_show(self):
        fast, x, y = sf.jit(torch.sub), r(3), r(3)
        negated = y._neg_view()
        for pair in [(x, y), (x, negated), (x, x), (x, y), (x, r(3, requires_grad=True))]:
            got, want = fast(*pair), torch.sub(*pair)
            assert_same((got, got.requires_grad), (want, want.requires_grad))
        assert sf.stats()["traces"] == 2

    def test_a_lambda_made_for_each_call(self):
        fast, x = sf.jit(lambda x, act: act(x)), r(3)
        for offset in (r(3), r(3)):
            assert_same(fast(x, lambda y, at=offset: y + at), x + offset)
        assert_same(fast(x, torch.tanh), x.tanh())
        assert sf.stats()["traces"] == 2

    def test_jitted_functions_nest(self):
        held = r(3)
        fast, x = sf.jit(lambda x: halve(x) + halve(held)), r(3)
        halve(held)
        fast(x)
        held += 1
        assert_same(fast(x), x / 2 + held / 2)

    @pytest.mark.slow
    def test_inside_torch_compile(self):
        bump = sf.jit(lambda x: x.add_(1))
        outer = torch.compile(lambda x: halve(bump(x.sin())).cos(), backend="eager")
        for x in (r(3), r(4)):
            assert_same(outer(x), ((x.sin() + 1) / 2).cos())

    def test_arguments_are_not_kept_alive(self):
        fast, x, module = sf.jit(lambda x, module: module(x)), r(2, 3), nn.Linear(3, 3)
        fast(x, module)
        references = weakref.ref(x), weakref.ref(module), weakref.ref(module.weight)
        del x, module
        assert references[0]() is None
        gc.collect()
        assert [each() for each in references] == [None] * 3

    def test_pickle_and_copy(self):
        assert pickle.loads(pickle.dumps(halve)) is halve
        model = sf.jit(nn.Linear(2, 2))
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin.weight is not model.weight
            assert_same(twin(x := r(3, 2)), model(x))

    def test_threads_share_one_trace(self):
        fast, results = sf.jit(lambda x: x.exp().sum(0)), {}
        inputs = [r(n, 3) for n in range(1, 7)]
        work = [lambda i=i: results.update({i: fast(inputs[i])}) for i in range(len(inputs))]
        threads = [threading.Thread(target=each) for each in work]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert_same([results[i] for i in range(len(inputs))], [x.exp().sum(0) for x in inputs])
        assert sf.stats()["traces"] == 1

    def test_settings_are_guarded(self):
        def fn(x, weight):
            return (x @ weight).float() + torch.ones(2)

        fast, args = sf.jit(fn), (r(3, 4), r(4, 2))
        fast(*args)
        with torch.autocast("cpu", torch.bfloat16):
            assert_same(fast(*args), fn(*args))
        torch.set_default_dtype(torch.float64)
        try:
            assert fast(*args).dtype is torch.float64
        finally:
            torch.set_default_dtype(torch.float32)

    def test_old_traces_are_dropped_with_a_warning(self):
        fast = sf.jit(lambda x, name: x + len(name))
        with pytest.warns(UserWarning, match="more than 64 traces.*'name' changed"):
            assert [fast(torch.zeros(()), "a" * n).item() for n in range(66)] == list(range(66))


@traced_only
class TestErrors:
    def test_an_operator_is_named(self):
        with pytest.raises(sf.Error, match=r"(?s)aten\._fft_r2c.*sf\.compile.*torch\.fft\.rfft"):
            sf.jit(lambda x: torch.fft.rfft(x))(r(8))

    @pytest.mark.parametrize(
        ("fn", "message"),
        [
            (lambda x: x * random.random(), "random generator"),
            (lambda x, draw=random.gauss: x * draw(0, 1), "random generator"),
            (lambda x: x.numpy(), "Tensor.numpy"),
            (lambda x: x.long().add_(0.5), "float32 result cannot be written"),
            (lambda x: torch.cat([x, x[0]]), "ranks 1 and 2"),
            (lambda x: x.select(0, 5), "index 5 is out of range"),
            (lambda x: x.view(7), "elements"),
            (lambda x: x @ x, "inner sizes"),
            (lambda x: x[:1].expand(2, 3).add_(1), "broadcast view"),
            (lambda x: collections.deque([x]), "in a deque"),
            (lambda x: x.to(torch.complex64).prod(), "cannot trace"),
        ],
    )
    def test_bad_functions(self, fn, message):
        with pytest.raises(sf.Error, match=message):
            sf.jit(fn)(r(2, 3))

    @pytest.mark.parametrize("make", [lambda: r(2).to_sparse(), lambda: r(2, device="meta")])
    def test_bad_tensors(self, make):
        fast = sf.jit(torch.neg)
        fast(r(2))
        with pytest.raises(sf.Error):
            fast(make())

    def test_a_complex_tensor_after_a_real_one(self):
        fast, z = sf.jit(torch.neg), r(2, dtype=torch.cfloat)
        fast(r(2))
        assert torch.equal(fast(z), -z)

    def test_bad_decorations(self):
        with pytest.raises(sf.ArgumentError, match="not a int"):
            sf.jit(3)
        with pytest.raises(sf.Error, match="no_such_option"):
            sf.jit(no_such_option=True)


SCALE = 2.0
WEIGHT = torch.ones(3)


def read_globals(x):
    return x * SCALE + WEIGHT


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU())
        self.gain, self.steps = 1.0, 0

    def forward(self, x):
        return self.layers(x) * self.gain


@traced_only
class TestCapturedState:
    def test_globals_are_never_stale(self, monkeypatch):
        fast, x = sf.jit(lambda x: read_globals(x)), r(3)
        for name, value in [
            ("WEIGHT", r(3)),
            ("WEIGHT", r(3)),
            ("SCALE", 5.0),
            ("WEIGHT", r(2, 3)),
        ]:
            monkeypatch.setitem(globals(), name, value)
            assert_same(fast(x), read_globals(x))
            WEIGHT.mul_(3)
            assert_same(fast(x), read_globals(x))
        assert sf.stats()["traces"] == 3

    def test_closures_containers_and_metadata(self):
        table, like = {"rows": [r(3), r(3)]}, r(2)

        def fn(x):
            return sum(table["rows"]) * x + like.shape[0] + sum(like.tolist())

        fast, x = sf.jit(fn), r(3)
        fast(x)
        table["rows"][1] = r(3)
        like.add_(1)
        assert_same(fast(x), fn(x))
        assert sf.stats()["traces"] == 1
        table["rows"].append(r(3))
        assert_same(fast(x), fn(x))
        like = r(5)
        assert_same(fast(x), fn(x))

    def test_numpy_s_arrays_and_functions_beside_tensors(self):
        table = np.ones(3, np.float32)

        def fn(x):
            return x * torch.tensor(table * 2) / np.sqrt(x.shape[0])

        fast = assert_serves(fn, [(r(2, 3),), (r(5, 3),)])
        table[1] = 7
        assert_same(fast(x := r(2, 3)), fn(x))

    def test_a_lazy_mapping_and_a_logger_are_left_alone(self):
        class Lazy(dict):
            def __init__(self, source):
                self.source = source

            def items(self):
                raise AssertionError("nothing asked for every entry")

        registry, logger = Lazy(None), logging.getLogger("test_jit")
        with warnings.catch_warnings(action="error"):
            assert_serves(lambda x: logger.debug("", logger._cache) or x + len(registry), [(r(2),)])

    def test_a_tensor_behind_an_opaque_object_is_read_afresh(self):
        held = r(3)
        reference = weakref.ref(held)
        fast, x = sf.jit(lambda x: x + reference()), r(3)
        fast(x)
        held.mul_(2)
        assert_same(fast(x), x + held)

    @torch.no_grad()
    def test_a_module_follows_its_changes(self):
        eager = Block()
        fast = sf.jit(copy.deepcopy(eager))
        changes = [
            lambda model: None,
            lambda model: setattr(model, "steps", 7),
            lambda model: model.layers[0].weight.mul_(2),
            lambda model: setattr(model.layers[0], "bias", nn.Parameter(torch.ones(4))),
            lambda model: model.eval(),
            lambda model: setattr(model, "gain", 3.0),
            lambda model: model.layers[2].register_forward_hook(lambda _, __, y: y + 1),
        ]
        for rows, change in enumerate(changes, 2):
            change(eager), change(fast)
            assert_same(fast(x := r(rows, 4)), eager(x))
            assert_same(dict(fast.state_dict()), dict(eager.state_dict()))
        assert sf.stats()["traces"] == 4

    @torch.no_grad()
    def test_instances_alike_share_a_method_s_trace(self):
        class Repeated(Block):
            @sf.jit
            def twice(self, x):
                return self(self(x))

        for block in (Repeated().eval(), Repeated().eval()):
            assert_same(block.twice(x := r(3, 4)), block(block(x)))
        assert sf.stats()["traces"] == 1

    def test_storing_a_traced_value_is_refused_and_undone(self):
        holder, log = types.SimpleNamespace(last=None), []
        with pytest.raises(sf.ArgumentError, match=r"holder\.last"):
            sf.jit(lambda x: setattr(holder, "last", x + 1))(r(2))
        with pytest.raises(sf.ArgumentError, match="'log'"):
            sf.jit(lambda x: log.append(x + 1))(r(2))
        assert (holder.last, log) == (None, [])
        with pytest.raises(sf.ArgumentError, match="changes the list 'xs'"):
            sf.jit(lambda xs: xs.append(xs[0] + 1))([r(2)])

    def test_a_python_side_effect_happens_once_and_warns(self):
        calls = []
        fast = sf.jit(lambda x: calls.append(1) or x + 1)
        with pytest.warns(UserWarning, match="changed 'calls'"):
            for dtype in (torch.float32, torch.float64) * 2:
                fast(r(2, dtype=dtype))
        assert len(calls) == 2


def through_views(x, y):
    row = x[1]
    x.t()[:2] += y.sum()
    x[..., ::2].mul_(2)
    x.view(-1)[0] = 7
    x.diagonal().sub_(1)
    return row * 1, x


def with_masks(x, y):
    x[x > 0] = 0.5
    x[torch.tensor([0, 2])] = y[0]
    return torch.add(x, 1, out=y).clamp_(max=1.2)


def on_a_copy(x, y):
    z = x.clone()
    first, second = z.chunk(2, 1)
    first.copy_(second).relu_()
    return z, first, y.zero_().shape[0]


@traced_only
class TestUpdates:
    @pytest.mark.parametrize("fn", [through_views, with_masks, on_a_copy])
    def test_match_eager(self, fn):
        assert_serves(fn, [(r(3, 4), r(3, 4)), (r(5, 6), r(5, 6))])

    def test_results_share_memory_as_in_eager(self):
        x = r(3, 4)
        same, row, fresh, whole, part = sf.jit(lambda x: (x, x[1], x * 1, y := x + 1, y[:, 2]))(x)
        assert same is x
        assert row.data_ptr() == x[1].data_ptr() != fresh[1].data_ptr()
        assert part.data_ptr() == whole[:, 2].data_ptr()

    def test_one_tensor_given_twice(self):
        def fn(a, b):
            a += 1
            return b * 2

        fast = sf.jit(fn)
        for twice in (False, True, False, True):
            a = torch.zeros(3)
            assert fast(a, a if twice else torch.zeros(3)).tolist() == [2 * twice] * 3
        assert sf.stats()["traces"] == 2
        base = torch.zeros(4, 2)
        assert fast(base[:, 0], base[:, 1]).tolist() == [0] * 4
        with pytest.raises(sf.ArgumentError, match=r"'[ab]' and '[ab]' share memory"):
            fast(base[1:], base[:-1])

    @torch.inference_mode()
    def test_in_inference_mode(self):
        assert_serves(lambda x: x.mul_(2)[1:], [(r(3),), (r(5),)])

    def test_autograd_learns_of_an_update(self):
        weight, x = r(3, requires_grad=True), r(3)
        loss = (weight * x).sum()
        sf.jit(lambda x: x.add_(1))(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_random_numbers_are_fresh_and_seeded(self):
        fast, x = sf.jit(lambda x: F.dropout(x, 0.5) + torch.rand_like(x)), torch.ones(64)
        draws = [(torch.manual_seed(seed), fast(x))[1] for seed in (1, 2, 1)]
        assert torch.equal(draws[0], draws[2])
        assert not torch.equal(draws[0], draws[1])


def small_inputs(name, device, index):
    """Inputs of the workload's kind, at one of a few small sizes."""
    shapes = {
        "masked_softmax": [(2, 5), (1, 9), (3, 2)],
        "rope": [(2, 3, 4), (1, 1, 6), (3, 2, 10)],
        "window": [(3, 8, 2), (1, 1, 0), (5, 33, 7)],
        "group_norm_silu": [(2, 2), (1, 3), (3, 1)],
    }.get(name, [(5, 16), (1, 1), (7, 33)])
    return WORKLOADS[name].inputs(lambda *size: r(size, device=device), *shapes[index])


@traced_or_on_gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_from_one_trace(name, device):
    assert_serves(WORKLOADS[name].fn, [small_inputs(name, device, i) for i in range(3)])


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_kernels_are_those_of_torch_compile(name, device):
    def sources(fast, inputs):
        torch.compiler.reset()
        return [kernel.source for kernel in sf.explain(fast, *inputs).kernels]

    inputs, fn = small_inputs(name, device, 2), WORKLOADS[name].fn
    ours = sources(sf.jit(fn), inputs)
    assert ours
    assert ours == sources(sf.compile(fn), inputs)
    if name == "row_sum_broadcast":
        # Nothing ties the two widths. Plain torch.compile would take equal ones for one size.
        inputs = inputs[0], r((len(inputs[0]), 35), device=device)
    assert sources(sf.jit(fn), inputs) == sources(compiled(fn), inputs)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_explain_says_why_a_function_was_traced_again():
    fast = sf.jit(lambda x: x.exp() if x.shape[0] > 2 else -x)
    assert len(fast.explain(r(3)).kernels) == 1
    assert "again: the program assumed" in fast.explain(r(1)).notes[-1]
    assert "dtype, device, layout, marks or fixed sizes of 'x'" in fast.explain(r(1, 1)).notes[-1]


@traced_or_on_gpu
def test_tensors_made_inside_and_scalars_on_the_cpu(device):
    def fn(x, scale):
        ramp = torch.arange(x.shape[1]).to(x.device) + torch.tensor([[1.0], [2.0]], device=device)
        return x * scale * torch.tensor(0.5) + ramp.sum(0), x.sum(0).cpu(), x[:, [0, -1]]

    assert_serves(fn, [(r(n, n + 1, device=device), torch.tensor(n / 3)) for n in (2, 5)])


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_streams_graphs_and_wrong_devices():
    fn, x = WORKLOADS["softmax"].fn, r(8, 64, device="cuda")
    fast, graph = sf.jit(fn), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.copy_(r(8, 64))
    graph.replay()
    assert_same(y, fn(x))
    with pytest.raises(sf.DeviceError, match="'b' is on cpu"):
        sf.jit(lambda a, b: a + b)(x, x.cpu())


def mixed(x, weight):
    rows = torch.softmax(x * weight, -1)
    return rows, rows.sum(0), x.cumsum(1)


def test_after_precompile_no_call_builds(device):
    fast, x, weight = sf.jit(mixed), r(3, 8, device=device), r(8, device=device)
    sf.mark_unbacked(x, 0, max=3)
    sf.mark_dynamic(x, 1, min=8, max=9)
    fast.precompile(x, weight)
    before = sf.stats()
    assert (before["launches"], before["traces"]) == (0, 1)
    for rows, width, offset in [(3, 8, 0), (1, 9, 0), (0, 8, 0), (2, 8, 1), (3, 9, 3)]:
        x = r(rows * width + offset, device=device)[offset:].view(rows, width)
        assert_same(fast(x, weight := r(width, device=device)), mixed(x, weight))
    after = sf.stats()
    assert [after[key] - before[key] for key in ("builds", "cache_hits", "traces")] == [0, 0, 0]


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_precompile_includes_the_backward_pass_and_changes_nothing():
    def fn(x, count):
        count += 1
        return x.tanh()

    fast, x, count = sf.jit(fn), r(5, requires_grad=True), torch.zeros(())
    fast.precompile(x, count)
    sf.reset_stats()
    fast(x, count).sum().backward()
    assert_same((x.grad, count), (1 - x.detach().tanh() ** 2, torch.ones(())))
    assert sf.stats()["builds"] == sf.stats()["cache_hits"] == sf.stats()["traces"] == 0


@traced_only
def test_a_first_call_loads_neither_dynamo_nor_sympy():
    script = """
import sys, torch, shapefuse as sf
from workloads import add_rms_norm, cross_entropy
x = torch.randn(4, 8, requires_grad=True)
sf.jit(add_rms_norm)(x, x, x[0])[0].sum().backward()
sf.jit(cross_entropy)(x, torch.arange(4)).backward()
print({"sympy", "torch._dynamo"} & set(sys.modules))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert said.strip() == "set()"
