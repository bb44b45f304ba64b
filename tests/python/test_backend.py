"""The back end's edges: what it hands to PyTorch, what shares memory, and what it refuses."""

import os
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from against_eager import (  # noqa: F401
    assert_matches_eager,
    assert_same,
    compiled,
    fresh_compiler,
    with_gradients,
)

import shapefuse as sf
from shapefuse._torch import host, products

on_cpu = pytest.mark.parametrize("target", ["cpu"], indirect=True)
on_real_devices = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


@torch.library.custom_op("shapefuse_tests::double_into", mutates_args=["out"])
def double_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x * 2)


alive_during_call = []


@torch.library.custom_op("shapefuse_tests::watch", mutates_args=[])
def watch(x: torch.Tensor) -> torch.Tensor:
    alive_during_call[:] = [ref() is not None for ref in alive_during_call]
    return x.clone()


watch.register_fake(torch.empty_like)


@torch.library.custom_op("shapefuse_tests::misdescribed", mutates_args=[])
def misdescribed(x: torch.Tensor) -> torch.Tensor:
    return x.long()


misdescribed.register_fake(torch.empty_like)


@on_interpreter
def test_a_wrong_fake_implementation_is_named(target):
    with pytest.raises(sf.ShapeError, match=r"misdescribed.*dtype int64.*fake implementation"):
        compiled(lambda x: misdescribed(x) + 1)(torch.ones(3))


@on_interpreter
def test_library_calls_and_fallbacks_are_counted_apart(target):
    def fn(x):
        return (x @ x.t()).sigmoid().mode(keepdim=True).values.kthvalue(2, 0).values + 1

    x = torch.randn(4, 6)
    assert_same(compiled(fn)(x), fn(x))
    stats = sf.stats()
    assert stats["fallbacks"] == {"aten.mode.default": 1}
    assert sorted(name.split(".")[1] for name in stats["library_calls"]) == ["kthvalue", "mm"]
    sf.reset_stats()
    assert not any(sf.stats().values())


FOREIGN = {
    "complex": lambda x: (torch.fft.rfft(x * 2) * 1j).abs() + 1,
    "other_dtype": lambda x: (x + 1).to(torch.float8_e4m3fnuz).float() * 2,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
    "unique": lambda x: x.round().unique() * 2,
    "unique_counts": lambda x: [each * 2 for each in x.round().unique(True, True, True)],
    "three_sizes_from_data": lambda x: (
        x.repeat_interleave((x[:, 0] > 0).long(), 0),
        x.unique() * 2,
        x.abs().long().flatten().bincount() + 1,
    ),
    "runs": lambda x: x.round().unique_consecutive(return_counts=True)[1].cumsum(0),
    "mutating_custom_op": lambda x: (double_into(x + 1, out := x * 0), out + 1)[1],
}


@on_interpreter
@pytest.mark.parametrize("name", FOREIGN)
def test_what_kernels_cannot_hold_passes_through(name, target):
    fast = sf.compile(FOREIGN[name], fullgraph=True)
    for x in (torch.rand(3, 8), -3 * torch.rand(5, 6)):
        assert_same(fast(x), FOREIGN[name](x))
    assert "aten.add.Tensor" not in sf.stats()["fallbacks"]
    assert "aten.mul.Tensor" not in sf.stats()["fallbacks"]


@on_real_devices
def test_outputs_share_memory_as_in_eager(target, device):
    def fn(x):
        y = x + 1
        return x[1:], y, y.t(), x * 1, x.clone()

    def sharing(results, x):
        places = [t.untyped_storage().data_ptr() for t in (x, *results)]
        return [places.index(place) for place in places]

    x = torch.randn(9, 8, device=device)[2:]
    got, want = compiled(fn)(x), fn(x)
    assert_same(got, want)
    assert sharing(got, x) == sharing(want, x)


@on_interpreter
def test_an_input_that_is_the_base_of_another(target):
    def fn(x, view):
        return x.tensor_split(2, -1)[1] * 2, view + 1

    fast = sf.compile(fn)
    for x in torch.randn(7, 4), torch.randn(9, 4):
        assert_same(fast(x, x[1:].t()), fn(x, x[1:].t()))
    assert sf.stats()["traces"] == 1


@on_interpreter
def test_views_keep_gradients_that_the_graph_turned_on(target):
    def fn(x):
        with torch.enable_grad():
            y = x * x
            return y, y[1:], x[1:]

    x = torch.randn(5, requires_grad=True)
    got, want = (with_gradients(torch.no_grad()(f), [x]) for f in (compiled(fn), fn))
    assert_same(got, want)


@on_interpreter
def test_writes_keep_gradients_that_the_graph_turned_on(target):
    def fn(x):
        x.add_(1)
        with torch.enable_grad():
            return x.mul_(3)[1:]

    def through(f, leaf):
        x = leaf * 1
        return torch.no_grad()(f)(x), x

    x = torch.randn(5, requires_grad=True)
    assert_same(*(with_gradients(lambda x, f=f: through(f, x), [x]) for f in (compiled(fn), fn)))
    assert torch.is_grad_enabled()


@on_interpreter
def test_no_gradient_passes_through_a_view_taken_without(target):
    def fn(x):
        y = x * x
        with torch.no_grad():
            cut = x[1:], y[1:].t(), y.chunk(2)[1]
        return *cut, y[:2], x * 3

    x = torch.randn(5, 3, requires_grad=True)
    runs = (lambda x, f=f: [each * 2 for each in f(x)] for f in (compiled(fn), fn))
    assert_same(*(with_gradients(run, [x]) for run in runs))


def test_inputs_that_overlap_only_on_a_later_call(target, device):
    def fn(a, b):
        a.copy_(b * 2)

    fast = compiled(fn)
    fast(torch.zeros(999, device=device), torch.ones(999, device=device))
    line = torch.arange(1000.0, device=device)
    expected = line.clone()
    fast(line[1:], line[:-1])
    fn(expected[1:], expected[:-1])
    assert_same(line, expected)


@on_real_devices
def test_tensors_on_the_cpu_and_lazily_negated_ones(target, device):
    def fn(x, scale):
        return x * (scale + 1)

    negated = torch.randn(4, 5, dtype=torch.complex64, device=device).conj().imag
    calls = [(torch.randn(4, 5, device=device), torch.tensor(2.0)), (negated, torch.tensor(3.0))]
    fast = compiled(fn)
    for args in calls:
        assert_same(fast(*args), fn(*args), strides=False)


@on_cpu
def test_a_saved_tensor_is_freed_after_its_last_use(target):
    class Watched(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: watch(grad))

    def keep(saved):
        copy = saved.clone()
        alive_during_call.append(weakref.ref(copy))
        return copy

    x, weight = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4)
    alive_during_call.clear()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
        y = compiled(lambda x: (Watched.apply(x) @ weight).sin())(x)
    y.sum().backward()
    assert alive_during_call and not any(alive_during_call)


@on_real_devices
def test_cross_entropy_saves_no_log_probabilities(target, device):
    def loss(logits, classes):
        return F.cross_entropy(logits.float(), classes)

    logits = torch.randn(6, 50, device=device).bfloat16().requires_grad_()
    classes, saved = torch.tensor([3, 0, -100, 49, 7, 7], device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = compiled(loss)(logits, classes)
    assert [t.data_ptr() for t in saved if t.numel() > 6] == [logits.data_ptr()]
    want = loss(logits, classes)
    assert_same(*((y.detach(), torch.autograd.grad(y, logits)) for y in (got, want)))


@on_real_devices
def test_padding_shows_only_in_the_outputs_that_ask_for_it(target, device):
    def fn(x, weight):
        hidden = (x @ weight).sin() @ weight.t()
        return hidden.tanh(), hidden.flatten().cumsum(0)

    fast = compiled(fn, pad_dynamic_shapes=True, pad_outputs=True)
    for rows, width, inner in ((3, 5, 7), (6, 9, 33)):
        args = [
            (torch.randn(shape, device=device) / 3).requires_grad_()
            for shape in ((rows, width), (width, inner))
        ]
        got, want = fast(*args), fn(*args)
        assert_same(got, want, strides=False)
        found = [torch.autograd.grad(y.sum() + z.sum(), args) for y, z in (got, want)]
        assert_same(*found, (1e-4, 1e-4), strides=False)


@on_real_devices
def test_odd_matmuls_are_extended_with_zeros(target, device, monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "none")
    seen = []

    def record(a, b, *others):
        seen.append(b.shape)
        return products.matmul(a, b, *others)

    monkeypatch.setattr(host, "LIBRARY", (record,))

    def fn(x, weight, bias):
        return F.linear(x.sin(), weight, bias).tanh() @ weight

    fast = compiled(fn, pad_dynamic_shapes=True)
    for rows, extends in ((260, True), (5, False)):  # a thin matmul is left alone
        shapes = (rows, 257), (259, 257), (259,)
        args = [(torch.randn(s, device=device) / 8).requires_grad_() for s in shapes]
        seen.clear()
        results = [(y, torch.autograd.grad(y.sum(), args)) for y in (fast(*args), fn(*args))]
        assert_same(*results, (1e-4, 1e-4))
        assert [tuple(shape) for shape in seen[:2]] == (
            [(288, 288), (288, 288)] if extends else [(257, 259), (259, 257)]
        )


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_odd_logits_are_returned_without_a_copy(dtype, target, device, monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "none")
    head = torch.nn.Linear(256, 1031, bias=False).to(device, dtype).requires_grad_(False)
    fast = compiled(head, comprehensive_padding=True)
    for shape in ((3, 171, 256), (2, 5, 256)):
        x = torch.randn(shape, device=device, dtype=dtype)
        assert_same(fast(x), head(x))
    assert sf.stats()["launches"] == 0


@on_interpreter
def test_a_size_that_takes_floats_is_known_before_the_run(target):
    def fn(x):
        return F.interpolate(x, scale_factor=1.7)

    fast = sf.compile(fn, fullgraph=True)
    for length in (4, 10):
        x = torch.randn(2, 3, length, requires_grad=True)
        assert_same(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in (fast(x), fn(x))))
    assert sf.stats()["fallbacks"] == {}


@on_interpreter
def test_integer_linspace_rounds_as_eager_does(target):
    assert_matches_eager(
        lambda x: x + torch.linspace(0, 7, x.shape[0], dtype=torch.int64),
        [(torch.zeros(n, dtype=torch.int64),) for n in (50, 1, 15)],
    )


def test_softmax_at_any_size_builds_a_few_kernels(target, device):
    fast, draw = sf.compile(lambda x: x.softmax(-1)), torch.Generator().manual_seed(0)
    for _ in range(40 if target == "cuda-emulated" else 1000):
        rows, width = (int(torch.randint(limit, (), generator=draw)) for limit in (20, 5001))
        x = torch.randn(rows, width, device=device)
        assert_same(fast(x), x.softmax(-1))
    stats = sf.stats()
    assert stats["builds"] + stats["cache_hits"] <= (16 if target == "cpu" else 32)


@on_cpu
def test_an_index_out_of_range_is_an_error_and_the_function_still_works(target):
    fast, table = compiled(lambda table, ids: F.embedding(ids, table) * 2), torch.randn(5, 3)
    with pytest.raises(sf.OutOfRangeError, match=r"index 5 .* size is 5"):
        fast(table, torch.tensor([1, 5]))
    assert_same(fast(table, torch.tensor([1, 4])), table[[1, 4]] * 2)


@pytest.mark.parametrize(
    ("target", "variable"),
    [("cpu", "SHAPEFUSE_CC"), ("cuda", "SHAPEFUSE_NVRTC")],
    indirect=["target"],
)
def test_a_missing_compiler_is_named(target, device, variable, tmp_path):
    """In a process of its own, since a compiler that has been found is remembered."""
    program = f"""
import torch, shapefuse as sf
try:
    torch.compile(lambda x: x + 1, backend="shapefuse")(torch.ones(3, device="{device}"))
except sf.ToolchainError as error:
    print(error)
"""
    missing = str(tmp_path / "absent")
    settings = {variable: missing, "SHAPEFUSE_CACHE_DIR": str(tmp_path)}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", program]
    said = subprocess.check_output(command, env=os.environ | settings, text=True)
    assert missing in said and variable in said


@on_interpreter
@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (torch.ones(3, 4).double(), sf.DTypeError, "dtype float64, but .* float32. Cast it"),
        (torch.ones(4), sf.ShapeError, "rank 1, but .* rank 2. Reshape it"),
        (torch.ones(3, 5), sf.ShapeError, "size 5 on axis 1.* Pass"),
        (torch.ones(3, 4, device="meta"), sf.DeviceError, "Move it"),
    ],
    ids=["dtype", "rank", "size", "device"],
)
def test_a_graph_refuses_an_argument_that_no_guard_caught(wrong, error, message, target):
    """Saved-tensor hooks can hand the backward anything."""
    x = torch.ones(3, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: None, lambda _: wrong):
        y = torch.compile(torch.sin, backend="shapefuse")(x)
    with pytest.raises(error, match=message):
        y.sum().backward()


def test_wrong_options_are_refused():
    with pytest.raises(sf.ArgumentError, match="unknown option 'pad_output'"):
        sf.compile(torch.sin, pad_output=True)
    with pytest.raises(sf.ArgumentError, match="takes a function or module, not a str"):
        sf.compile("model")
    with pytest.raises(RuntimeError, match="mode='fastest' is unknown"):
        torch.compile(torch.sin, backend="shapefuse", mode="fastest")(torch.ones(2))


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_every_mode_of_inductor_is_accepted(mode):
    x = torch.randn(3)
    torch.testing.assert_close(torch.compile(torch.neg, backend="shapefuse", mode=mode)(x), -x)
    assert sf.stats()["traces"] == 1
