"""Weights that a matmul unpacks as it reads them."""

import pytest
import torch
import torch.nn.functional as F
from test_epilogues import assert_as_close_as_eager

import shapefuse as sf

COLUMNS, DEPTH, GROUP = 40, 384, 64


def scaled(levels, scale):
    return (levels.unflatten(-1, (-1, GROUP)) * scale[..., None]).flatten(-2)


def nibbles(packed, scale):
    levels = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return scaled(levels.to(scale.dtype) - 8, scale)


def signed_nibbles(packed, scale):
    levels = torch.stack([(packed << 4) >> 4, packed >> 4], -1).flatten(-2)
    return scaled(levels.to(scale.dtype), scale)


def words(packed, scale):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    return scaled(((packed[..., None] >> shifts & 15) - 7).flatten(-2).to(scale.dtype), scale)


def halves_of_groups(packed, scale):
    packed = packed.unflatten(-1, (-1, GROUP // 2))
    return scaled(torch.cat([packed & 15, packed >> 4], -1).flatten(-2).to(scale.dtype), scale)


def crumbs(packed, scale):
    levels = torch.stack([packed >> shift & 3 for shift in (6, 4, 2, 0)], -1).flatten(-2)
    return scaled(levels.to(scale.dtype) + 1, scale)


def looked_up(packed, scale):
    return scaled(
        scale.flatten()[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()], scale
    )


def through_float32(packed, scale):
    return scaled(packed.float() - 100, scale.float()).to(scale.dtype)


# The weights from what is stored, the stored dtype, and the weights that each element holds.
PACKINGS = {
    "int8": (lambda packed, scale: scaled(packed.to(scale.dtype), scale), torch.int8, 1),
    "uint8": (through_float32, torch.uint8, 1),
    "nibbles": (nibbles, torch.uint8, 2),
    "signed_nibbles": (signed_nibbles, torch.int8, 2),
    "words": (words, torch.int32, 8),
    "halves_of_groups": (halves_of_groups, torch.uint8, 2),
    "crumbs": (crumbs, torch.uint8, 4),
    "looked_up": (looked_up, torch.uint8, 2),
}


def stored(name, dtype, device, columns=COLUMNS, depth=DEPTH):
    _, kind, each = PACKINGS[name]
    limits = torch.iinfo(kind)
    packed = torch.randint(limits.min, limits.max + 1, (columns, depth // each)).to(device, kind)
    return packed, (torch.rand(columns, depth // GROUP) / 64 + 1 / 64).to(device, dtype)


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in PACKINGS]
    + [(name, torch.float16) for name in ("int8", "signed_nibbles", "crumbs")],
)
def test_every_weight_is_unpacked_exactly(name, dtype, device):
    unpack = PACKINGS[name][0]
    weights = stored(name, dtype, device)
    layer = sf.jit(lambda x: F.linear(x, unpack(*weights)))
    # Rows of the identity pick single weights, one from each place in a run.
    x = torch.eye(DEPTH, dtype=dtype, device=device)[::11][:32].contiguous()
    assert torch.equal(layer(x), F.linear(x, unpack(*weights)))
    (step,) = sf.explain(layer, x).steps
    assert step.choice.startswith("generated with its prologue")


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ["int8", "nibbles", "signed_nibbles", "halves_of_groups"])
def test_scales_of_every_size_unpack_exactly(name, device):
    """Those below 1/32 take a quicker way, where a whole warp has no other."""
    unpack = PACKINGS[name][0]
    packed, scale = stored(name, torch.bfloat16, device)
    layer = sf.jit(lambda x, scale: F.linear(x, unpack(packed, scale)))
    x = torch.eye(DEPTH, dtype=torch.bfloat16, device=device)[::55].contiguous()
    for largest in 0, 2.0**-120, -0.0311, 2.0**-5, 0.032, 2.0**100:
        scale = (torch.rand(scale.shape, device=device) * largest).bfloat16()
        scale[::16, 1] = largest
        weights = unpack(packed, scale)
        assert torch.equal(layer(x, scale), weights[:, ::55].T), largest


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        ("nibbles", torch.bfloat16, (70, 40, 1856)),
        ("int8", torch.float16, (130, 300, 192)),
        ("words", torch.bfloat16, (65, 136, 256)),
        pytest.param("signed_nibbles", torch.bfloat16, (17, 600, 1280), marks=pytest.mark.slow),
        pytest.param("uint8", torch.bfloat16, (40, 260, 1600), marks=pytest.mark.slow),
    ],
)
def test_hopper_unpacks_in_registers_for_many_rows(name, dtype, sizes, device):
    rows, columns, depth = sizes
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    columns *= 40 if device == "cuda" and rows <= 64 else 1
    unpack, weights = PACKINGS[name][0], stored(name, dtype, device, columns, depth)
    weights[1][::20] *= 4
    bias = torch.randn(columns, device=device).to(dtype)
    layer = sf.jit(lambda x: F.linear(x, unpack(*weights), bias))
    x = F.one_hot(torch.arange(rows, device=device) * 67 % depth, depth).to(dtype)
    assert torch.equal(layer(x), (x.float() @ unpack(*weights).float().T + bias).to(dtype))
    assert "unpacking main loop" in sf.explain(layer, x).kernels[0].variant


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
def test_a_block_spans_tiles_to_even_out_the_columns(device):
    processors = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 4
    weights = stored("nibbles", torch.bfloat16, device, 80 * processors - 19)
    layer = sf.jit(lambda x: F.linear(x, nibbles(*weights)).amax(-1))
    x = torch.eye(DEPTH, dtype=torch.bfloat16, device=device)[::35].contiguous()
    assert torch.equal(layer(x), F.linear(x, nibbles(*weights)).amax(-1))
    assert device == "cuda" or "#define SF_SPAN 5" in sf.explain(layer, x).kernels[0].source


def test_no_weight_beyond_an_edge_is_checked(device):
    packed = torch.randint(20, 24, (COLUMNS, DEPTH), dtype=torch.uint8, device=device)
    table = torch.randn(4, device=device).bfloat16()
    layer = sf.jit(lambda x, table: F.linear(x, table[packed.long() - 20]))
    x = torch.eye(DEPTH, dtype=torch.bfloat16, device=device)[::5].contiguous()
    assert torch.equal(layer(x, table), table[packed.long() - 20].T[::5])


@pytest.mark.parametrize(
    ("name", "dtype", "rows"),
    [(name, torch.float32, 5) for name in PACKINGS]
    + [("nibbles", torch.float64, 35), ("words", torch.bfloat16, 35), ("int8", torch.float16, 5)],
)
def test_every_weight_is_unpacked_exactly_on_a_cpu(name, dtype, rows):
    unpack = PACKINGS[name][0]
    weights = stored(name, dtype, "cpu")
    layer = sf.jit(lambda x: F.linear(x, unpack(*weights)), use_libraries=False)
    x = torch.eye(DEPTH, dtype=dtype)[::11].contiguous()
    for some in *x.split(rows), *(x.split(1) if rows < len(x) else ()):
        assert torch.equal(layer(some), F.linear(some, unpack(*weights)))
    (step,) = sf.explain(layer, x[:rows]).steps
    assert step.choice.startswith("generated with its prologue")


def test_a_gate_of_two_packed_weights_at_any_number_of_rows(device):
    gate, up = stored("nibbles", torch.bfloat16, device), stored("nibbles", torch.bfloat16, device)

    def layer(x):
        return F.silu(F.linear(x, nibbles(*gate).to(x.dtype))) * F.linear(
            x, nibbles(*up).to(x.dtype)
        )

    compiled = sf.jit(layer)
    for rows in 2, 0, 37, 300:
        x = torch.randn(rows, DEPTH, device=device).bfloat16()
        got = compiled(x)
        assert got.shape == (rows, COLUMNS)
        if rows:
            assert_as_close_as_eager(got, layer, [x])


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
@pytest.mark.parametrize(("rows", "packs"), [(3, False), (20, False), (3, True), (12, True)])
def test_a_long_sum_of_few_columns_is_shared_by_a_cluster(rows, packs, device):
    def layer(x, stored):
        if packs:
            stored = torch.stack([stored & 15, stored >> 4], -1).flatten(-2)
        return F.linear(x.abs(), stored.to(x.dtype))

    depth = 5 * 1024 + 32
    x = torch.randint(-1, 2, (rows, depth), device=device).bfloat16()
    stored = torch.randint(40, (13, depth // (1 + packs)), device=device)
    stored = stored.to(torch.uint8 if packs else x.dtype)
    compiled = sf.jit(layer, use_libraries=False)
    assert torch.equal(compiled(x, stored), layer(x.double(), stored).bfloat16())
    source = sf.explain(compiled, x, stored).kernels[-1].source
    assert "#define SF_SPLITS" in source and "#define SF_SPLITS 1\n" not in source


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
@pytest.mark.parametrize("depth", [2600, pytest.param(8200, marks=pytest.mark.slow)])
def test_many_weights_are_read_by_small_blocks(depth, device):
    columns = (40_000_000 if device == "cuda" else 1_100_000) // depth
    x, w = (torch.randint(-1, 2, (n, depth), device=device).bfloat16() for n in (3, columns))
    layer = sf.jit(lambda x, w: F.linear(x.abs(), w).relu(), use_libraries=False)
    assert torch.equal(layer(x, w), F.linear(x.abs().float(), w.float()).bfloat16().relu())
    source = sf.explain(layer, x, w).kernels[-1].source
    assert device == "cuda" or f"#define SF_SPLITS {3 if depth < 8192 else 5}\n" in source


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
def test_only_weights_that_no_kernel_writes_are_fetched_early(device):
    def layers(x, fixed, updated, packed, scale):
        x = F.linear(x.abs(), fixed)
        made = fixed.cumsum(1)
        x = F.linear(x.clamp(-1, 1), made)
        scale.neg_()
        x = F.linear(x.clamp(-1, 1), packed.to(x.dtype) * scale)
        updated.index_fill_(0, torch.arange(3, device=x.device), 1)
        return F.linear(x.clamp(-1, 1), updated)

    shapes = (2, 64), (64, 64), (64, 64), (64, 64), (64, 1)
    ours = [torch.randint(-1, 2, shape, device=device).bfloat16() for shape in shapes]
    ours[3] = ours[3].to(torch.int8)
    theirs = [x.clone() for x in ours]
    compiled = sf.jit(layers, use_libraries=False)
    for _ in range(3):
        assert torch.equal(compiled(*ours), layers(*theirs))
    sources = [kernel.source for kernel in sf.explain(compiled, *ours).kernels]
    early = ["FETCHES_EARLY 1" in source for source in sources if "SF_FETCHES_EARLY" in source]
    assert early == [True, False, False, False]


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
def test_a_few_rows_meet_weights_that_were_unpacked_before_the_wait(device):
    """The depth leaves some warps part of a step, and some none."""

    def layers(x, weight, packed, scale):
        x = x.clamp(-1, 1)
        return F.linear(x, weight), F.linear(x, nibbles(packed, scale))

    x, weight, scale = (
        torch.randint(-1, 2, shape, device=device).bfloat16()
        for shape in ((3, 1088), (13, 1088), (13, 1088 // GROUP))
    )
    arguments = x, weight, torch.randint(256, (13, 544), device=device).byte(), scale
    compiled = sf.jit(layers, use_libraries=False)
    exact = layers(*(t.double() if t.is_floating_point() else t for t in arguments))
    assert all(map(torch.equal, compiled(*arguments), (t.bfloat16() for t in exact)))
    sources = [kernel.source for kernel in compiled.explain(*arguments).kernels]
    assert sum("HOLDS_RIGHT 1" in source for source in sources) == 2
