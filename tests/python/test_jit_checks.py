"""sf.jit refuses the calls that eager refuses, where a mistake could pass for a result."""

import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same
from jit_targets import traced_only

import shapefuse as sf

pytestmark = [pytest.mark.usefixtures("target"), traced_only]
r = torch.randn


def places(*shape):
    return torch.zeros(shape, dtype=torch.int64)


# Each function takes a tensor of shape [2, 3, 4].
MISTAKES = [
    (lambda x: F.gelu(x, approximate="erf"), "no approximation"),
    (lambda x: x.div(2, rounding_mode="ceil"), "no rounding mode"),
    (lambda x: x.clone().div_(2, rounding_mode="ceil"), "no rounding mode"),
    (lambda x: torch.div(x, x, rounding_mode="ceil", out=x.clone()), "no rounding mode"),
    (lambda x: torch.arange(2.9, 2.1, 2.0), "step of arange"),
    (lambda x: torch.arange(0, torch.inf), "must be finite"),
    (lambda x: x.clone().uniform_(3, 1), "lower bound first"),
    (lambda x: x.clone().normal_(0, -1), "standard deviation"),
    (lambda x: x.clone().bernoulli_(1.5), "probability"),
    (lambda x: torch.randint(2, 0, x.shape), "lower bound of randint"),
    (lambda x: torch.randint_like(x, 0), "lower bound of randint"),
    (lambda x: torch.empty_permuted((2, 3), (0, 0)), "each axis once"),
    (lambda x: x.long().mean(), "need floats"),
    (lambda x: x.mean(dtype=torch.int64), "need floats"),
    (lambda x: x.long().var(1), "need floats"),
    (lambda x: torch.where(x, x, 0), "mask must be bool"),
    (lambda x: x.masked_fill(x, 0), "mask must be bool"),
    (lambda x: x.long().index_add(0, places(2), x), "cannot be put"),
    (lambda x: x.long().index_put((places(2),), x), "cannot be put"),
    (lambda x: x.long().scatter(0, places(2, 3, 4), x), "cannot be put"),
    (lambda x: x.masked_fill(x > 0, x[0, 0]), "no axes"),
    (lambda x: x.index_fill(0, places(1), x[0, 0]), "no axes"),
    (lambda x: x.sum([0, -3]), "one axis twice"),
    (lambda x: x.flip(1, 1), "one axis twice"),
    (lambda x: x.sum().cumsum(1), "out of range"),
    (lambda x: x.sum().cummax(1), "out of range"),
    (lambda x: x.sum().softmax(1), "out of range"),
    (lambda x: x[:0].reshape(0, -1), "could be anything"),
    (lambda x: x.flatten(2, 1), "in order"),
    (lambda x: x.expand(-1, 2, 3, 4), "new axis"),
    (lambda x: x.repeat(1, 1), "every axis"),
    (lambda x: x.narrow(0, 3, 0), "start within"),
    (lambda x: x.unfold(0, 2, -1), "must be positive"),
    (lambda x: x.contiguous(memory_format=torch.channels_last), "rank 3"),
    (lambda x: x[None, None].clone(memory_format=torch.channels_last), "rank 5"),
    (lambda x: torch.constant_pad_nd(x, (1, 1, 1)), "pair of widths"),
    (lambda x: F.pad(x, (-5, 2)), "remove more"),
    (lambda x: x.index_add(0, places(2), x.transpose(1, 2)), "one slice"),
    (lambda x: x.index_reduce(0, places(1, 2), x, "amax"), "must be a vector"),
    (lambda x: x.put(places(2), x[0, 0, :1]), "a value an index"),
    (lambda x: x[0].diagonal_scatter(x[0, :1, :3]), "diagonal's shape"),
    (lambda x: F.layer_norm(x, (4, 3)), "last sizes"),
    (lambda x: F.layer_norm(x, (3, 4), x[0].t()), "weight and bias"),
    (lambda x: F.max_pool2d(x, 2, padding=2), "half the window"),
    (lambda x: F.max_pool2d(x, 2, padding=-1), "half the window"),
    (lambda x: F.avg_pool2d(x, 2, divisor_override=0), "must not be 0"),
    (lambda x: F.avg_pool3d(x, 2), "rank of 4 or 5"),
    (lambda x: torch.addmm(x[0, 0, 0], x, x[0].t()), "ranks"),
    (lambda x: torch.baddbmm(x[0, 0, 0], x[:1], x.mT), "stacks of one size"),
    (lambda x: F.linear(x[0], x[:1].expand(4, 3, 4).mT.transpose(0, 1)), "matrix of weights"),
]


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("fn", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_an_error(fn, message):
    x = r(2, 3, 4)
    with pytest.raises((RuntimeError, IndexError)):
        fn(x)
    with pytest.raises(sf.Error, match=message):
        sf.jit(fn)(x)


@pytest.mark.parametrize(
    ("fn", "fitting", "unfitting"),
    [
        (lambda x: F.layer_norm(x, (4,)), [(2, 4)], [(2, 5)]),
        (lambda x: F.max_pool2d(x, 3), [(1, 3, 7)], [(1, 2, 7)]),
        (lambda x: F.pad(x, (2, 2), "reflect"), [(1, 3)], [(1, 2)]),
        (lambda x: x.unfold(0, 3, 2), [(3,)], [(2,)]),
        (lambda x: torch.arange(3, x.shape[0], 2), [(6,)], [(2,)]),
        (lambda x, y: x.slice_scatter(y, 0, 1), [(5,), (4,)], [(5,), (3,)]),
        (lambda x, w: F.batch_norm(x, w, w.abs()), [(2, 3), (3,)], [(2, 3), (1,)]),
        (lambda x, w: F.nll_loss(x, places(2), w), [(2, 3), (3,)], [(2, 3), (4,)]),
    ],
)
def test_sizes_are_tested_by_later_calls(fn, fitting, unfitting):
    fast, good, bad = sf.jit(fn), list(map(r, fitting)), list(map(r, unfitting))
    assert_same(fast(*good), fn(*good))
    with pytest.raises(RuntimeError):
        fn(*bad)
    with pytest.raises(sf.Error):
        fast(*bad)
    assert_same(fast(*good), fn(*good))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.lerp(x.double(), 0.5),
        lambda x: x.long().softmax(0),
        lambda x: (x > 0) - (x < 0),
        lambda x: F.layer_norm(x, (4,), x[0, 0].double()),
        lambda x: x.gather(0, places(2, 3, 4).float()),
        lambda x: torch.cumsum(x, 0, dtype=x.dtype, out=x.double()),
        lambda x: x[:, :0].amax(1),
    ],
)
def test_eager_is_asked_about_the_rest(fn):
    x = r(2, 3, 4)
    with pytest.raises((RuntimeError, IndexError)):
        fn(x)
    with pytest.raises(sf.Error):
        sf.jit(fn)(x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, out: torch.sum(x, 1, out=out),
        lambda x, out: torch.cumsum(x[:, 0], 0, out=out),
        lambda x, out: torch.var(x.tril(), 1, out=out),
        lambda x, out: torch.full(x.shape[:1], 0.1, out=out),
        lambda x, out: torch.add(x[:, 0], x[:, 1], out=out),
    ],
)
def test_an_out_of_another_dtype(fn):
    x = torch.full((3, 5), 6e4).half()
    assert_same(*(each(x, torch.zeros(3).double()) for each in (sf.jit(fn), fn)))


def test_an_out_must_have_the_result_s_shape_and_memory_of_its_own():
    fast = sf.jit(lambda x, out: torch.neg(x, out=out))
    fast(r(1), r(1))
    with pytest.raises(sf.Error, match="resized"):
        fast(r(1), r(3))
    x = r(4)
    with pytest.raises(sf.Error, match="share memory"):
        sf.jit(lambda x, out: torch.cumsum(x, 0, out=out))(x[1:], x[:-1])


def _asserts(x):
    assert x.max().item() <= x.shape[0]
    return x + 1


def _raises(x):
    if (x > 3).any():
        raise ValueError(f"{x} is too large")
    return x + 1


def _raises_at_the_end(x):
    if not x.max().item() > 3.0:
        return x + 1
    raise ValueError


@pytest.mark.parametrize("function", [_asserts, _raises, _raises_at_the_end])
def test_a_branch_on_data_that_only_raises_is_tested_by_every_call(function):
    fast, line = sf.jit(function), function.__code__.co_firstlineno + 1
    assert fast(torch.tensor([1.0, 2, 3])).tolist() == [2, 3, 4]
    with pytest.raises(sf.ShapeError, match=f"would raise at line {line}"):
        fast(torch.tensor([1.0, 5]))


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.numpy])
def test_squeeze_does_not_keep_an_axis_that_the_data_makes_1(convert):
    fast = sf.jit(lambda x: x[x > 0].squeeze() * 2)
    for values, doubled in ([1.0, -1, 3], [2, 6]), ([-1.0, -1, -1], []):
        assert fast(convert(torch.tensor(values))).tolist() == doubled
    with pytest.raises(sf.ShapeError, match="squeeze keeps an axis"):
        fast(convert(torch.tensor([1.0, -1, -1])))


def test_a_branch_on_a_size_raises_the_functions_own_error():
    def function(x):
        if x.shape[0] > 2:
            raise KeyError
        return x + 1

    fast = sf.jit(function)
    assert fast(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(KeyError):
        fast(torch.ones(3))


def test_a_rounded_ratio_is_pythons_for_any_integers():
    def function(x, a, b):
        scaled = math.ceil(a * 0.1), math.floor(a * 0.625), math.floor(b / 0.75)
        return x, math.floor(a / b), math.ceil(a / b), math.trunc(a / b), scaled

    fast = sf.jit(function)
    for a, b in (7, 2), (-7, 2), (7, -2), (30, 3), (2**53 + 1, 1), (2**62 + 1, 3), (0, 5):
        assert fast(torch.ones(1), a, b)[1:] == function(None, a, b)[1:]
    with pytest.raises(ZeroDivisionError):
        fast(torch.ones(1), 1, 0)
