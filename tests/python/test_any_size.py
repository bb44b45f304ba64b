"""The PyTorch functions that were written for fixed sizes, through each front end."""

import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compiled, fresh_compiler  # noqa: F401
from jit_targets import traced_or_on_gpu
from torch.distributed.tensor import distribute_tensor, init_device_mesh

import shapefuse as sf
from shapefuse._torch.stand_ins import STAND_INS

pytestmark = pytest.mark.usefixtures("target")
on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)
each_front = pytest.mark.parametrize("front", [sf.jit, sf.compile, compiled])


def ranges(x, y):
    rows, width = x.shape
    scales = torch.logspace(0, 2, rows, 3.0, device=x.device)
    return x * torch.linspace(-1, 3, width, device=x.device), y * scales[:, None]


def soft_labels(x, y):
    chances, weight = y.softmax(1), y[0].abs()
    return (
        F.cross_entropy(x, chances),
        F.cross_entropy(x, chances, weight, label_smoothing=0.2),
        F.cross_entropy(x[None], chances[None], y[:, 0], reduction="none"),
        F.cross_entropy(x[0], chances[0], weight, reduction="sum"),
    )


def along(x, y):
    places = y.argmax(1, keepdim=True)
    return (
        x.take_along_dim(places, 1),
        torch.take_along_dim(x, -places[:1], dim=-1),
        torch.take_along_dim(x[:1], y.argsort(1), 1),
        x.take_along_dim(places),
    )


def grids(x, y):
    rows, width = x.shape
    flat, solid = (x[:, :1, None] * y[0, :n, None] + y[1, : n + 1] for n in (2, 3))
    return (
        F.affine_grid(flat, [rows, 1, 1, width], align_corners=True),
        F.affine_grid(solid, [rows, 1, 2, width, rows], align_corners=False),
    )


PROGRAMS = {
    "affine_grid": grids,
    "ranges": ranges,
    "soft labels": soft_labels,
    "take_along_dim": along,
    "new_tensor": lambda x, y: x[:, :2] / x.new_tensor(x.shape) + x.new_tensor(y.shape[1]),
    "one_hot": lambda x, y: x * F.one_hot(y.argmax(1), x.shape[1]),
    "masked_select": lambda x, y: x.masked_select(y[0] > 0),
    "fill_diagonal_": lambda x, y: (x * y).fill_diagonal_(-math.inf).softmax(1),
    "trace": lambda x, y: x.trace() * torch.trace(y.t()),
    "kron": lambda x, y: (torch.kron(x, y), x[0].kron(y)),
    "quantile": lambda x, y: (
        x.quantile(0.3, 0, True),
        torch.quantile(x, 0.9, dim=-1),
        x.quantile(1),
    ),
    "weighted binary": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y[0].abs()),
}


def with_gradient(fn, x, y):
    results = fn(x, y)
    listed = results if isinstance(results, tuple) else [results]
    return results, torch.autograd.grad(sum(each.sin().sum() for each in listed), x)


@traced_or_on_gpu
@each_front
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_trace_serves_every_size(name, front, device):
    fn, counts = PROGRAMS[name], set()
    fast = front(fn)
    for shape in [(5, 9), (7, 13), (4, 22)]:
        x, y = (torch.randn(shape, device=device, requires_grad=i == 0) for i in range(2))
        assert_same(with_gradient(fast, x, y), with_gradient(fn, x, y), (1e-4, 1e-4), strides=False)
        counts.add(sf.stats()["traces"])
    assert counts == {1 if front is sf.jit else 2}
    assert sf.stats()["fallbacks"] == {}


@on_interpreter
@pytest.mark.parametrize("front", [sf.jit, sf.compile])
def test_sizes_of_0_and_1(front):
    def fn(x):
        return torch.linspace(2, 5, x.shape[0]), F.cross_entropy(x, x), x.trace(), x.kron(x)

    fast = front(fn)
    for shape in [(3, 4), (1, 4), (0, 4), (3, 1), (3, 0)]:
        x = torch.rand(shape)
        assert_same(fast(x), fn(x))


@on_interpreter
@each_front
def test_a_quantile_of_nan_is_nan(front):
    x = torch.tensor([[1.0, math.nan, 3.0], [4.0, 0.0, 2.0]])
    assert_same(front(lambda x: x.quantile(0.25, 1))(x), torch.tensor([math.nan, 1.0]))


@on_interpreter
@each_front
@pytest.mark.parametrize("count", [0, 3])
def test_buckets_are_integers(front, count):
    def fn(x, boundaries):
        return torch.bucketize(x, boundaries), torch.bucketize(x, boundaries, out_int32=True)

    args = torch.randn(4, 5), torch.linspace(-1, 1, count)
    assert_same(front(fn)(*args), fn(*args))


@traced_or_on_gpu
@each_front
def test_the_bucket_of_a_lone_value(front, device):
    """Eager compares it in the dtype of the boundaries, unless they are integers."""

    def fn(x, real, whole):
        return [torch.bucketize(value, each) for value in (x, 0.7) for each in (real, whole)]

    x = torch.tensor(0.7, dtype=torch.float64, device=device)
    real, whole = torch.tensor([0.1, 0.7, 0.9], device=device), torch.arange(3, device=device)
    assert_same(front(fn)(x, real, whole), fn(x, real, whole))
    assert sf.stats()["fallbacks"] == {}


@traced_or_on_gpu
@each_front
def test_an_integer_linspace_truncates_ends_that_are_tensors(front, device):
    def fn(x, start, end):
        return [
            x + torch.linspace(*ends, x.shape[0], dtype=torch.int32, device=x.device)
            for ends in ((start, end), (start, -2.7), (4.9, end))
        ]

    fast, ends = front(fn), [torch.tensor(each, device=device) for each in (4.9, -2.7)]
    for expected in ([4, 2, 1, 0, -2], [4, 3, 2, 1, 0, -1, -2], [4]):
        x = torch.zeros(len(expected), dtype=torch.int32, device=device)
        assert [each.tolist() for each in fast(x, *ends)] == [expected] * 3
        assert_same(fast(x, *ends), fn(x, *ends))
    assert sf.stats()["fallbacks"] == {}


@on_interpreter
@each_front
def test_soft_labels_under_autocast_are_float32(front):
    x, y = torch.randn(2, 5, 9).bfloat16()
    with torch.autocast("cpu"):
        assert_same(front(lambda x, y: F.cross_entropy(x, y))(x, y), F.cross_entropy(x, y))


@on_interpreter
@each_front
@pytest.mark.parametrize("wrong", [3, -1])
def test_a_class_out_of_range_is_an_error(front, wrong):
    with pytest.raises(sf.Error, match=f"index {wrong} is out of range"):
        front(lambda classes: F.one_hot(classes, 3))(torch.tensor([1, wrong]))


@on_interpreter
def test_other_back_ends_see_pytorchs_function():
    def fn(x):
        return torch.kron(x, x)

    def keep(module, _inputs):
        targets.extend(node.target for node in module.graph.nodes)
        return module.forward

    targets = []
    compiled(fn)(torch.ones(2, 3))
    torch.compile(fn, backend=keep)(torch.ones(2, 3))
    assert torch.kron in targets


@on_interpreter
def test_a_distributed_tensor_keeps_pytorchs_function(monkeypatch):
    monkeypatch.setitem(STAND_INS, torch.kron, lambda x, y: x * y)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        x = distribute_tensor(torch.tensor([1.0, 2.0]), init_device_mesh("cpu", (1,)))
        fast = torch.compile(lambda x: torch.kron(x, x), backend="shapefuse")
        assert fast(x).to_local().tolist() == [1, 2, 2, 4]
        assert fast(x.to_local()).tolist() == [1, 4]
    finally:
        torch.distributed.destroy_process_group()
