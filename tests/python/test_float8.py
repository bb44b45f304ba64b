"""The 8-bit floats."""

import pytest
import torch
import torch.nn.functional as F
from test_dtype_views import slow

import shapefuse as sf
from shapefuse.nvfuser import DataType, FusionDefinition

E4M3, E5M2 = FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
everywhere = pytest.mark.parametrize(
    "target", ["interpreter", "cpu", "cuda-emulated", "cuda"], indirect=True
)
interpreted = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


def every_value(dtype):
    return torch.arange(256).to(torch.uint8).view(dtype)


def edges():
    """Each value, the ties between neighbours, and the floats on either side of those."""
    values = torch.cat([every_value(dtype)[:128].float() for dtype in FLOAT8])
    beyond = torch.tensor([464, 480, 61440, 65536, 3e38, 1e-45, torch.inf])
    x = torch.cat([values, (values[1:] + values[:-1]) / 2, beyond])
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2)])
    return torch.cat([x, -x])


def assert_same(ours, theirs):
    """Bit for bit, but for the patterns of NaN."""
    for a, b in zip(ours, theirs, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = a.cpu().double(), b.cpu().double()
        assert torch.equal(a.isnan(), b.isnan())
        assert torch.equal(*(x.masked_fill(x.isnan(), 0).view(torch.int64) for x in (a, b)))


@everywhere
def test_casts_are_eagers(device):
    def narrow(x):
        return [x.to(dtype).view(torch.uint8) for dtype in FLOAT8]

    def widen(a, b):
        return [x.to(to) for x in (a, b) for to in (torch.float32, torch.bfloat16, *FLOAT8)]

    assert_same(sf.jit(narrow)(edges().to(device)), narrow(edges()))
    values = [every_value(dtype).to(device) for dtype in FLOAT8]
    for operands in (values, [x[1::3] for x in values]):
        assert_same(sf.jit(widen)(*operands), widen(*operands))


def moves(a, places, mask):
    filled = torch.where(mask, a, torch.full_like(a, 3))
    return torch.cat([a, filled]).T[::2], F.pad(a[places], (1, 2)), a == filled, a.bool()


@pytest.mark.parametrize("front", [sf.jit, slow(sf.compile)])
@interpreted
def test_what_eager_has_is_lowered(front, device):
    def computes(a):
        return a * a, a.abs(), a.isnan(), a.sum(0, dtype=torch.float64)

    sf.reset_stats()
    for dtype in FLOAT8:
        a = every_value(dtype).view(16, 16)
        operands = a, torch.tensor([3, 15]), torch.rand(16, 16) < 0.5
        assert_same(front(moves)(*operands), moves(*operands))
        assert_same(front(computes)(a[:7]), computes(a[:7]))
    assert not sf.stats()["fallbacks"]


@pytest.mark.slow
def test_moves(device):
    a = every_value(E4M3).view(16, 16)
    operands = [x.to(device) for x in (a, torch.tensor([3, 15]), torch.rand(16, 16) < 0.5)]
    assert_same(sf.jit(moves)(*operands), moves(*(x.cpu() for x in operands)))


@pytest.mark.parametrize("front", [sf.jit, sf.compile])
@pytest.mark.parametrize(
    "function", [lambda a: a + a, lambda a: a.exp(), lambda a: a * a.float(), torch.rand_like]
)
@interpreted
def test_what_eager_refuses_is_refused(front, function, device):
    with pytest.raises((RuntimeError, sf.Error), match=r"(?i)float8"):
        front(function)(every_value(E4M3))


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
def test_weights_are_widened_in_a_prologue(dtype, device):
    def layer(x, weight, scale):
        return F.linear(x, weight.to(x.dtype) * scale)

    x = torch.randint(-2, 3, (3, 256), device=device).bfloat16()
    weight = torch.randint(-3, 4, (24, 256), device=device).to(dtype)
    scale = torch.full((24, 1), 0.5, device=device).bfloat16()
    compiled = sf.jit(layer, use_libraries=False)
    assert torch.equal(compiled(x, weight, scale), layer(x, weight, scale))
    assert len(sf.explain(compiled, x, weight, scale).steps) == 1


@interpreted
def test_nvfuser_computes_in_float32(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=DataType.Float8_e4m3fn)
        fd.add_output(fd.ops.cast(fd.ops.add(x, x), DataType.Float8_e5m2))
    a = every_value(E4M3)
    assert_same(fd.execute([a]), [(2 * a.float()).to(E5M2)])
