"""Scaled, integer and grouped matmuls."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from test_dtype_views import slow
from test_epilogues import GENERATED

import shapefuse as sf

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
everywhere = pytest.mark.parametrize(
    "target", ["interpreter", "cpu", "cuda-emulated", "cuda"], indirect=True
)
on_hopper = pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
with_libraries = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)


@pytest.fixture
def any_scales(monkeypatch):
    """Eager, which is asked what it refuses, has some kinds of scales only on a GPU."""
    monkeypatch.setattr("shapefuse._jit.torch.eager.ask", lambda *_: None)


@pytest.fixture
def general_loop(monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "none")


@pytest.fixture
def wgmma_loop(device, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "wgmma")


def whole_numbers(*shape, dtype, device, most=3):
    """Their products are exact, so that results can be compared bit for bit."""
    return torch.randint(-most, most + 1, shape, device=device).to(dtype)


def variant_of(compiled, *operands):
    (step,) = sf.explain(compiled, *operands).steps
    return step.kernels[0].variant


def scaled(x, w, x_scale, w_scale, bias, dtype=torch.bfloat16, fast=False):
    return torch._scaled_mm(x, w.T, x_scale, w_scale, bias, None, dtype, fast).relu()


def scaled_operands(m, n, k, device, dtypes=(E4M3, E4M3), by_line=True):
    shapes = [(m, 1), (1, n)] if by_line else [(), ()]
    return (
        whole_numbers(m, k, dtype=dtypes[0], device=device),
        whole_numbers(n, k, dtype=dtypes[1], device=device),
        *(2.0 ** whole_numbers(*shape, dtype=torch.float32, device=device) for shape in shapes),
        whole_numbers(n, dtype=torch.bfloat16, device=device),
    )


def check_scaled(compiled, operands, dtype=torch.bfloat16, fast=False):
    x, w, x_scale, w_scale, bias = (0 if each is None else each.double() for each in operands)
    wanted = (x @ w.T * x_scale * w_scale + bias).to(dtype).relu()
    assert torch.equal(compiled(*operands, dtype, fast), wanted)


@everywhere
def test_scaled_in_the_general_loop(device, general_loop, any_scales):
    compiled = sf.jit(scaled, **GENERATED)
    for rows, by_line in (70, True), (1, True), (5, False):
        check_scaled(compiled, scaled_operands(rows, 80, 48, device, (E5M2, E4M3), by_line))


@pytest.mark.parametrize(
    "sizes, dtypes, fast, tiles",
    [
        slow((250, 496, 2064), (E4M3, E4M3), True, "64 x 256"),
        ((250, 496, 2064), (E4M3, E4M3), False, "64 x 256"),
        ((70, 48, 144), (E4M3, E4M3), True, "64 x 64"),
        ((250, 240, 400), (E4M3, E5M2), False, "64 x 128"),
        ((9, 48, 4112), (E5M2, E4M3), False, "16 x 64"),
    ],
)
@on_hopper
def test_scaled_on_tensor_cores(sizes, dtypes, fast, tiles, device, wgmma_loop, any_scales):
    compiled, operands = sf.jit(scaled, **GENERATED), scaled_operands(*sizes, device, dtypes)
    check_scaled(compiled, operands, fast=fast)
    variant = variant_of(compiled, *operands, torch.bfloat16, fast)
    assert "wgmma" in variant and (device == "cuda" or f"tiles of {tiles}," in variant)


@on_hopper
def test_long_sums_keep_small_terms(device, wgmma_loop):
    """Tensor cores drop a term that is 2^-14 of the sum so far."""
    x = torch.full((256, 512), 2**-6, device=device)
    x[:, 0], x[:, 1:128] = 256, 0
    x, one = x.to(E4M3), torch.ones((), device=device)
    check_scaled(sf.jit(scaled, **GENERATED), (x, x, one, one, None), torch.float32)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_scaled_by_recipe(device, any_scales):
    def by_recipe(x, w, x_scale, w_scale, bias, dtype, fast):
        recipe = F.ScalingType.TensorWise
        scales = x_scale, recipe, w_scale, recipe
        return F.scaled_mm(x, w.T, *scales, bias=bias, use_fast_accum=fast).relu()

    operands = scaled_operands(16, 16, 32, device, by_line=False)
    check_scaled(sf.jit(by_recipe, **GENERATED), operands, fast=True)


def integer(x, w):
    return torch._int_mm(x, w.T) + 1


def check_integer(compiled, m, n, k, device):
    x, w = (whole_numbers(lines, k, dtype=torch.int8, device=device, most=127) for lines in (m, n))
    x[0], w[0] = -128, -128
    assert torch.equal(compiled(x, w).double(), x.double() @ w.double().T + 1)
    return x, w


@everywhere
def test_integers_in_the_general_loop(device, general_loop):
    check_integer(sf.jit(integer, **GENERATED), 19, 72, 1032, device)


@pytest.mark.parametrize("sizes", [(250, 248, 400), slow((20, 56, 4112))])
@on_hopper
def test_integers_on_tensor_cores(sizes, device, wgmma_loop):
    compiled = sf.jit(integer, **GENERATED)
    assert "wgmma" in variant_of(compiled, *check_integer(compiled, *sizes, device))


def by_slices(a, b, offsets):
    """What lies past the last group is 0."""
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offsets.tolist()])]
    a, b, dtype = a.double(), b.double(), a.dtype
    if a.ndim == b.ndim:
        return torch.stack([a[:, group] @ b[group] for group in groups]).to(dtype)
    if a.ndim == 3:
        return by_slices(b.T, a.mT, offsets).T.to(dtype)
    rest = a.new_zeros(len(a) - groups[-1].stop, b.shape[-1])
    return torch.cat([*(a[group] @ b[i] for i, group in enumerate(groups)), rest]).to(dtype)


FORMS = {"rows": ("lk", "gkn"), "columns": ("gmk", "kl"), "depth": ("ml", "ln")}


def grouped_operands(form, ends, length, device, dtype=torch.bfloat16, n=72, k=24):
    sizes = {"g": len(ends), "l": length, "m": 16, "n": n, "k": k}
    a, b = (whole_numbers(*map(sizes.get, x), dtype=dtype, device=device) for x in FORMS[form])
    return a, b, torch.tensor(ends, dtype=torch.int32, device=device)


def grouped(a, b, offsets):
    return torch._grouped_mm(a, b, offsets) * 2


@pytest.mark.parametrize("form", FORMS)
@everywhere
def test_groups_in_the_general_loop(form, device, general_loop):
    compiled = sf.jit(grouped, **GENERATED)
    for ends in [0, 8, 8, 80, 136], [24, 24, 40, 48, 48]:
        operands = grouped_operands(form, ends, 136, device)
        if form != "depth":  # which must not reach its neighbours
            operands[form == "rows"][2] = torch.nan
        wanted = 2 * by_slices(*operands)
        torch.testing.assert_close(compiled(*operands), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("is_transposed", [slow(False), True])
@on_hopper
def test_groups_of_rows_on_tensor_cores(is_transposed, device, wgmma_loop):
    def layer(x, w, offsets, factors):
        return torch._grouped_mm(x, w, offsets) * factors

    compiled = sf.jit(layer, **GENERATED)
    for ends in [0, 3, 3, 200, 201, 300], [70] * 33 + [75], [300]:
        x, w, offsets = grouped_operands("rows", ends, 300, device, n=136, k=72)
        w = w.mT.contiguous().mT if is_transposed else w
        factors = whole_numbers(300, 1, dtype=x.dtype, device=device)
        assert torch.equal(compiled(x, w, offsets, factors), by_slices(x, w, offsets) * factors)
    assert "wgmma" in variant_of(compiled, x, w, offsets, factors)


@on_hopper
def test_groups_along_the_depth_on_tensor_cores(device, wgmma_loop):
    a, b, offsets = grouped_operands("depth", [0, 3, 3, 200, 264], 270, device)
    a = a.T.contiguous().T
    a[:, 264:], b[264:] = torch.nan, torch.nan
    compiled = sf.jit(grouped, **GENERATED)
    assert torch.equal(compiled(a, b, offsets), 2 * by_slices(a, b, offsets))
    assert "wgmma" in variant_of(compiled, a, b, offsets)


@pytest.mark.parametrize("target", [slow("cuda-emulated"), "cuda"], indirect=True)
def test_offsets_from_the_kernel_before(device, wgmma_loop):
    """A kernel may start while that one still runs."""
    compiled = sf.jit(lambda x, w, counts: grouped(x, w, counts.cumsum(0).int()), **GENERATED)
    x, w, _ = grouped_operands("rows", [0] * 8, 160, device)
    for _ in range(8):
        counts = torch.randint(20, (8,), device=device)
        assert torch.equal(compiled(x, w, counts), 2 * by_slices(x, w, counts.cumsum(0)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("target", ["cpu", slow("cuda-emulated")], indirect=True)
def test_bad_offsets_stay_in_bounds(form, device):
    compiled = sf.jit(grouped, **GENERATED)
    a, b, offsets = grouped_operands(form, [8, 16, 72, 136, 136], 136, device)
    compiled(a, b, offsets)
    assert compiled(a, b, offsets.new_tensor([-(2**31), 90, 5, 2**31 - 1, 7])).isfinite().all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("front", [sf.jit, slow(sf.compile)])
@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_grouped_gradients(front, form, device):
    a, b, offsets = grouped_operands(form, [8, 8, 24], 24, device, n=8)
    leaves = a.requires_grad_(), b.requires_grad_()
    ours, theirs = front(grouped, **GENERATED)(a, b, offsets), 2 * by_slices(a, b, offsets)
    seed = whole_numbers(*theirs.shape, dtype=a.dtype, device=device)
    gradients = [torch.autograd.grad(y, leaves, seed) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("front", [sf.jit, sf.compile])
@with_libraries
def test_the_library_computes_them_too(front, device, general_loop):
    sf.reset_stats()
    check_scaled(front(scaled), scaled_operands(512, 256, 512, device, by_line=device == "cuda"))
    check_integer(front(integer), 512, 256, 512, device)
    operands = grouped_operands("rows", [8, 8, 512], 512, device, n=256, k=256)
    assert torch.equal(front(grouped)(*operands), 2 * by_slices(*operands))
    names = {f"aten.{name}.default" for name in ("_scaled_mm", "_int_mm", "_grouped_mm")}
    assert set(sf.stats()["library_calls"]) == names and not sf.stats()["fallbacks"]
