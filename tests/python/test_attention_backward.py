"""The generated backward pass of attention, and dropout."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_cases import check_gradients, positions
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import shapefuse as sf

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _afresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compile_with(front, function):
    if front == "jit":
        return sf.jit(function)
    return torch.compile(function, backend="shapefuse", dynamic=True)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def packed(q, k, v, places):
    """The first queries see nothing."""
    document = (places > 1).cumsum(0)
    return F.scaled_dot_product_attention(q, k, v, document[: q.shape[-2], None] - 1 == document)


def with_a_bias(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias)


def windowed(q, k, v, slope):
    query, key = positions(q, k)
    behind = query - key
    scores = 30 * torch.tanh(q @ k.mT / 120) - slope[:, None, None] * behind / 16
    return scores.masked_fill((behind < 0) | (behind >= 40), -math.inf).softmax(-1) @ v


def with_a_table(q, k, v, table):
    query, key = positions(q, k)
    bias = F.embedding((key - query).clamp(-16, 15) + 16, table).permute(2, 0, 1)
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def faintly_masked(q, k, v, bias, temperature):
    query, key = positions(q, k)
    mask = torch.where(key > query, torch.finfo(torch.float32).min, 0)
    return (q @ k.mT * temperature.sigmoid() + bias + mask).softmax(-1).to(v.dtype) @ v


def with_a_biased_matmul(q, k, v, bias):
    scores = bias.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25)
    weights = scores.view(*q.shape[:-1], k.shape[-2]).softmax(-1)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1))


def by_einsum(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def with_a_blind_row(q, k, v):
    query, key = positions(q, k)
    return (q @ k.mT / 4).masked_fill(key >= query, -math.inf).softmax(-1) @ v


def with_a_shared_bias(q, k, v, bias):
    for _ in range(2):
        q = (q @ k.mT / 4 + bias).softmax(-1) @ v
    return q


def checkpointed(q, k, v):
    return checkpoint(lambda *args: by_einsum(*args).sin(), q, k, v, use_reentrant=False)


OTHER_SHAPES = {
    causal: [],
    packed: [(110,)],
    windowed: [(4,)],
    with_a_bias: [(1, 4, 70, 110)],
    with_a_table: [(32, 4)],
    faintly_masked: [(3, 1, 1, 110), (4, 70, 1)],
    with_a_biased_matmul: [(12, 1, 110)],
    by_einsum: [],
    with_a_blind_row: [],
    with_a_shared_bias: [(3, 4, 70, 110)],
    checkpointed: [],
}
QUICK = ("compile", packed), ("jit", windowed)


@pytest.mark.parametrize(
    ("front", "function"),
    [
        pytest.param(front, function, marks=() if (front, function) in QUICK else slow)
        for front in ("jit", "compile")
        for function in OTHER_SHAPES
        if (front, function) != ("jit", checkpointed)
    ],
)
def test_ways_of_writing_it(front, function):
    heads = 2 if function is causal else 4
    shapes = (3, 4, 70, 24), (3, heads, 110, 24), (3, heads, 110, 24), *OTHER_SHAPES[function]
    check_gradients(function, compile_with(front, function), *map(torch.randn, shapes))


@slow
@pytest.mark.parametrize("front", ["jit", "compile"])
def test_a_matrix_of_booleans(front):
    args = *torch.randn(3, 2, 4, 120, 64), (torch.rand(2, 1, 120, 120) < 0.5).tril(-1)
    check_gradients(with_a_bias, compile_with(front, with_a_bias), *args)


@slow
def test_any_sizes_and_strides():
    compiled = sf.jit(causal)
    for queries, keys, width, value_width in [
        (33, 20, 36, 7), (3, 300, 5, 80), (200, 200, 64, 64), (1, 1, 1, 1),
        (0, 5, 8, 8), (5, 0, 8, 8),
    ]:  # fmt: skip
        q, k = torch.randn(2, queries, 6, width).transpose(1, 2), torch.randn(2, 2, width, keys).mT
        v = torch.randn(2, 2, keys, 2 * value_width)[..., ::2]
        check_gradients(causal, compiled, q, k, v)


@slow
def test_a_part_of_the_keys_with_the_sums_of_them_all():
    """As in ring attention."""
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

    def of_a_part(gradient, q, k, v, output, sums):
        return backward(gradient, q, k, v, output, sums, 0.0, True)

    gradient, q, k, v = torch.randn(4, 2, 3, 50, 16)
    args = gradient, q, k, v, *forward(q, torch.cat([k, q], 2), torch.cat([v, q], 2))
    torch.testing.assert_close(compile_with("compile", of_a_part)(*args), of_a_part(*args))
    assert "attention_backward" in [kernel.name for kernel in sf.explain(of_a_part, *args).kernels]


def test_threads_that_share_a_head_give_the_same_bits():
    compiled, args = sf.jit(causal), [torch.randn(1, 3, 300, 20) for _ in range(3)]
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, *later = (check_gradients(causal, compiled, *args) for _ in range(4))
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, first, each)) for each in later)


@slow
@pytest.mark.parametrize("front", ["jit", "compile"])
def test_masked_tiles_are_skipped(front):
    q, k, v = (torch.randn(2, 4, 400, 16) for _ in range(3))
    compiled, slope = compile_with(front, windowed), torch.rand(4)
    k[:, :, :20] = v[:, :, :20] = math.nan
    found = torch.autograd.grad(compiled(q.requires_grad_(), k, v, slope).sum(), q)[0]
    assert found[:, :, :20].isnan().all() and found[:, :, 192:].isfinite().all()


def with_a_masked_bias(q, k, v, bias):
    query, key = positions(q, k)
    return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(key > query, -math.inf))


on_gpus = pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)


@pytest.fixture
def _also_built_for_hopper(target, monkeypatch):
    """What is emulated, if NVRTC is installed."""
    monkeypatch.setenv("SHAPEFUSE_CHECK_ARCHS", "90")
    try:
        sf.jit(lambda x: x * 90.5)(torch.ones(1))
    except sf.ToolchainError:
        monkeypatch.delenv("SHAPEFUSE_CHECK_ARCHS")


@on_gpus
@pytest.mark.usefixtures("_also_built_for_hopper")
@pytest.mark.parametrize(
    ("function", "dtype", "sizes", "others"),
    [
        (causal, torch.bfloat16, (200, 270, 72, 16), []),
        *(pytest.param(*case, marks=slow) for case in [
            (causal, torch.bfloat16, (300, 300, 24, 64), []),
            (causal, torch.float16, (3, 70, 136, 150), []),
            (causal, torch.bfloat16, (33, 20, 13, 7), []),
            (causal, torch.bfloat16, (1, 1, 128, 128), []),
            (causal, torch.bfloat16, (0, 5, 8, 8), []),
            (causal, torch.bfloat16, (5, 0, 8, 8), []),
            (packed, torch.bfloat16, (140, 400, 16, 16), [(400,)]),
            (packed, torch.bfloat16, (140, 200, 144, 16), [(200,)]),
            (with_a_masked_bias, torch.float16, (70, 270, 16, 16), [(70, 270)]),
            (with_a_masked_bias, torch.float16, (70, 130, 16, 160), [(70, 130)]),
            (with_a_bias, torch.float16, (70, 130, 16, 16), [(2, 1, 130)]),
        ]),
    ],
)  # fmt: skip
def test_on_a_gpu_with_no_library(target, device, function, dtype, sizes, others):
    queries, keys, width, value_width = sizes
    heads = 1 if function is causal else 2
    shapes = (1, 2, queries, width), (1, heads, keys, width), (1, heads, keys, value_width), *others
    args = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    compiled = sf.jit(function, use_libraries=False)
    check_gradients(function, compiled, *args)
    if function is causal and queries > 128:  # the first queries' tile never meets the last keys
        args[2][:, :, 128:] = math.nan
        found = torch.autograd.grad(compiled(args[0].requires_grad_(), *args[1:]).sum(), args[0])[0]
        assert found[:, :, :128].isfinite().all()


def halves(device, *shapes):
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


@on_gpus
@pytest.mark.parametrize(
    ("front", "function"),
    [
        pytest.param(front, function, marks=() if (front, function) == QUICK[1] else slow)
        for front in ("jit", "compile")
        for function in OTHER_SHAPES
        if (front, function) != ("jit", checkpointed)
        and (front, function) != ("compile", with_a_bias)  # which PyTorch's kernel keeps
    ],
)
def test_ways_of_writing_it_on_a_gpu(target, device, front, function):
    heads = 2 if function is causal else 4
    shapes = (3, 4, 70, 24), (3, heads, 110, 24), (3, heads, 110, 24), *OTHER_SHAPES[function]
    check_gradients(function, compile_with(front, function), *halves(device, *shapes))


@slow
@on_gpus
@pytest.mark.parametrize("front", ["jit", "compile"])
def test_a_matrix_of_booleans_on_a_gpu(target, device, front):
    is_seen = torch.rand(2, 1, 264, 264, device=device) < 0.5
    is_seen[..., :130] = True
    args = *halves(device, *[(2, 2, 264, 32)] * 3), is_seen.tril()
    check_gradients(with_a_bias, compile_with(front, with_a_bias), *args)


@slow
@on_gpus
@pytest.mark.parametrize("depth", [-1e10, torch.finfo(torch.bfloat16).min])
def test_a_row_under_a_finite_mask_has_even_weights(target, device, depth):
    """Its log-sum-exp would not tell how many there are. Other rows skip what is so masked."""

    def attend(q, k, v):
        query, key = positions(q, k)
        scores = (q @ k.mT / 4).masked_fill(key >= query, depth)
        return scores.softmax(-1) @ v

    q, k, v = halves(device, *[(1, 2, 300, 16)] * 3)
    found = check_gradients(attend, sf.jit(attend), q, k, v)
    assert found[2][:, :, -1].abs().max() > 0


@slow
@on_gpus
def test_flex_attention_on_a_gpu(target, device, monkeypatch):
    document, slopes = torch.arange(150, device=device) // 40, torch.rand(4, device=device) / 16

    def is_seen(_batch, _head, query, key):
        return (query > key) & (document[query] == document[key])

    def change(score, _batch, head, query, key):
        return 20 * torch.tanh(score / 20) - slopes[head] * (query - key)

    blocks = flex.create_block_mask(is_seen, None, None, 150, 150, device=device)
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # a CPU has no backward pass

    def attend(q, k, v):
        return flex.flex_attention(q, k, v, change, blocks, enable_gqa=True)

    def by_definition(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        places = None, torch.arange(4, device=device)[:, None, None], *positions(q, k)
        scores = change(q @ k.mT / 32**0.5, *places).masked_fill(~is_seen(*places), -math.inf)
        return torch._safe_softmax(scores, -1) @ v

    args = halves(device, (2, 4, 150, 32), *[(2, 2, 150, 32)] * 2)
    check_gradients(by_definition, torch.compile(attend, backend="shapefuse"), *args)


@slow
@on_gpus
def test_keys_with_holes_between_them_give_the_same_bits(target, device):
    """The queries' gradient is added up over tiles of keys that are far apart."""

    def attend(q, k, v):
        query, key = positions(q, k)
        return F.scaled_dot_product_attention(q, k, v, (key < 4) | (key >= query + 4150))

    compiled, args = sf.jit(attend), halves(device, (1, 3, 200, 8), *[(1, 3, 4400, 8)] * 2)
    first, second = (check_gradients(attend, compiled, *args) for _ in range(2))
    assert all(map(torch.equal, first, second))


@slow
@on_gpus
def test_one_trace_takes_any_sizes_and_strides_on_a_gpu(target, device):
    compiled = sf.jit(causal)
    for queries, keys, width, value_width in (130, 140, 32, 32), (70, 20, 20, 12), (9, 9, 136, 8):
        q, k, v = halves(
            device, (2, queries, 4, width), (2, 2, keys, width), (2, 2, keys, value_width)
        )
        check_gradients(causal, compiled, q.transpose(1, 2), k, v)


@slow
@on_gpus
@pytest.mark.parametrize(
    ("of_query", "of_key"), [((), ()), ((3,), (3,)), ((2, 3, 2), (2, 3, 2)), ((2, 3), (1, 1))]
)
def test_any_leading_axes_on_a_gpu(target, device, of_query, of_key):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    args = halves(device, (*of_query, 50, 16), *[(*of_key, 60, 16)] * 2)
    check_gradients(attend, sf.jit(attend), *args)


@slow
@on_gpus
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone_on_a_gpu(target, device, wanted):
    args = halves(device, *[(1, 2, 200, 16)] * 3)
    exact = [x.double() for x in args]
    leaves = args[wanted].requires_grad_(), exact[wanted].requires_grad_()
    loss = sf.jit(causal)(*args).square().sum() + causal(*exact).square().sum()
    found, expected = torch.autograd.grad(loss, leaves)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=0.02 * expected.abs().max())


@slow
@on_gpus
def test_a_boolean_mask_for_cudnn_is_not_saved(target, device, monkeypatch):
    """Without a GPU, PyTorch is made to take attention apart as it does on one."""

    def as_for_cudnn(q, k, v, mask):
        bias = torch.where(mask, 0.0, torch.scalar_tensor(-65504.0, dtype=q.dtype))
        return torch._scaled_dot_product_cudnn_attention(q, k, v, bias, True)[0]

    def attend(q, k, v):
        query, key = positions(q, k)
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, query // 50 == key // 50)

    if target != "cuda":
        op = torch.ops.aten.scaled_dot_product_attention.default
        monkeypatch.setattr(op, "_dispatch_cache", {})
        monkeypatch.setitem(
            op.py_kernels, torch.DispatchKey.CompositeImplicitAutograd, as_for_cudnn
        )
    args = halves(device, (1, 4, 300, 16), *[(1, 2, 300, 16)] * 2)
    check_gradients(attend, compile_with("compile", attend), *args)


@slow
@on_gpus
def test_a_mask_of_too_many_parts_is_left_to_pytorch(target, device):
    def attend(q, k, v, *parts):
        mask = sum(parts[1:], parts[0][:, None])
        return F.scaled_dot_product_attention(q, k, v, mask / 4, enable_gqa=True)

    for count in 7, 9:  # the backward pass has less room than the forward
        args = halves(device, (1, 4, 40, 16), *[(1, 2, 40, 16)] * 2, *[(40,)] * count)
        q = args[0].requires_grad_()
        found, wanted = (torch.autograd.grad(f(*args).sum(), q) for f in (sf.jit(attend), attend))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0.06)


@slow
@on_gpus
@pytest.mark.parametrize("front", ["jit", "compile"])
def test_with_no_main_loops_a_gpu_leaves_training_to_pytorch(target, device, front, monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "none")
    args = [x.requires_grad_() for x in halves(device, *[(1, 2, 70, 16)] * 3)]
    output = compile_with(front, causal)(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output.sum().backward()
    assert any("scaled_dot_product" in event.name for event in profile.events())


def dropped(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True)


@pytest.mark.parametrize("front", ["jit", pytest.param("compile", marks=slow)])
def test_both_passes_drop_the_same_weights(front):
    """With the identity as values, the output is the weights."""
    q, k = torch.randn(2, 2, 3, 101, 16)
    v, compiled = torch.eye(101).repeat(2, 3, 1, 1), compile_with(front, dropped)

    def with_one_seed(*args):
        torch.manual_seed(1)
        return compiled(*args)

    is_kept = with_one_seed(*(x.clone().requires_grad_() for x in (q, k, v))) > 0
    assert is_kept.sum() / torch.ones(2, 3, 101, 101).tril().sum() == pytest.approx(0.75, abs=0.01)

    def by_definition(q, k, v):
        query, key = positions(q, k)
        return (q @ k.mT / 4).masked_fill(key > query, -math.inf).softmax(-1) * is_kept / 0.75 @ v

    check_gradients(by_definition, with_one_seed, q, k, v)
    if front == "jit":
        assert "attention" in [kernel.name for kernel in compiled.explain(q, k, v).kernels]


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("front", ["jit", "compile"])
def test_a_gpu_s_dropout_is_that_of_pytorch_s_kernels(front, device):
    compiled = compile_with(front, dropped)
    for length in 300, 77:
        args = [x.requires_grad_() for x in torch.randn(3, 2, 4, length, 64, device=device).half()]
        results = []
        for function in compiled, compiled, dropped:
            torch.manual_seed(1)
            output = function(*args)
            results.append((output, *torch.autograd.grad(output, args, args[0].detach())))
        torch.testing.assert_close(results[1], results[2], rtol=1e-2, atol=1e-2)
