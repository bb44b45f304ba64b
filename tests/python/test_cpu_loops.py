"""The CPU's main loops, on small whole numbers, whose sums are exact in any order."""

import pytest
import torch
import torch.nn.functional as F

import shapefuse as sf

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}
PHASES = {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2), "groups": 2}


def whole(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


def loop_of(compiled, *operands):
    step = sf.explain(compiled, *operands).steps[-1]
    return step.kernels[0].variant.split(" main loop")[0].split()[-1] if step.kernels else None


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_edges_of_registers_steps_and_blocks(dtype):
    compiled = sf.jit(F.linear, use_libraries=False)
    shapes = [(m, 37, 1100) for m in (2, 3, 7, 12, 13, 24, 33)] + [(1, 37, 2101), (300, 301, 270)]
    for m, n, k in shapes:
        x, w, bias = whole(m, k, dtype=dtype), whole(n, k, dtype=dtype), whole(n, dtype=dtype)
        wanted = F.linear(x.double(), w.double(), bias.double()).to(dtype)
        assert torch.equal(compiled(x, w, bias), wanted)
        assert loop_of(compiled, x, w, bias) == ("dots" if m <= 12 else "packed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_rows_times_weights_along_the_columns(dtype):
    compiled = sf.jit(torch.addmm, use_libraries=False)
    for m, n, k in (2, 37, 3), (12, 1003, 263):
        bias, x, w = whole(n, dtype=dtype), whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
        assert torch.equal(compiled(bias, x, w), (bias + x.double() @ w.double()).to(dtype))
        assert loop_of(compiled, bias, x, w) == "axpy"


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_any_strides_in_a_batch(left, right):
    compiled = sf.jit(lambda x, w: x @ w.mT, use_libraries=False)
    for m in 5, 101:
        x, w = LAYOUTS[left](whole(3, m, 530)), LAYOUTS[right](whole(3, 139, 530))
        assert torch.equal(compiled(x, w), x @ w.mT)


@pytest.mark.parametrize(("m", "layout"), [(4, "rows"), (4, "columns"), (250, "rows")])
def test_paired_and_summed_products(m, layout):
    def paired(x, a, b):
        return F.linear(x, a) * F.linear(x, b)

    def summed(x, a, y, b):
        return F.linear(x, a) - 3 * F.linear(y, b)

    x, a, b, y, c = whole(m, 600), whole(290, 600), whole(290, 600), whole(m, 21), whole(290, 21)
    a, b, c = map(LAYOUTS[layout], (a, b, c))
    for function, operands in (paired, (x, a, b)), (summed, (x, a, y, c)):
        compiled = sf.jit(function, use_libraries=False)
        assert torch.equal(compiled(*operands), function(*operands))
        assert len(sf.explain(compiled, *operands).steps) == 1


def test_the_number_of_threads_changes_no_bit(threads):
    compiled = sf.jit(F.linear, use_libraries=False)
    for m, n in (3, 500), (50, 500), (700, 40):
        x, w = torch.randn(m, 700), torch.randn(n, 700)
        threads(1)
        alone = compiled(x, w)
        for count in 2, 5:
            threads(count)
            assert torch.equal(compiled(x, w), alone)


@pytest.mark.parametrize(
    ("convolve", "image", "filters", "options", "loop"),
    [
        (F.conv1d, (1, 5, 40), (16, 5, 3), {"stride": 2, "padding": 1}, "packed"),
        (F.conv2d, (2, 100, 9, 31), (32, 50, 3, 2), {"groups": 2, "dilation": (2, 1)}, "packed"),
        (F.conv_transpose2d, (2, 4, 5, 6), (4, 16, 3, 3), {"stride": 2, "padding": 1}, "packed"),
        (F.conv_transpose2d, (2, 4, 5, 6), (4, 2, 4, 3), PHASES, "stencil"),
        (F.conv2d, (2, 3, 30, 21), (3, 1, 3, 3), {"groups": 3, "padding": 1}, "stencil"),
        (F.conv3d, (1, 20, 3, 5, 38), (3, 20, 2, 2, 2), {"stride": 2}, "stencil"),
    ],
)
def test_a_convolution_reads_its_windows_in_place(convolve, image, filters, options, loop):
    x, w = whole(*image), whole(*filters)
    compiled = sf.jit(lambda x: convolve(x, w, **options), use_libraries=False)
    assert torch.equal(compiled(x), convolve(x, w, **options))
    (step,) = (s for s in sf.explain(compiled, x).steps if "matmul" in s.operators)
    assert "prologue" in step.choice and f"{loop} main loop" in step.kernels[0].variant
    w.numpy()[:] += 1
    channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert torch.equal(compiled(channels_last), convolve(x, w, **options))


def test_a_generated_convolution_can_be_saved_for_the_backward():
    def layer(x, w):
        return F.conv1d(x, w, stride=3).relu()

    x, w = whole(3, 1, 20).requires_grad_(), whole(4, 1, 6)
    layers = layer, sf.jit(layer, use_libraries=False)
    assert torch.equal(*(torch.autograd.grad(each(x, w).sum(), x)[0] for each in layers))


def test_a_changed_weight_is_seen():
    compiled = sf.jit(F.linear, use_libraries=False)
    x, w = whole(20, 64), whole(40, 64)
    for _ in range(2):
        assert torch.equal(compiled(x, w), F.linear(x, w))
        w.numpy()[:] += 1


def test_the_library_keeps_tiny_products_and_those_that_it_does_better():
    compiled = sf.jit(lambda x, w: (x @ w).relu())
    w = whole(1024, 1024)
    kinds = [
        sf.explain(compiled, *operands).steps[0].kind
        for operands in [
            (whole(4, 1024), w.T),
            (whole(4, 64), whole(64, 64).T),
            (whole(1, 1024), w),
        ]
    ]
    assert [kind == "call" for kind in kinds] == [False, True, True]


CODES = torch.randint(-9, 9, (16,)).float()
OF_FOUR_BITS = {
    "offset": lambda levels, scale: (levels.to(scale.dtype) - scale) * scale,
    "curved": lambda levels, scale: torch.where(levels > 3, levels * levels, scale),
    "codebook": lambda levels, scale: CODES[levels.long()].to(scale.dtype) * scale,
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in OF_FOUR_BITS), ("offset", torch.bfloat16)],
)
def test_any_function_of_a_field_is_looked_up(name, dtype):
    packed = torch.randint(256, (39, 1152), dtype=torch.uint8)
    scale = torch.randint(3, (39, 18, 1)).to(dtype)

    def layer(x):
        levels = torch.stack([packed & 15, packed >> 4], -1).view(39, 18, 128)
        return F.linear(x, OF_FOUR_BITS[name](levels, scale).flatten(1))

    compiled = sf.jit(layer, use_libraries=False)
    for rows in 1, 3:
        x = torch.randint(-1, 2, (rows, 2304)).to(dtype)
        assert torch.equal(compiled(x), layer(x))
    (kernel,) = sf.explain(compiled, x).kernels
    assert "look_up" in kernel.source or "vectors of 16" not in kernel.variant
