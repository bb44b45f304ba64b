"""Marks, bounds, data-dependent sizes and run-time windows through PyTorch's tracer."""

import numpy as np
import pytest
import torch
from against_eager import assert_matches_eager, assert_same, compiled, fresh_compiler  # noqa: F401

import shapefuse as sf

on_cpu = pytest.mark.parametrize("target", ["cpu"], indirect=True)
on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


def traces():
    return sf.stats()["traces"]


def marked(*shape, dim=0, mark=sf.mark_unbacked, **bounds):
    x = torch.randn(shape)
    mark(x, dim, **bounds)
    return x


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


@on_cpu
@pytest.mark.parametrize(
    "fn",
    [
        rms_norm,
        lambda x, w: torch.softmax(x * w, -1),
        lambda x, w: torch.nn.functional.layer_norm(x, x.shape[-1:], w),
        lambda x, w: (x + w).sum(1),
    ],
    ids=["rms_norm", "softmax", "layer_norm", "sum"],
)
def test_rows_of_any_count_are_traced_once(fn, target):
    fast, weight = sf.compile(fn), torch.randn(64)
    for rows in (64, 2, 7, 1, 0):  # the first call's two sizes are equal by chance
        x = torch.randn(rows, 64)
        assert_same(fast(x, weight), fn(x, weight))
    assert traces() == 1


@torch._dynamo.allow_in_graph
def opaque_squeeze(x):
    return x.squeeze() * 2


# PyTorch's backed_size_oblivious gives each of these a wrong answer or an internal error.
SMALL_SIZES_MATTER = {
    "empty": lambda x: x + 1 if x.shape[0] == 0 else x.sum(),
    "squeeze": lambda x: x.squeeze(0) * 2,
    "squeeze_all": lambda x: x.squeeze() * 2,
    "length_of_slice": lambda x: x.sum() + x[1:].shape[0],
    "corner": lambda x: x[-3:, 2:] * 2,
    "squeeze_within": lambda x: opaque_squeeze(x),
    "broadcast": lambda x: x + torch.ones(5, 1) if x.shape[0] in (1, 5) else x * 2,
}


@on_interpreter
@pytest.mark.parametrize("first", [5, 1])
@pytest.mark.parametrize("name", SMALL_SIZES_MATTER)
def test_sizes_0_and_1_keep_their_meaning(name, first, target):
    fn = SMALL_SIZES_MATTER[name]
    fast = sf.compile(fn, fullgraph=True)
    for shape in ((first, 7), (6 - first, 7), (0, 7), (5, 0)):
        x = torch.randn(shape)
        assert_same(fast(x), fn(x))


@on_interpreter
def test_a_first_batch_of_one_fixes_nothing_unless_it_broadcasts(target):
    def heads(x):
        return x.view(x.shape[0], -1, 2).transpose(1, 2).softmax(-1)

    fast = sf.compile(heads, fullgraph=True)
    for x in (torch.randn(1, 8), torch.randn(4, 12)):
        assert_same(fast(x), heads(x))
    assert traces() == 1
    fast = sf.compile(lambda x, y: (x + y).relu())
    for rows in (1, 4):
        x, y = torch.randn(rows, 3), torch.randn(4, 3)
        assert_same(fast(x, y), (x + y).relu())
    assert traces() == 3


@on_interpreter
def test_indices_and_values_broadcast_on_a_later_call(target):
    def fn(x, rows, columns, values):
        return x.index_put((rows, columns), values, accumulate=True)

    fast, x = sf.compile(fn, fullgraph=True), torch.zeros(6, 7)
    for rows, columns, values in ((4, 4, 4), (1, 4, 4), (3, 1, 1), (1, 1, 1)):
        args = x, torch.arange(rows), torch.arange(columns) + 1, torch.randn(values)
        assert_same(fast(*args), fn(*args))
    with pytest.raises(sf.ShapeError, match="must broadcast"):
        fast(x, torch.arange(3), torch.arange(4), torch.randn(4))


def test_long_rows_are_scanned(target, device):
    def fn(x):
        return x.cumsum(0), torch.stack([x, -x]).long().cumsum(1), (x > 0).nonzero()

    fast = sf.compile(fn, fullgraph=True)
    for length in (1000, 0, 1, 64, 20_001):
        x = torch.randint(-9, 9, (length,), device=device).float()
        assert_same(fast(x), fn(x), strides=False)


@on_interpreter
def test_squeezing_a_size_from_data_follows_the_data(target):
    fast = sf.compile(lambda x: x.nonzero().squeeze() + 1)
    for x in torch.tensor([[1, 0, 1], [0, 1, 0], [0, 0, 0]]):
        assert_same(fast(x), x.nonzero().squeeze() + 1)


@on_interpreter
@pytest.mark.parametrize(
    "fn",
    [lambda x: x.nonzero(as_tuple=True), torch.where, lambda x: x[0].nonzero().squeeze(1)],
    ids=["as_tuple", "where", "squeeze"],
)
def test_squeezing_the_other_axis_asks_nothing_of_the_data(fn, target):
    fast = sf.compile(lambda x: fn(x > 0), fullgraph=True)
    for x in (torch.ones(3, 4), torch.zeros(3, 4), torch.eye(3, 4) * torch.arange(4).eq(0)):
        assert_same(fast(x), fn(x > 0), strides=False)
    assert traces() == 1


@on_interpreter
@pytest.mark.filterwarnings("ignore:Error detected in")
def test_a_gradient_formula_that_branches_on_a_count_breaks_the_graph(target):
    def fn(x):
        return x[x > 0].cumsum(0).sin().sum()

    fast = sf.compile(fn)
    for x in (torch.randn(20), -torch.ones(5), torch.arange(-2.0, 2.0)):
        x.requires_grad_()
        assert_same(torch.autograd.grad(fast(x), x), torch.autograd.grad(fn(x), x))


def branch_on_rows(x):
    return x + 1 if x.shape[0] >= 1 else x - 1


@on_interpreter
def test_bounds_fold_a_branch_and_refuse_other_sizes(target):
    fast = sf.compile(branch_on_rows, fullgraph=True)
    for rows in (8, 1, 64):
        x = marked(rows, 5, min=1, max=64)
        assert_same(fast(x), x + 1)
    assert_same(fast(torch.ones(3, 5)), torch.full((3, 5), 2.0))
    assert traces() == 1
    with pytest.raises(sf.ShapeError, match=r"input 'x' has size 65 on axis 0.*max=64"):
        fast(marked(65, 5, min=1, max=64))
    with pytest.raises(sf.ShapeError, match=r"input 'x' has size 0 on axis 0.*min=1"):
        fast(marked(0, 5, min=1, max=64))
    assert fast(torch.ones(65, 5)).shape == (65, 5)  # it promised nothing, so it is traced


@on_interpreter
def test_other_marks_are_traced_again(target):
    def fn(x):
        return x * min(x.shape[0], 64)

    fast = sf.compile(fn, fullgraph=True)
    calls = [
        marked(8, 5, min=1, max=64),
        marked(100, 5, min=64),
        marked(100, 5, max=128),
        marked(8, 5, dim=-1, min=1, max=64),
        marked(8, 5, dim=[0, 1]),
        marked(8, 5, min=8, max=8),
        marked(8, 5, mark=sf.mark_dynamic, max=32),
        marked(8, 5, mark=sf.mark_static),
    ]
    for count, x in enumerate(calls, 1):
        assert_same(fast(x), fn(x))
        assert traces() == count
    fast(marked(9, 6, min=1, max=64, hint_override=32))
    assert traces() == len(calls)
    fast(marked(9, 5, mark=sf.mark_static))
    assert traces() == len(calls) + 1


@on_interpreter
def test_shape_id_ties_axes_of_a_modules_nested_arguments(target):
    class Sum(torch.nn.Linear):
        def forward(self, x, *, more):
            return super().forward(x + more["y"])

    model = Sum(5, 3).requires_grad_(False)
    fast = sf.compile(model, fullgraph=True)
    assert fast.weight is model.weight
    for rows in (4, 1, 0):
        x, y = marked(rows, 5, shape_id="rows"), marked(rows, 5, shape_id="rows")
        assert_same(fast(x, more={"y": y}), model(x, more={"y": y}))
    assert traces() == 1
    with pytest.raises(sf.ShapeError, match=r"more\['y'\]' has size 1 .* 'x', which has size 4"):
        fast(marked(4, 5, shape_id="rows"), more={"y": marked(1, 5, shape_id="rows")})


def test_bad_marks_are_refused():
    x = np.zeros((2, 3))
    with pytest.raises(sf.OutOfRangeError, match=r"axis 2 .* rank 2"):
        sf.mark_dynamic(x, 2)
    with pytest.raises(sf.ArgumentError, match="min=5, max=4"):
        sf.mark_unbacked(x, 0, min=5, max=4)
    with pytest.raises(sf.DTypeError, match="list"):
        sf.mark_static([1, 2])


@on_interpreter
def test_a_check_is_a_fact_and_an_assertion(target):
    def fn(x):
        sf.check(x.shape[0] % 8 == 0)
        return x.view(x.shape[0] // 8, 8).sum(1)

    fast = sf.compile(fn, fullgraph=True)
    for size in (16, 40):
        x = marked(size)
        assert_same(fast(x), fn(x))
    assert traces() == 1
    with pytest.raises(sf.ShapeError, match="8"):
        fast(marked(12))
    with pytest.raises(sf.ShapeError):
        fn(torch.ones(12))


@on_interpreter
def test_pytorchs_own_marks_and_checks_reach_the_program(target):
    def fn(x):
        torch._check(x.shape[0] <= 10)
        return x[:10] * 2

    fast = compiled(fn)
    x = marked(4, 3, mark=torch._dynamo.decorators.mark_unbacked)
    assert_same(fast(x), x * 2)
    with pytest.raises(RuntimeError, match=r"'x' has size 11 on axis 0.*10"):
        fast(marked(11, 3, mark=torch._dynamo.decorators.mark_unbacked))


def test_a_mask_of_any_count_is_traced_and_built_once(target, device):
    def fn(x, chosen):
        return x[chosen] * 2

    fast, x = sf.compile(fn, fullgraph=True), torch.randn(40, 8, device=device)
    builds = []
    for count in (17, 0, 2, 23, 40, 1):  # a single row may take a variant of its own
        chosen = torch.randperm(40, device=device) < count
        assert_same(fast(x, chosen), fn(x, chosen))
        builds.append(sf.stats()["builds"])
    assert (traces(), sf.stats()["fallbacks"], builds[-2]) == (1, {}, builds[0])


def test_sizes_and_numbers_read_from_tensors(target, device):
    def fn(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[:n] + 1, x.new_ones(n), x.nonzero(), x * x.max().item(), n + 1, x.sum().item()

    fast, x = sf.compile(fn, fullgraph=True), torch.tensor([1.0, 0, 3, 0, 2], device=device)
    for count in torch.tensor([[3], [0], [1], [5]], device=device):
        assert_same(fast(x, count), fn(x, count))
    assert (traces(), sf.stats()["fallbacks"]) == (1, {})
    with pytest.raises(sf.ShapeError):
        fast(x, torch.tensor([6], device=device))


def test_a_window_whose_bounds_come_from_data(target, device):
    def fn(x, bounds):
        start, stop = bounds.tolist()
        return x[:, start:stop] * 2, x[:, start:stop:3].sum(1)

    fast, x = sf.compile(fn, fullgraph=True), torch.randn(3, 37, device=device)
    for bounds in torch.tensor([[2, 30], [-9, -2], [9, 3], [4, 99], [50, 60], [-99, 6]]):
        assert_same(fast(x, bounds.to(device)), fn(x, bounds))
    assert (traces(), sf.stats()["fallbacks"]) == (1, {})


def test_pad_widths_and_new_shapes_are_run_time_values(target, device):
    def fn(x, before, after, copies):
        padded = torch.nn.functional.pad(x, (before, after), value=-1.0)
        return padded.expand(copies, -1, -1).reshape(-1, padded.shape[1]) + 1

    fast, x = sf.compile(fn, fullgraph=True), torch.randn(3, 37, device=device)
    for numbers in ((2, 3, 4), (7, 20, 2), (16, 5, 3)):
        assert_same(fast(x, *numbers), fn(x, *numbers))
    assert (traces(), sf.stats()["fallbacks"]) == (1, {})


@on_interpreter
def test_a_float_attribute_is_a_constant_until_it_changes(target):
    model = torch.nn.LeakyReLU(0.5)
    fast, x = compiled(model), torch.randn(9)
    for model.negative_slope, count in ((0.5, 1), (0.25, 2), (0.125, 2), (3.0, 2)):
        assert_same(fast(x), model(x))
        assert traces() == count


@on_interpreter
def test_a_float_that_an_operator_fixes_is_never_stale(target):
    def fn(x, eps):
        return torch.nn.functional.layer_norm(x * eps, (5,), eps=eps)

    fast = compiled(fn)
    for eps in (0.5, 2.0, 0.5):
        x = torch.randn(3, 5, requires_grad=True)
        got, want = fast(x, eps), fn(x, eps)
        assert_same(got, want)
        assert_same(*(torch.autograd.grad(y[:, 0].sum(), x) for y in (got, want)))


@on_cpu
def test_python_floats_are_arguments(target):
    def fn(x, bound):
        return (x * bound).clamp(-bound, bound) + torch.nn.functional.leaky_relu(x, bound / 2)

    assert_matches_eager(fn, [(torch.randn(3, 5), bound) for bound in (0.25, 2.0, 0.3)])
    assert traces() == 1


@pytest.mark.parametrize(
    ("target", "lengths"),
    [
        ("cpu", (70_000, 3_000_000)),
        ("cuda", (70_000, 3_000_000)),
        ("cuda-emulated", (70_000,)),
        pytest.param("cuda-emulated", (3_000_000,), marks=pytest.mark.slow),
    ],
    indirect=["target"],
)
def test_any_axis_may_be_very_long(target, device, lengths):
    def fn(x):
        return x.sum(0), x.amax(1), x.transpose(0, 1).contiguous() * 2

    fast = sf.compile(fn)
    for length in lengths:
        for shape in ((length, 2), (2, length)):
            x = torch.randint(-9, 9, shape, device=device).float()
            assert_same(fast(x), fn(x))


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_more_than_two_billion_elements(target):
    x = torch.ones(2**16 + 3, 2**15, dtype=torch.uint8, device="cuda")
    x[-1, -1] = 7
    y, peaks = sf.compile(lambda x: (x + 1, x.amax(1)))(x)
    assert torch.equal(y, x + 1)
    assert torch.equal(peaks, x.amax(1))


def test_padded_outputs_from_one_trace(target, device):
    options = {"pad_outputs": True, "pad_dynamic_shapes": True, "padding_alignment_bytes": 32}
    for rank in (2, 3, 4):
        fast = sf.compile(lambda x: x * 2 + 1, **options)
        sf.reset_stats()
        for shape in ((2, 3, 4, 5), (3, 2, 5, 8), (4, 5, 2, 19)):
            x = torch.randn(shape[-rank:], device=device)
            y = fast(x)
            assert_same(y, x * 2 + 1, strides=False)
            every_stride = options | {"padding_stride_threshold": 0}  # as for symbols
            assert y.stride() == sf.padded_strides(x.shape, x.stride(), 4, **every_stride)
        assert traces() == 1


@on_interpreter
def test_a_guard_against_overflow_is_left_to_pytorch(target):
    def convolve(x, weight):  # PyTorch guards that twice the padding fits in 64 bits
        return torch.nn.functional.conv1d(x, weight, padding="same").relu()

    calls = [(torch.randn(2, 4, 11), torch.randn(6, 4, width)) for width in (3, 5)]
    assert_matches_eager(convolve, calls)


@on_interpreter
def test_a_leading_1_that_broadcasts_logs_no_failure(target, monkeypatch):
    logged, args = [], (torch.randn(1, 5), torch.randn(4, 5), torch.randn(4, 5))
    monkeypatch.setattr(torch._subclasses.fake_tensor.log, "callHandlers", logged.append)
    assert_same(sf.compile(lambda *given: torch.addcmul(*given))(*args), torch.addcmul(*args))
    assert logged == []


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_jagged_tensors_of_any_lengths_share_a_trace(device):
    def fn(x):
        return torch.nn.functional.layer_norm(x.sin() + x, (8,)).unflatten(-1, (2, 4))

    fast = sf.compile(fn, fullgraph=True)
    for offsets in [0, 2, 5, 9], [0, 1, 1, 6, 11], [0, 3, 7]:
        values = torch.randn(offsets[-1], 8, device=device, requires_grad=True)
        ragged, weights = torch.tensor(offsets, device=device), torch.randn_like(values)
        found = []
        for run in fast, fn:
            y = run(torch.nested.nested_tensor_from_jagged(values, ragged))
            gradient = torch.autograd.grad(y.values().flatten(1), values, weights)
            found.append([y.values(), y.offsets(), gradient])
        assert_same(*found)
    assert (traces(), sf.stats()["fallbacks"]) == (2, {})


@on_interpreter
@pytest.mark.parametrize("mark", [sf.mark_dynamic, sf.mark_unbacked])
def test_bounds_under_plain_torch_compile(mark, target):
    def fn(x):
        is_bounded = torch.fx.experimental.symbolic_shapes.statically_known_true(x.shape[0] <= 64)
        return x + is_bounded

    fast = compiled(fn)
    for rows in (8, 64, 3):
        x = marked(rows, 5, mark=mark, min=3, max=64)
        assert_same(fast(x), x + 1)
    assert traces() == 1
    for rows, bounds in (65, {"max": 64}), (20, {"max": 10}), (4, {"min": 5}):
        with pytest.raises(Exception, match=f"has size {rows} on axis 0") as failure:
            fast(marked(rows, 5, mark=mark, **bounds))
        assert isinstance(failure.value.inner_exception, sf.ShapeError)
    x = marked(100, 5, mark=mark, max=128)
    assert_same(fast(x), x)
