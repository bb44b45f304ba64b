"""Hopper's main loop. The emulator has few multiprocessors, so small sizes reach each layout."""

import pytest
import torch
import torch.nn.functional as F
from test_epilogues import GENERATED, PROGRAMS, assert_as_close_as_eager, operands_of

import shapefuse as sf

pytestmark = pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def only_this_loop(device, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "wgmma")


def variant_of(compiled, operands):
    return sf.explain(compiled, *operands).steps[-1].kernels[0].variant


def check(function, shapes, sizes, device, dtype=torch.bfloat16):
    """Returns how the variant is described."""
    operands = operands_of(shapes, dict(zip("mnk", sizes, strict=True)), dtype, device)
    compiled = sf.jit(function, **GENERATED)
    assert_as_close_as_eager(compiled(*operands), function, operands)
    return variant_of(compiled, operands)


def summed(x, w, y, v):
    return x @ w + y.T @ v


def after_another_step(x, w, y, v):
    return x.relu() @ w + y.T @ v


def case(name, sizes, tiles, *marks):
    return pytest.param(*PROGRAMS[name][:2], sizes, tiles, id=f"{name}-{tiles}", marks=marks)


@pytest.mark.parametrize(
    "function, shapes, sizes, tiles",
    [
        case("bias_gelu", (35, 136, 72), "64 x 64"),
        case("gate", (600, 200, 136), "128 x 64"),
        case("transposed", (248, 504, 1032), "64 x 256"),
        case("row_max", (700, 400, 40), "64 x 8"),
        case("loss", (70, 61, 2056), "16 x 64"),
        case("batched", (72, 136, 24), "64 x 64", pytest.mark.slow),
        case("rope", (440, 512, 264), "64 x 256"),
        case("bias_gelu", (30, 520, 72), "64 x 128", pytest.mark.slow),
        case("stacked_gate", (40, 112, 2056), "16 x 64", pytest.mark.slow),
        case("column_sums", (760, 250, 40), "128 x 128", pytest.mark.slow),
        pytest.param(summed, "mk kn km kn", (200, 248, 328), "64 x 128", id="summed"),
        pytest.param(after_another_step, "mk kn km kn", (200, 248, 136), "64 x 128", id="early"),
    ],
)
def test_layouts(function, shapes, sizes, tiles, device):
    variant = check(function, shapes, sizes, device)
    assert "wgmma" in variant
    assert device == "cuda" or f"tiles of {tiles}," in variant


@pytest.mark.parametrize("extreme, sign", [(torch.amax, -1), (torch.amin, 1)])
def test_a_rows_extreme_comes_from_the_columns_that_exist(extreme, sign, device):
    compiled = sf.jit(lambda x, w, bias: extreme(F.linear(x, w, bias), -1), **GENERATED)
    for m, n, k in (440, 515, 24), (440, 3, 136):
        x, w = (torch.randint(1, 4, (size, k), device=device).bfloat16() for size in (m, n))
        x[::3] *= -1
        x[5, 0], x[6, 0], w[-1] = torch.nan, -torch.nan, 0.5
        x[9, 0], x[9, 1], x[10, 0] = torch.inf, -torch.inf, torch.inf
        operands = x, w * sign, torch.randint(9, (n,), device=device).bfloat16() * sign
        wanted = extreme(F.linear(*operands), -1)
        torch.testing.assert_close(compiled(*operands), wanted, rtol=0, atol=0, equal_nan=True)
        assert "tiles of 64 x 8," in variant_of(compiled, operands)


def test_a_residual_sum_before_a_norm_is_an_epilogue(device):
    def add_norm(x, w, residual):
        total = residual + F.linear(x, w)
        return total, F.layer_norm(total, total.shape[-1:])

    operands = operands_of("mk nk mn", {"m": 130, "n": 72, "k": 40}, torch.bfloat16, device)
    compiled = sf.jit(add_norm, **GENERATED)
    assert_as_close_as_eager(compiled(*operands), add_norm, operands)
    first, _ = sf.explain(compiled, *operands).steps
    assert first.kernels[0].name.startswith("matmul_add")


def test_a_table_made_from_transposed_parts_is_read_in_vectors(device):
    def scaled(x, w, angles):
        return F.linear(x, w) * torch.cat([angles.T, angles.T], -1).cos()

    operands = operands_of("3mk nk 8m", {"m": 40, "n": 16, "k": 24}, torch.bfloat16, device)
    compiled = sf.jit(scaled, **GENERATED)
    assert_as_close_as_eager(compiled(*operands), scaled, operands)
    source = sf.explain(compiled, *operands).kernels[-1].source
    assert "sf_load_aligned" in source and "sf_read_bf16" not in source


def test_a_shallow_second_product_of_float16(device):
    def low_rank(x, w, bias, down, up):
        return F.linear(x, w, bias) - 2 * F.linear(down, up)

    assert "wgmma" in check(low_rank, "mk nk n m8 n8", (300, 131, 72), device, torch.float16)


def test_float32_takes_tensor_cores_only_where_allowed(device):
    x, w = operands_of("mk nk", {"m": 150, "n": 140, "k": 100}, torch.float32, device)
    exact = F.linear(x.double(), w.double())
    compiled = sf.compile(lambda x, w: F.linear(x, w), **GENERATED)
    assert (compiled(x, w) - exact).abs().max() < 1e-5
    torch.set_float32_matmul_precision("high")
    try:
        assert 1e-5 < (compiled(x, w) - exact).abs().max() < 3e-3
    finally:
        torch.set_float32_matmul_precision("highest")


def test_operands_that_the_copy_engine_refuses_go_to_another_loop(device):
    compiled = sf.jit(F.linear, **GENERATED)
    x, w = operands_of("mk nk", {"m": 40, "n": 24, "k": 48}, torch.bfloat16, device)
    for left, is_taken in (x[:, 8:24], True), (x[:, 4:20], False), (x[:, :32:2], False):
        operands = left, w[:, :16]
        assert_as_close_as_eager(compiled(*operands), F.linear, operands)
        assert ("wgmma" in variant_of(compiled, operands)) == is_taken


def test_a_weight_with_an_odd_number_of_rows_is_not_copied(device):
    if device != "cuda":
        pytest.skip("only a real GPU's matmuls are padded")
    operands = operands_of("mk nk n", {"m": 2000, "n": 2001, "k": 256}, torch.bfloat16, device)
    compiled = sf.jit(F.linear)
    assert_as_close_as_eager(compiled(*operands), F.linear, operands)
    assert len(sf.explain(compiled, *operands).steps) == 1
