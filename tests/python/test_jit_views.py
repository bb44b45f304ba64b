"""Views, copies and layouts under sf.jit are eager's, for every size that a trace serves."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, significant_strides
from jit_targets import traced_only, traced_or_on_gpu
from torch.utils._pytree import tree_leaves

import shapefuse as sf

pytestmark = pytest.mark.usefixtures("target")
r = torch.randn


def sharing(tensors):
    """For each tensor, the first one in the same memory."""
    places = [x.untyped_storage().data_ptr() if x.numel() else None for x in tensors]
    return [place and places.index(place) for place in places]


def outcome(fn, make):
    torch.manual_seed(0)
    args = make()
    tensors = [*args, *tree_leaves(fn(*args))]
    return tensors, sharing(tensors), [x.requires_grad for x in tensors]


def assert_as_eager(fn, *makers, traces=None):
    fast = sf.jit(fn)
    sf.reset_stats()
    for make in makers:
        assert_same(outcome(fast, make), outcome(fn, make))
    assert traces in (None, sf.stats()["traces"])


def transposes(*shapes):
    return [lambda shape=shape: [r(shape[::-1]).t()] for shape in shapes]


def bump(x):
    x += 1
    return x.sum()


@traced_only
class TestReshapes:
    COPIES = (torch.Tensor.contiguous, torch.flatten, torch.ravel, lambda x: x.reshape(1, -1))

    @pytest.mark.parametrize("copy", COPIES)
    @pytest.mark.parametrize("shapes", [[(3, 4), (1, 4), (5, 2)], [(4, 1), (3, 4), (0, 4)]])
    @pytest.mark.parametrize(
        "use",
        [
            lambda x, y: y,
            lambda x, y: bump(y),
            lambda x, y: (bump(x), y * 1),
            lambda x, y: (bump(y[:1]), x.sum()),
        ],
    )
    def test_are_views_for_the_sizes_that_eager_s_are(self, copy, shapes, use):
        assert_as_eager(lambda x: use(x, copy(x.t())), *(lambda s=s: [r(s)] for s in shapes))

    @pytest.mark.parametrize(
        "shapes", [[(3, 4), (1, 4), (4, 1)], [(1, 1), (3, 4), (0, 2)], [(0, 0), (2, 3)]]
    )
    def test_take_one_trace_where_nothing_could_tell(self, shapes):
        def fn(x):
            return (x * 2).t().reshape(-1).relu_(), x.t().contiguous() + 1, x.t().flatten().sum()

        assert_as_eager(fn, *(lambda s=s: [r(s)] for s in shapes), traces=1)

    def test_follow_the_strides_of_an_input(self):
        def fn(x):
            x.reshape(x.shape[0], -1)[:, 0] = 0
            return x.sum()

        gaps = [lambda: [r(4, 2, 3)[::2]], lambda: [r(2, 2, 4)[..., :3]], lambda: [r(6, 3, 2)[::3]]]
        assert_as_eager(fn, *gaps, traces=2)

    def test_a_write_that_turns_on_a_size_from_data_is_checked(self):
        def fn(x):
            kept = x[x[:, 0] > 0]
            kept.t().reshape(-1).zero_()
            return kept

        fast, x = sf.jit(fn), torch.ones(3, 2)
        assert_same(fast(x), fn(x))
        with pytest.raises(sf.ShapeError, match="unbacked"):
            fast(x[:1])

    def test_is_contiguous_is_answered_for_each_call(self):
        assert_as_eager(
            lambda x: x.new_full((), x.t().is_contiguous()),
            *(lambda s=s: [r(s)] for s in [(3, 4), (1, 4), (2, 2)]),
            traces=2,
        )

    def test_view_refuses_what_eager_does(self):
        with pytest.raises(sf.ShapeError, match="Use reshape"):
            sf.jit(lambda x: x.view(-1))(r(3, 4).t())

    @pytest.mark.parametrize("copy", [np.ravel, np.ascontiguousarray, lambda x: x.reshape(-1)])
    def test_numpy_s_too(self, copy):
        def fn(x):
            copy(x.T)[...] = 0
            return copy(x[::2]), x.T

        fast = sf.jit(fn)
        for shape in [(3, 4), (1, 4), (2, 3), (4, 1), (5, 2)]:
            ours, theirs = np.ones(shape), np.ones(shape)
            for got, want in zip(fast(ours), fn(theirs), strict=True):
                assert np.array_equal(got, want)
                assert np.shares_memory(got, ours) == np.shares_memory(want, theirs)


ALIASES = {
    "diagonals": lambda x: (x.diagonal(), x.diagonal(-1), x.t().diagonal(1)[1:]),
    "another dtype": lambda x: (x.view(torch.int32)[1], y := x * 2, y.view(torch.int32)),
    "idle dropout": lambda x: (F.dropout(x, 0.5, False), F.dropout(x, 0.0), F.dropout1d(x, 0.0)),
    "itself": lambda x: (x.float(), x.contiguous(), +x, x.flatten(0, 0), x.type_as(x)),
    "copies": lambda x: (x.clone(), x.to(x.dtype, copy=True), x.roll(0), x.repeat(1, 1), x * 1),
    "one group": lambda x: (F.channel_shuffle(x[None], 1), F.pixel_shuffle(x[None], 1)),
    "no padding": lambda x: (F.pad(x, (0, 0)), F.interpolate(x[None], scale_factor=1.0)),
    "pieces": lambda x: (*x.chunk(2), *(x + 1).unbind(1)[:2], x.unfold(1, 2, 1)),
    "parts of results": lambda x: ((x * 2)[:, 1], (x + 1).expand(2, -1, -1), (x - 1).t()[::2]),
    "detached": lambda x: (x.detach(), y := x.exp(), y.detach()[0]),
}


@traced_or_on_gpu
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", ALIASES)
def test_results_share_memory_as_in_eager(name, requires_grad, device):
    def make(size):
        return lambda: [r(size, 4, device=device, requires_grad=requires_grad)]

    assert_as_eager(ALIASES[name], make(4), make(6))


@traced_only
def test_a_write_to_a_returned_view_reaches_autograd():
    x, weight = r(3, 4), r(4, requires_grad=True)
    loss = (x * weight).sum()
    sf.jit(lambda x: x[1])(x).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    def gradient(split):
        whole, part = split(weight)
        part.mul_(3)
        return torch.autograd.grad(whole.sum(), weight)

    def split(x):
        return (y := x * 2), y[1:]

    assert_same(gradient(sf.jit(split)), gradient(split))


@traced_only
class TestRepeatedElements:
    @pytest.mark.parametrize(
        "write",
        [
            lambda x: x.unfold(0, 2, 1)[0].add_(1),
            lambda x: x.unfold(0, 2, 1).zero_(),
            lambda x: x.expand(2, -1).t()[1:, 1].mul_(3),
            lambda x: x.as_strided((2, 3), (1, 1))[1].neg_(),
        ],
    )
    def test_a_write_that_has_one_meaning_is_made(self, write):
        assert_as_eager(write, lambda: [r(5)], lambda: [r(7)])

    def test_any_other_is_refused(self):
        with pytest.raises(sf.ShapeError, match="share memory"):
            sf.jit(lambda x: x.unfold(0, 2, 1).add_(1))(r(5))
        with pytest.raises(sf.ShapeError, match="share memory"):
            sf.jit(lambda x: x[0].add_(1))(r(5).unfold(0, 3, 1))


@traced_only
def test_updates_whose_twins_take_other_arguments():
    assert_as_eager(lambda x: x.pow_(2).ldexp_(x.sign()), lambda: [r(3)])
    assert set(sf.jit(lambda x: x.bernoulli_())(r(64)).tolist()) == {0, 1}


@traced_only
def test_a_write_to_a_captured_numpy_array_is_refused():
    table = np.zeros(3, np.float32)
    assert_as_eager(lambda x: torch.from_numpy(table + 1).add_(x), lambda: [r(3)])
    with pytest.raises(sf.Error, match="captured NumPy array"):
        sf.jit(lambda x: torch.from_numpy(table[1:]).add_(x))(r(2))


LAID_OUT = {
    "asked for": lambda x: (
        x.new_empty_strided(x.shape, x.stride()).zero_(),
        torch.empty_permuted(x.shape, (2, 0, 3, 1), device=x.device).zero_(),
        x.clone(memory_format=torch.contiguous_format),
    ),
    "pointwise": lambda x: (2.5**x, x[:1, :, :1, :1] + x, x.where(x > 0, 0), torch.ones_like(x)),
    "moved": lambda x: (x.roll(1, 2), F.pad(x, (1, 1)), x.flip(1), torch.cat([x, x], 1), x.tril()),
    "images": lambda x: (F.max_pool2d(x, 2), F.interpolate(x, scale_factor=2), F.group_norm(x, 2)),
    "norms": lambda x: (F.batch_norm(x, None, None, training=True), x.softmax(1), x.cumsum(2)),
    "reshaped": lambda x: (x.flatten(2) * 2, x.diagonal(0, 2, 3) + 1, x.sum(0), x[:, [0, 1]]),
}


@traced_or_on_gpu
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2)])
@pytest.mark.parametrize("name", LAID_OUT)
def test_results_are_laid_out_as_in_eager(name, order, device):
    def make(*shape):
        return lambda: [torch.empty_permuted(shape, order, device=device).normal_()]

    assert_as_eager(LAID_OUT[name], make(2, 4, 6, 4), make(3, 6, 4, 8))


@traced_only
def test_an_empty_first_call_does_not_settle_the_layout():
    def make(rows):
        return lambda: [r(rows, 3, 4).permute(2, 0, 1)]

    assert_as_eager(
        lambda x: (x.mT.mT + 1, x.movedim(0, 2).transpose(1, 2).exp()), *map(make, (0, 2))
    )


@traced_only
def test_the_order_of_strides_with_gaps_selects_a_trace():
    layouts = [lambda: [r(4, 6)[:, ::2]], lambda: [r(4, 6).t()[::2]], lambda: [r(5, 8)[::2, 1:]]]
    assert_as_eager(torch.sin, *layouts, traces=2)


@traced_only
def test_an_axis_of_one_does_not_hide_the_order_of_its_neighbours():
    layouts = [lambda: [r(4, 3, 6)[..., ::2]], lambda: [r(7, 1, 2).permute(2, 1, 0)]]
    assert_as_eager(lambda x: x.copy_(x.flip(0)).sin(), *layouts)


@traced_only
@pytest.mark.parametrize(
    "update",
    [
        lambda x, y: torch._foreach_add_([x, x], 1),
        lambda x, y: torch._foreach_mul_([x, x.t(), y], [2, 3, 4]),
        lambda x, y: torch._foreach_add_([x, y], [y, x]),
        lambda x, y: torch._foreach_addcmul_([x, y], [y, x], [y, x], torch.tensor([2.0, 3.0])),
    ],
)
def test_the_members_of_a_list_are_updated_in_turn(update):
    def fn(x, y):
        update(x, y)
        return x + y

    assert_as_eager(fn, lambda: [r(3, 3), r(3, 3)], lambda: [r(3, 3)] * 2)


@traced_only
def test_a_list_update_gives_no_gradient_to_a_member_that_had_none():
    assert_as_eager(
        lambda x, y: (torch._foreach_add_([x, y], 1), x, y)[1:],
        lambda: [r(3, requires_grad=True) * 1, r(3)],
    )


@traced_only
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_view_of_a_written_input_is_newer_than_the_write(mode):
    def fn(x):
        with mode():
            x[1:] = x[:-1] * 2
        return x.chunk(2)[0]

    def gradient(call):
        x = torch.arange(4.0, requires_grad=True)
        return torch.autograd.grad(call(x * 1).square().sum(), x)

    assert_same(gradient(sf.jit(fn)), gradient(fn))


@traced_only
def test_a_mask_of_rank_0_takes_no_branch():
    def fn(x):
        x[x > 0] = 7
        return x

    assert_as_eager(fn, lambda: [torch.tensor(1.0)], lambda: [torch.tensor(-1.0)], traces=1)


# Generated programs. A step makes a tensor of rank 3 from another, or writes to it.

STEPS = [
    lambda x: x.transpose(0, 1),
    lambda x: x.permute(2, 0, 1),
    lambda x: x[::2],
    lambda x: x[:, :2],
    lambda x: x[..., 1:],
    lambda x: x.contiguous(),
    lambda x: x.flatten(0, 1)[None],
    lambda x: x.flatten(1)[..., None],
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x.diagonal(0, 0, 2)[:, None],
    lambda x: x.detach(),
    lambda x: x * 2,
    lambda x: x.clone(),
    lambda x: x.add_(1),
    lambda x: x[:1].mul_(3),
]
LAYOUTS = [
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    lambda x: torch.cat([x, x], 2)[..., : x.shape[2]],
    lambda x: x.repeat_interleave(2, 0)[::2],
]


def generated(choose):
    steps = [(choose.choice(STEPS), choose.randint(max(i - 2, 0), i)) for i in range(6)]
    weighted, returned = choose.randrange(6), choose.sample(range(7), 2)

    def program(x, weight):
        pool = [x]
        for i, (step, source) in enumerate(steps):
            pool.append(step(pool[source]))
            if i == weighted and weight.requires_grad:
                pool[-1].add_(weight)
        return [pool[i] for i in returned], pool[-1].sum()

    return program


def run_generated(program, shape, layout, trains):
    torch.manual_seed(0)
    leaves = [r(size, dtype=torch.float64, requires_grad=trains) for size in (shape, ())]
    x = layout(leaves[0] * 1)
    tensors = [x, *tree_leaves(program(x, leaves[1]))]
    seen = tensors, sharing(tensors), [y.requires_grad for y in tensors]
    if not trains:
        return seen, significant_strides(x)
    loss = sum(y.square().sum() for y in tensors)
    return seen, torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)]
)
def test_generated_programs_of_views_and_writes(seeds):
    for seed in seeds:
        choose = random.Random(seed)
        program, layout, trains = generated(choose), choose.choice(LAYOUTS), seed % 3 == 0
        fast = sf.jit(program)
        for _ in range(5):
            call = choose.choices([1, 1, 2, 3, 4], k=3), layout, trains
            got, want = ({f"{seed}: {call}": run_generated(f, *call)} for f in (fast, program))
            assert_same(got, want, strides=False)
