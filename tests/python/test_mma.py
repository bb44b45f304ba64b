"""The mma.sync main loop. The emulator has few multiprocessors, so small sizes reach each tile."""

import pytest
import torch
import torch.nn.functional as F
from test_epilogues import GENERATED, assert_as_close_as_eager, operands_of
from test_wgmma import case, check, summed, variant_of

import shapefuse as sf

pytestmark = pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def only_this_loop(device, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "mma")


@pytest.mark.parametrize(
    "function, shapes, sizes, tiles",
    [
        case("gate", (140, 200, 72), "128 x 128"),
        case("transposed", (140, 131, 299), "128 x 128"),
        case("loss", (30, 61, 1100), "64 x 64", pytest.mark.slow),
        case("batched", (72, 72, 23), "64 x 128", pytest.mark.slow),
        case("stacked_gate", (40, 112, 1056), "64 x 64", pytest.mark.slow),
        case("column_sums", (1100, 200, 40), "128 x 256", pytest.mark.slow),
        pytest.param(
            summed, "mk kn km kn", (50, 72, 1030), "64 x 64", id="summed", marks=pytest.mark.slow
        ),
    ],
)
def test_layouts(function, shapes, sizes, tiles, device):
    variant = check(function, shapes, sizes, device)
    assert " mma" in variant
    assert device == "cuda" or f"tiles of {tiles}," in variant


@pytest.mark.slow
def test_operands_at_any_address_and_stride_share_a_variant(device):
    compiled = sf.jit(F.linear, **GENERATED)
    x, w = operands_of("mk nk", {"m": 40, "n": 24, "k": 48}, torch.float16, device)
    variants = set()
    for left in x[:, 8:23], x[:, 3:18], x[:, :30:2], x.flatten()[:600].view(40, 15):
        operands = left, w[:, :15]
        assert_as_close_as_eager(compiled(*operands), F.linear, operands)
        variants.add(variant_of(compiled, operands))
    assert len(variants) == 1 and " mma" in variants.pop()


@pytest.mark.slow
def test_float32_takes_tensor_cores_only_where_allowed(device):
    operands = operands_of("mk kn km kn", {"m": 70, "n": 41, "k": 100}, torch.float32, device)
    exact = summed(*(x.double() for x in operands))
    compiled = sf.compile(summed, **GENERATED)
    assert (compiled(*operands) - exact).abs().max() < 1e-5
    torch.set_float32_matmul_precision("high")
    try:
        assert 1e-5 < (compiled(*operands) - exact).abs().max() < 3e-3
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "convolve, image, filters, options, is_matmul",
    [
        (F.conv2d, (2, 10, 7, 9), (32, 5, 3, 2), {"groups": 2, "padding": 1}, True),
        (F.conv_transpose1d, (2, 4, 11), (4, 16, 4), {"stride": 2, "padding": 1}, True),
        (F.conv2d, (2, 3, 7, 9), (3, 1, 3, 3), {"groups": 3}, False),
    ],
)
def test_a_convolution_of_many_channels(convolve, image, filters, options, is_matmul, device):
    x, w = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in (image, filters))
    compiled = sf.jit(lambda x: convolve(x, w, **options), **GENERATED)
    assert torch.equal(compiled(x).double(), convolve(x.double(), w.double(), **options))
    variants = [kernel.variant for kernel in sf.explain(compiled, x).kernels]
    assert any("mma main loop" in variant for variant in variants) == is_matmul
