"""A call raises exactly where eager's does: scalars beyond a dtype, values outside a domain."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, fresh_compiler, with_gradients  # noqa: F401
from jit_targets import traced_or_on_gpu

import shapefuse as sf

aten = torch.ops.aten

# A GPU would be of no further use to the process.
traced_only_on_a_cpu = pytest.mark.parametrize(
    "target", ["interpreter", pytest.param("cpu", marks=pytest.mark.slow)], indirect=True
)


def mask(x):
    return places(x) > 0


def places(x):
    return torch.arange(2, device=x.device)


WITH_A_SCALAR = {
    "fill": lambda x, s: x.clone().fill_(s),
    "full": lambda x, s: torch.full((2,), s, dtype=x.dtype, device=x.device),
    "full of one": lambda x, s: x.new_full((), s),
    "full_like": lambda x, s: torch.full_like(x, s),
    "masked_fill": lambda x, s: x.masked_fill(mask(x), s),
    "index_fill": lambda x, s: x.index_fill(0, places(x), s),
    "scatter": lambda x, s: x.scatter(0, places(x), s),
    "where": lambda x, s: torch.where(mask(x), x, s),
    "pad": lambda x, s: torch.constant_pad_nd(x, (1, 1), s),
    "crop": lambda x, s: torch.constant_pad_nd(x, (0, -1), s),
    "clamp": lambda x, s: x.clamp(max=s),
    "clamp_min": lambda x, s: x.clamp_min(s),
    "threshold": lambda x, s: F.threshold(x, 1, s),
    "threshold's level": lambda x, s: F.threshold(x, s, 5),
    "add": lambda x, s: x.add(x, alpha=s),
    "sub": lambda x, s: x.sub(x, alpha=s),
    "addcmul": lambda x, s: x.addcmul(x, x, value=s),
    "addr": lambda x, s: x.addr(x, x, alpha=s),
    "addmm": lambda x, s: x.addmm(x[:, None], x[None], beta=s),
    "addmv": lambda x, s: x.addmv(x[:, None], x[1:], alpha=s),
    "list's maximum": lambda x, s: torch._foreach_maximum([x], s),
    "index_add": lambda x, s: x.index_add(0, places(x), x, alpha=s),
    "pow": lambda x, s: x**s,
    "mul": lambda x, s: x * s,
}
SCALARS = {
    torch.int8: [2, 127, 128, -128, -129],
    torch.uint8: [2, 255, 256, -255, -256],
    torch.int32: [2, 2**31 - 1, 2**31],
    torch.float16: [2.5, 65504.0, 7e4, -1e9, -math.inf],
    torch.float32: [2.5, 3e38, 1e39, math.inf],
}


def assert_raises_as_eager(fast, fn, *args):
    try:
        want = fn(*args)
    except (RuntimeError, ValueError, IndexError):
        with pytest.raises((RuntimeError, ValueError, IndexError)):
            fast(*args)
    else:
        assert_same({str(args): fast(*args)}, {str(args): want})


@traced_or_on_gpu
@pytest.mark.parametrize("name", WITH_A_SCALAR)
def test_a_scalar_must_fit_its_dtype(name, target, device):
    fn = WITH_A_SCALAR[name]
    for dtype, scalars in SCALARS.items():
        x, fast = torch.tensor([0, 1], dtype=dtype, device=device), sf.jit(fn)
        for scalar in scalars:
            assert_raises_as_eager(fast, fn, x, scalar)
            if target == "interpreter":  # elsewhere each constant would be a kernel to build
                constant = functools.partial(fn, s=scalar)
                assert_raises_as_eager(sf.jit(constant), constant, x)


@traced_or_on_gpu
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
@pytest.mark.parametrize("name", ["masked_fill", "where", "clamp", "add"])
def test_a_compiled_scalar_must_fit_its_dtype(name, dtype, device):
    fn = WITH_A_SCALAR[name]
    x, fast = torch.tensor([0, 1], dtype=dtype, device=device), sf.compile(fn)
    for scalar in SCALARS[dtype]:
        assert_raises_as_eager(fast, fn, x, scalar)


ACTIVATIONS = {
    "celu": F.celu,
    "elu": F.elu,
    "hardshrink": F.hardshrink,
    "leaky_relu": F.leaky_relu,
    "softplus": F.softplus,
    "softplus's level": lambda x, s: F.softplus(x, 2, s),
    "softshrink": F.softshrink,
}


@traced_or_on_gpu
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    "front, dtype", [(sf.jit, torch.float32), (sf.jit, torch.float16), (sf.compile, torch.float32)]
)
def test_an_activation_refuses_the_scalars_that_eager_does(name, front, dtype, device):
    def fn(x, s):
        return ACTIVATIONS[name](x, s)

    x, fast = torch.tensor([-2, 0.25, 3], dtype=dtype, device=device), front(fn)
    for scalar in (0.5, 0.0, -1.0, 7e4, 1e300, 1e-300):
        assert_raises_as_eager(fast, fn, x, scalar)


def unpool(places):
    return F.max_unpool1d(torch.ones(1, 2, 1), places.view(1, 2, 1), 2)


# A function, an argument that it takes, and some that it refuses.
DOMAINS = {
    "floor_divide": (lambda b: 7 // b, [1, 2], [[0, 2]]),
    "remainder": (lambda b: (b + 5) % b, [1, 2], [[2, 0]]),
    "fmod": (lambda b: (b + 5).fmod(b), [1, 2], [[2, 0]]),
    "truncated": (lambda b: (b + 5).div(b, rounding_mode="trunc"), [1, 2], [[2, 0]]),
    "wrapped divisor": (lambda b: b.to(torch.int8) // b[0], [3, 2], [[256, 2]]),
    "chance": (lambda p: F.binary_cross_entropy(p, p * 0), [0.0, 1.0], [[1.5, 0], [math.nan, 0]]),
    "target": (lambda t: F.binary_cross_entropy(t * 0 + 0.5, t), [0.0, 1.0], [[-1.0, 0]]),
    "bernoulli": (lambda p: p.bernoulli(), [0.0, 1.0], [[0, 1.5]]),
    "deviation": (lambda std: torch.normal(1.0, std), [0.0, 0.0], [[1, -1.0]]),
    "one_hot": (lambda c: aten.one_hot(c, 3), [0, 2], [[0, 3], [-1, 0]]),
    "class": (lambda c: F.nll_loss(torch.ones(2, 3), c), [0, 2], [[0, 3], [-1, 0]]),
    "repeats": (lambda n: n.repeat_interleave(n, output_size=3), [1, 2], [[1, 1]]),
    "padding of labels": (
        lambda c: F.multilabel_margin_loss(torch.ones(3), c),
        [1, -1, 2],
        [[1, -1, 3], [1, -1, -2]],
    ),
    "assertion": (lambda x: torch._assert_async(x.all()) or x * 2, [1, 2], [[1, 0]]),
    "unpool": (unpool, [0, 1], [[2, 0], [0, -1]]),
}


@traced_only_on_a_cpu
@pytest.mark.parametrize("front", [sf.jit, sf.compile])
@pytest.mark.parametrize("name", DOMAINS)
def test_a_value_must_lie_in_its_domain(name, front, target):
    fn, valid, invalid = DOMAINS[name]
    fast = front(fn)
    for values in invalid:
        with pytest.raises((RuntimeError, IndexError)):
            fn(torch.tensor(values))
        with pytest.raises(sf.Error):
            fast(torch.tensor(values))
    assert_same(fast(torch.tensor(valid)), fn(torch.tensor(valid)))


@traced_only_on_a_cpu
@pytest.mark.parametrize("front", [sf.jit, sf.compile])
@pytest.mark.parametrize("factorise", [torch.linalg.cholesky, torch.linalg.inv])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_factorisation_that_fails_is_an_error(factorise, requires_grad, front, target):
    def fn(diagonal):
        return factorise(diagonal.diag())

    fast, good = front(fn), torch.tensor([1.0, 4.0], requires_grad=requires_grad)
    assert_same(with_gradients(fast, [good]), with_gradients(fn, [good]), strides=False)
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.zeros(2, requires_grad=requires_grad))


@traced_only_on_a_cpu
@pytest.mark.parametrize("front", [sf.jit, sf.compile])
def test_an_empty_tensor_holds_no_bad_value(front, target):
    def fn(x):
        return x[:0].bernoulli(), 7 // x[:0].long()

    assert_same(front(fn)(torch.ones(3)), fn(torch.ones(3)))


@traced_only_on_a_cpu
def test_a_window_of_three_axes_must_fit_without_its_padding(target):
    def fn(x):
        return F.avg_pool3d(x, 2, padding=1)

    fast = sf.jit(fn)
    for depth in (3, 1):
        assert_raises_as_eager(fast, fn, torch.ones(1, depth, 2, 2))


@traced_only_on_a_cpu
@pytest.mark.parametrize("front", [sf.jit, sf.compile])
def test_an_empty_tensor_has_no_norm_of_a_negative_order(front, target):
    def fn(x):
        return torch.linalg.vector_norm(x, -1)

    fast = front(fn)
    for length in (3, 0):
        assert_raises_as_eager(fast, fn, torch.ones(length))


@traced_only_on_a_cpu
@pytest.mark.parametrize("front", [sf.jit, sf.compile])
@pytest.mark.parametrize("fn", [lambda x, n: x % n, lambda x, n: x**n, lambda x, n: x[:0] // n])
def test_a_number_must_lie_in_its_domain(fn, front, target):
    fast = front(fn)
    for n in (3, 0, -2):
        assert_raises_as_eager(fast, fn, torch.arange(4), n)


@traced_only_on_a_cpu
@pytest.mark.parametrize("front", [sf.jit, sf.compile])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.smooth_l1_loss(x, x + 1, beta=-1.0),
        lambda x: torch.neg(x, out=x.double()),
        lambda x: x.long().true_divide_(2),
    ],
)
def test_what_a_kernel_refuses_whatever_the_values(fn, front, target):
    for call in (fn, front(fn)):
        with pytest.raises(RuntimeError):
            call(torch.ones(30))


@traced_only_on_a_cpu
def test_a_negative_count_of_repeats(target):
    """Not put to eager, which writes out of bounds before it raises."""
    with pytest.raises(sf.Error, match=r"at least 0|out of range"):
        sf.jit(DOMAINS["repeats"][0])(torch.tensor([4, -1]))
