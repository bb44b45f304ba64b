"""Writes in place under sf.compile: through views, to any layout, and to inputs that overlap."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compiled, fresh_compiler, with_gradients  # noqa: F401
from torch.testing._internal.two_tensor import TwoTensor

import shapefuse as sf

on_real_devices = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


def numbers(*shape, device="cpu"):
    return (torch.arange(torch.Size(shape).numel(), device=device) * 7 % 11).float().view(shape)


def sharing(tensors):
    places = [x.untyped_storage().data_ptr() for x in tensors]
    return [places.index(place) for place in places]


def check(fn, calls, device="cpu", fallbacks=(), compile=sf.compile):
    """Each call takes its arguments from one buffer, all of which is compared afterwards."""
    fast = compile(fn)
    for take in calls:
        ours, theirs = numbers(16, 12, device=device), numbers(16, 12, device=device)
        got, want = fast(*take(ours)), fn(*take(theirs))
        assert_same([got, ours], [want, theirs])
        assert sharing([*got, ours]) == sharing([*want, theirs])
    assert list(sf.stats()["fallbacks"]) == list(fallbacks)


LAYOUTS = [
    lambda b: [b[:5]],
    lambda b: [b[3:10]],
    lambda b: [b[1:8, 2:9]],
    lambda b: [b[:7].t()],
]


def in_gaps(x):
    x.unfold(1, 2, 3).add_(1)
    return (x * 1,)


def short_of_the_end(x):
    y = x * 2
    y.unfold(0, 2, 2)[1:, ..., 0].zero_()
    return (y,)


def in_patches(x):
    x.unfold(0, 2, 2).unfold(1, 3, 4).transpose(0, 1).unbind(-1)[1].mul_(x.sum())
    return ()


def in_unsafe_pieces(x):
    y = x * 2
    first, second = y.unsafe_chunk(2, 1)
    first.neg_()
    y[0] = 5
    return y, second * 1


def keeping_strides(x):
    y, z = x.t() * 2, x.contiguous() + 1
    y.masked_fill_(y > 5, -1)
    z.t().zero_()
    return y, z, y.as_strided((3,), (2,)) * 1


def before_a_copy(x):
    x.tril_()
    x.contiguous().add_(1)  # x itself, or a copy, by its strides
    return ()


def after_a_copy(x):
    flat = x.flatten()
    x.add_(100)
    return (flat[1::3] * 1,)


def returning_views(x):
    x[0] = 9
    return x[x.shape[0] // 2 :], x.add_(1).diagonal(1), x.split(2, 1)[1], x, x.sum()


@on_real_devices
@pytest.mark.parametrize(
    "fn",
    [
        in_gaps,
        short_of_the_end,
        in_patches,
        in_unsafe_pieces,
        keeping_strides,
        before_a_copy,
        after_a_copy,
        returning_views,
    ],
)
def test_a_write_to_any_layout(fn, device):
    check(fn, LAYOUTS, device)


@on_interpreter
@pytest.mark.parametrize("fn", [in_gaps, in_patches, returning_views])
def test_the_same_in_inference_mode_and_under_torch_compile(fn, target):
    with torch.inference_mode():
        check(fn, LAYOUTS[1:3], compile=compiled)


@on_interpreter
@pytest.mark.parametrize(
    "fn", [in_gaps, short_of_the_end, keeping_strides, after_a_copy, returning_views]
)
def test_gradients_of_writes_to_an_input(fn, target):
    x, fast = numbers(5, 7).requires_grad_(), sf.compile(fn)
    got, want = (with_gradients(lambda x, f=f: f((x * 1)[1:, 1:]), [x]) for f in (fast, fn))
    assert_same(got, want)


@on_interpreter
def test_a_returned_view_keeps_the_index_that_it_was_taken_at(target):
    def step(cache, place):
        row = cache[place]
        row += 1
        place += 1
        return (row,)

    check(step, [lambda b: (b[2:], torch.tensor(3)), lambda b: (b[1:], torch.tensor(0))])


@on_interpreter
def test_returned_views_as_another_dtype(target):
    def fn(x):
        halves = x.view(torch.int16)
        return x * 2, halves.chunk(2, -1)[1], halves[:, 2:].view(x.dtype).tensor_split(2, -1)[1]

    check(fn, LAYOUTS[:3])


@on_interpreter
def test_a_list_is_written_through_unfold(target):
    def fn(x):
        torch._foreach_add_([x.unfold(1, 2, 3), x[0]], 1)
        return (x * 2,)

    check(fn, LAYOUTS)


@on_interpreter
def test_a_returned_view_that_was_turned_in_place(target):
    def fn(x):
        view = x.add_(1)[:-1]
        view.t_()
        return (view,)

    x = numbers(6, 4).clone()  # PyTorch 2.16 cannot trace t_ when the input is a view
    want, got = fn(x.clone()), sf.compile(fn)(x)
    assert_same(got, want)
    assert sharing([x, *got]) == [0, 0]


def read_after_write(a, b):
    a.add_(1)
    return (b * 2,)


def write_both(a, b):
    early = b[1:]
    a.mul_(2)
    labels = F.one_hot(b.long() % 3, 3)
    b[0] += a.sum()
    return early, labels, a - b


def write_a_list(a, b):
    torch._foreach_add_([a], 1)
    return b * 2, a[a.shape[0] // 2 :]


def read_before_write(a, b):
    a.copy_(b * 2)
    return (b[1:],)


PAIRS = [
    lambda b: (b[:4], b[8:12]),
    lambda b: (b[2:6], b[3:7]),
    lambda b: (b[3:7], b[2:6]),
    lambda b: (b[:4], b[3:7]),
    lambda b: (b[2:6], b[2:6]),
    lambda b: (b[:, ::2], b[:, 1::2]),
    lambda b: (b[:6, :6], b[:6, :6].t()),
]


@on_real_devices
@pytest.mark.parametrize("fn", [read_after_write, write_both, write_a_list, read_before_write])
@pytest.mark.parametrize("first", [0, 1])
def test_inputs_overlap_in_another_way_on_each_call(fn, first, device):
    check(fn, PAIRS[first:] + PAIRS[:first], device)


def scale_each(a, b):
    torch._foreach_mul_([a, b], [2.0, 3.0])
    return ()


def average_each(a, b):
    torch._foreach_lerp_([a, b], [a * 3, b + 1], 0.25)
    return ()


def average_each_by_a_tensor(a, b):
    torch._foreach_lerp_([a, b], [a * 3, b + 1], a.new_full((), 0.75))
    return ()


def copy_in_turn(a, b):
    first, second = a * 0, a + 1
    torch._foreach_copy_([first, a, second], [b, a * 2, b])
    return first, second


def tied_late_in_a_list(a, b):
    fresh = [a + n for n in range(5)]
    torch._foreach_add_(self=[*fresh, a, b], scalar=1)
    return fresh


@on_real_devices
@pytest.mark.parametrize(
    "fn", [scale_each, average_each, average_each_by_a_tensor, copy_in_turn, tied_late_in_a_list]
)
def test_members_of_a_list_are_updated_in_turn(fn, device):
    calls = [PAIRS[0], PAIRS[1], PAIRS[4], lambda b: [b[:4]] * 2]
    # On a GPU, eager updates the members at once, and those that overlap race.
    fast = sf.compile(fn)
    for take in calls:
        ours, theirs = numbers(16, 12, device=device), numbers(16, 12)
        got, want = fast(*take(ours)), fn(*take(theirs))
        assert_same([x.cpu() for x in (*got, ours)], [*want, theirs])
    assert not sf.stats()["fallbacks"]


def repeat_in_a_list(x):
    y, z = x * 1, x + 2
    torch._foreach_add_([y, z, y], [z, y, x])
    torch._foreach_mul_((z[1:], z[:-1]), 2)
    return y, z


def write_what_a_list_returns(x):
    y = x * 2
    torch._foreach_add_([y, x], 1)[1][1:].neg_()
    return y, x[0]


@on_interpreter
@pytest.mark.parametrize("fn", [repeat_in_a_list, write_what_a_list_returns])
def test_members_that_the_graph_shows_to_be_shared(fn, target):
    check(fn, LAYOUTS[:3])


@on_interpreter
def test_a_list_may_read_one_memory_many_times_in_one_trace(target):
    def fn(a, b, c, d):
        torch._foreach_add_([a, b], [c, d])
        return ()

    check(fn, [lambda x, n=n: (x[:3], x[3:6], x[8:11], x[n : n + 3]) for n in (12, 9, 8)])
    assert sf.stats()["traces"] == 1


@on_interpreter
@pytest.mark.parametrize("fn", [read_after_write, scale_each])
@pytest.mark.parametrize("first", [0, 1])
def test_overlap_inside_a_tensor_subclass(fn, first, target):
    fast = sf.compile(fn)
    for take in PAIRS[first:4] + PAIRS[:first]:
        found = []
        for run in fast, fn:
            buffers = numbers(16, 12), -numbers(16, 12)
            results = run(*map(TwoTensor, *map(take, buffers)))
            found.append([*buffers, *(part for x in results for part in (x.a, x.b))])
        assert_same(*found)


@on_interpreter
def test_nested_tensors_that_share_their_offsets_are_not_views(target):
    def fn(x, y):
        before = x * 2
        x.mul_(3)
        return before.values(), (x + y).values()

    fast, offsets = sf.compile(fn), torch.tensor([0, 1, 4])
    for take in PAIRS[:3]:
        found = []
        for run in fast, fn:
            buffer = numbers(16, 12)
            nested = (torch.nested.nested_tensor_from_jagged(x, offsets) for x in take(buffer))
            found.append([*run(*nested), buffer])
        assert_same(*found)


@on_interpreter
def test_inputs_that_share_no_element_need_one_trace(target):
    check(read_after_write, [PAIRS[5], lambda b: (b[:9, ::2], b[:9, 1::2])])
    assert sf.stats()["traces"] == 1


@on_interpreter
def test_a_custom_kernel_that_writes_without_raising_the_version(target):
    def add_one(x):
        x.numpy()[:] += 1

    def fn(a, b):
        torch.ops.shapefuse_writes.add_one(a)
        return (b * 2,)

    with torch.library._scoped_library("shapefuse_writes", "FRAGMENT") as library:
        library.define("add_one(Tensor(a!) x) -> ()")
        library.impl("add_one", add_one, "CPU")
        library.impl("add_one", lambda x: None, "Meta")
        fast = sf.compile(fn)
        for take in PAIRS[:4]:
            ours, theirs = numbers(16, 12), numbers(16, 12)
            assert_same([fast(*take(ours)), ours], [fn(*take(theirs)), theirs])


@on_interpreter
def test_overlap_inside_autocast(target):
    def fn(a, b):
        with torch.autocast("cpu"):
            return (a.mul_(0.5).t() @ b,)

    check(fn, PAIRS[:2], fallbacks=["a write to overlapping inputs"])


def write_without_gradient(a, b):
    before = b + 0
    with torch.no_grad():
        a.add_(2)
    after = b * 2
    return before, after, after[1:]


@on_interpreter
@pytest.mark.parametrize("fn", [read_after_write, write_without_gradient])
def test_gradients_of_inputs_that_overlap(fn, target):
    x, fast = numbers(8, 3).requires_grad_(), sf.compile(fn)
    for pair in PAIRS[1:3]:
        runs = (lambda x, f=f, pair=pair: f(*pair(x * x)) for f in (fast, fn))
        assert_same(*(with_gradients(run, [x]) for run in runs))


@on_interpreter
def test_overlap_between_tensors_that_kernels_cannot_hold(target):
    calls = [lambda b, pair=pair: pair(b.view(torch.complex64)) for pair in PAIRS[:3]]
    fast = sf.compile(read_after_write)
    for take in calls:
        ours, theirs = numbers(16, 12), numbers(16, 12)
        assert_same([fast(*take(ours)), ours], [read_after_write(*take(theirs)), theirs])


@on_interpreter
@pytest.mark.parametrize(("calls", "falls_back"), [(LAYOUTS[::3], False), (LAYOUTS, True)])
def test_a_window_on_a_written_input(calls, falls_back, target):
    def fn(x):
        x.add_(1)
        x.as_strided((2,), (1,), 45).neg_()
        return (x.as_strided((3,), (2,), 40) * 2,)

    check(fn, calls, fallbacks=["aten.as_strided.default"] * falls_back)


# The first two axes can be joined in the second alone.
BOXES = [lambda b: [b.view(4, 4, 12)[:, :3, :5]], lambda b: [b.view(4, 4, 12)[:3, :, :5]]]


def write_through_a_reshape(x):
    x.reshape(-1, x.shape[2]).add_(1)
    return ()


def write_before_a_reshape_is_read(x):
    flat = x.flatten(0, 1)
    x.neg_()
    return (flat * 1,)


def return_a_reshape(x):
    return (torch.flatten(x, 0, 1),)


@on_interpreter
@pytest.mark.parametrize(
    "fn", [write_through_a_reshape, write_before_a_reshape_is_read, return_a_reshape]
)
def test_a_copy_that_is_a_view_at_other_strides(fn, target):
    check(fn, BOXES)


@on_interpreter
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_that_nothing_tells_from_a_view_needs_no_guard(mode, target):
    with mode():
        check(lambda x: ((x.flatten(0, 1) * 2).relu_(), x.sum()), BOXES)
    assert sf.stats()["traces"] == 1


@on_interpreter
def test_a_write_that_an_unbacked_size_would_lose_is_refused(target):
    fast = sf.compile(lambda x: x.t().contiguous().add_(1))
    many, one = numbers(5, 4), numbers(1, 4)
    for x in many, one:
        sf.mark_unbacked(x, 0)
    fast(many)
    assert_same(many, numbers(5, 4))
    with pytest.raises(sf.ShapeError, match="contiguous gives a view"):
        fast(one)


@on_interpreter
def test_an_intermediate_and_its_view_as_another_dtype_share_memory(target):
    def fn(x):
        y = x * 2
        return y, y.view(torch.int32)[1:], y.view(torch.int16)

    check(fn, LAYOUTS[:1])


@on_interpreter
def test_results_that_are_the_given_destinations(target):
    def fn(x, low, high):
        return (*torch.aminmax(x, dim=0, out=(low, high)), high[1:])

    check(fn, [lambda b: (b[:5], b[8], b[9])])


def fill_a_detached_input(x, w):
    alias = x.detach()
    alias[1:] = w * 2
    return alias, alias.t()[1:], x * 3


def scale_a_detached_intermediate(x, w):
    y = x + 1
    return y.detach().mul_(w)[1:], y


@on_interpreter
@pytest.mark.parametrize("fn", [fill_a_detached_input, scale_a_detached_intermediate])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_gradients_through_a_write_to_a_detached_alias(fn, needs_gradient, target):
    found = []
    for run in sf.compile(fn), fn:
        x, w = numbers(4, 3).requires_grad_(needs_gradient), numbers(3).requires_grad_()
        results, gradients = with_gradients(run, [x, w])
        found.append([results, gradients, x, sharing([x, *results])])
        found[-1].append([y.requires_grad for y in (x, *results)])
    assert_same(*found)


@on_interpreter
def test_negated_views_beside_a_written_buffer(target):
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", numbers(4))
            self.register_buffer("scale", numbers(4) + 1)

        def forward(self, x):
            self.total.add_(1)
            return self.total * self.scale + x

    ours, theirs = Running(), Running()
    fast = torch.compile(ours, backend="shapefuse")
    for negates_scale, x in [
        (False, numbers(4)),
        (False, numbers(4)._neg_view()),
        (True, numbers(4)),
    ]:
        for model in (ours, theirs) if negates_scale else ():
            model.scale = model.scale._neg_view()
        assert_same(fast(x), theirs(x))
