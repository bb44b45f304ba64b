"""Special functions, running log-sums, fractional pooling, sampling and the encoder layer."""

import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import fresh_compiler  # noqa: F401
from torch import special

import shapefuse as sf

on_interpreter = pytest.mark.parametrize("target", ["interpreter"], indirect=True)

UNARY = """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 digamma erfcx i0 i0e i1 i1e log_ndtr
    modified_bessel_k0 modified_bessel_k1 ndtri scaled_modified_bessel_k0 scaled_modified_bessel_k1
    spherical_bessel_j0"""
FUNCTIONS = {
    **{name: getattr(special, name) for name in UNARY.split()},
    "polygamma": lambda x: special.polygamma(3, x),
    "zeta": lambda x: special.zeta(3.0, x) + special.zeta(x.abs(), 2.5),
}
WITH_SLOPES = ("digamma", "erfcx", "i0", "i0e", "i1", "i1e", "ndtri", "polygamma")
POLYNOMIALS = [name for name in dir(special) if "_polynomial_" in name]


def run(front, function, *args):
    sf.reset_stats()
    made = front(function)(*args)
    assert sf.stats()["traces"]
    assert not sf.stats()["fallbacks"]
    return made


def points(device="cpu"):
    tiny, edges = torch.logspace(-30, 0, 30), torch.tensor([0.0, -0.0, -1, -3, 2, 8, math.nan])
    return torch.cat([torch.linspace(-9.01, 60, 400), tiny, 1 - tiny, edges]).to(device)


def assert_near_float64(got, function, *args):
    want = function(*(x.double() for x in args)).float()
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-6, equal_nan=True)


@on_interpreter
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, target):
    assert_near_float64(run(sf.jit, FUNCTIONS[name], points()), FUNCTIONS[name], points())


@on_interpreter
@pytest.mark.parametrize("name", WITH_SLOPES)
def test_float64_values_and_slopes(name, target):
    x = torch.cat([torch.linspace(-9.01, 30, 99), torch.rand(9)]).double().requires_grad_()
    got, want = run(sf.jit, FUNCTIONS[name], x), FUNCTIONS[name](x)
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-14, equal_nan=True)
    slopes = [torch.autograd.grad(y.sum(), x) for y in (got, want)]
    torch.testing.assert_close(*slopes, rtol=1e-7, atol=1e-9, equal_nan=True)


@on_interpreter
@pytest.mark.parametrize("function", [torch.igamma, torch.igammac])
def test_incomplete_gamma(function, target):
    scipy = pytest.importorskip("scipy.special")
    exact = scipy.gammainc if function is torch.igamma else scipy.gammaincc
    a = torch.cat([torch.logspace(-3, 4, 29), torch.tensor([1, 2, 11.99, 12])])[:, None]
    x = torch.cat([a * torch.logspace(-1, 1, 41), (a + 1) * 0.999, (a + 1).clamp(2) * 1.001], 1)
    for dtype, tolerance in (torch.float32, 3e-7), (torch.float64, 1e-11):
        want = torch.tensor(exact(a.double().numpy(), x.double().numpy()), dtype=dtype)
        got = run(sf.jit, function, a.to(dtype), x.to(dtype))
        torch.testing.assert_close(got, want, rtol=tolerance, atol=torch.finfo(dtype).tiny)
    edges = torch.tensor([-1, 0, 1e-30, 3, 1e30, math.inf, math.nan])
    assert_near_float64(
        run(sf.jit, function, edges[:, None], edges), function, edges[:, None], edges
    )
    x = x[:12].requires_grad_()
    made = run(sf.jit, function, a[:12], x), function(a[:12], x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in made))


def test_generated_code(target, device):
    def fn(x):
        degree = (x.abs() * 7).nan_to_num() % 11 - 1
        return (
            x.digamma(),
            torch.igammac(x.abs() + 1, x.flip(0)),
            special.bessel_y1(x),
            special.legendre_polynomial_p(x / 9, degree.floor()),
        )

    x = points(device)
    for got, want in zip(run(sf.jit, fn, x), fn(x), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True)


@on_interpreter
@pytest.mark.parametrize("name", POLYNOMIALS)
def test_polynomials(name, target):
    x, degrees = torch.arange(-16.0, 17)[:, None] / 8, torch.tensor([-2, -0.5, 0, 1, 2, 3.7, 9, 14])
    function = getattr(special, name)
    assert_near_float64(run(sf.jit, function, x, degrees), function, x, degrees)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_functions_of_the_bits(dtype, target):
    def fn(x):
        return *x.frexp(), x[:, None].nextafter(x)

    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny / 3, limits.tiny, 0.3, 1, 7, limits.max]
    x = torch.tensor([*sizes, math.inf, math.nan], dtype=dtype)
    x = torch.cat([x, -x])
    torch.testing.assert_close(run(sf.jit, fn, x), fn(x), rtol=0, atol=0, equal_nan=True)


@on_interpreter
def test_slope_of_a_mantissa(target):
    x = torch.tensor([0, 0.3, -9, 2], requires_grad=True)
    got, want = run(sf.jit, lambda x: x.frexp()[0], x), x.frexp()[0]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))


@pytest.mark.parametrize("shape", [(70, 37), (5000,)])
def test_logcumsumexp_of_any_range(shape, target, device):
    x = torch.randn(shape, device=device) + torch.linspace(-3000, 3000, shape[-1], device=device)
    x[..., :2] = -math.inf
    x[..., -3], x[..., -1] = math.inf, math.nan
    assert_near_float64(
        run(sf.jit, lambda x: x.logcumsumexp(-1), x), lambda x: x.logcumsumexp(-1), x
    )


@on_interpreter
@pytest.mark.parametrize("front", [sf.jit, pytest.param(sf.compile, marks=pytest.mark.slow)])
def test_fractional_pooling(front, target):
    def fn(x, samples):
        return F.fractional_max_pool2d(x, (2, 3), (4, 5), None, True, samples)

    x, samples = torch.randn(2, 3, 9, 14, requires_grad=True), torch.rand(2, 3, 2)
    got, want = run(front, fn, x, samples), fn(x, samples)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y, _ in (got, want)))


@on_interpreter
@pytest.mark.parametrize(("count", "replaces"), [(1, False), (3, False), (4, True)])
def test_multinomial_follows_its_weights(count, replaces, target):
    torch.manual_seed(0)
    weights = torch.tensor([0.0, 5, 1, 0, 3, 1, 0]).expand(3000, 7)
    drawn = run(sf.jit, lambda w: torch.multinomial(w, count, replaces), weights)
    assert set(drawn.flatten().tolist()) == {1, 2, 4, 5}
    for column in drawn.T if replaces else drawn.T[:1]:
        torch.testing.assert_close(
            column.bincount(minlength=7) / 3000, weights[0] / 10, atol=0.03, rtol=0
        )
    assert replaces or drawn.sort().values.diff().all()


@on_interpreter
@pytest.mark.parametrize("front", [sf.jit, sf.compile])
def test_multinomial_draws_any_count_without_replacement(front, target):
    drawn = run(front, lambda w, count: w.multinomial(count), torch.rand(2, 40) + 1, 40)
    assert drawn.sort().values.eq(torch.arange(40)).all()


@on_interpreter
@pytest.mark.parametrize("bad", [[0, 0], [1, -1], [1, math.nan], [1, math.inf]])
def test_multinomial_refuses_bad_weights(bad, target):
    with pytest.raises(sf.DomainError, match="multinomial"):
        sf.jit(lambda w: w.multinomial(1))(torch.tensor([[1.0, 2], bad]))


def test_sampling_is_one_kernel_with_its_softmax(target, device):
    logits = torch.randn(5, 300, device=device)
    logits[:, 77] = 90
    assert run(sf.jit, lambda x: (x / 0.7).softmax(-1).multinomial(1), logits).eq(77).all()
    assert sf.stats()["launches"] == 1


@on_interpreter
@pytest.mark.parametrize("is_masked", [False, True])
def test_encoder_layer_in_inference(is_masked, target):
    options = {"activation": "gelu", "norm_first": True} if is_masked else {}
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]]) if is_masked else None
    arguments = torch.randn(2, 5, 8), None, padding
    with torch.no_grad():
        torch.testing.assert_close(run(sf.compile, layer, *arguments), layer(*arguments))
