"""Generated attention: what it takes in, what it skips, and its results against float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from attention_cases import positions
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import shapefuse as sf

pytestmark = pytest.mark.parametrize("target", ["cpu", "cuda-emulated", "cuda"], indirect=True)
slow = pytest.mark.slow


@pytest.fixture
def make(target, device):
    torch.manual_seed(0)
    dtype = torch.float32 if target == "cpu" else torch.bfloat16
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


def is_generated(compiled, *args):
    report = compiled.explain(*args)
    names = [kernel.name for kernel in report.kernels]
    return ("attention" in names or not args[0].numel()) and "library call" not in str(report)


def check(function, *args, compiled=None, **options):
    """Returns the result, which is as close to float64 as its dtype allows."""
    compiled = compiled or sf.jit(function, **options)
    got = compiled(*args)
    exact = function(
        *(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args)
    )
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[got.dtype]
    torch.testing.assert_close(got.double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert is_generated(compiled, *args)
    return got


def cached(q, k, v, lengths):
    seen = positions(q, k)[1] < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def packed(q, k, v, document):
    return F.scaled_dot_product_attention(q, k, v, document[:, None] == document)


def windowed(q, k, v, slope):
    query, key = positions(q, k)
    behind = query - key
    scores = 30 * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 30) - slope[:, None, None] * behind
    return scores.masked_fill((behind < 0) | (behind >= 40), -math.inf).softmax(-1) @ v


def test_only_the_filled_part_of_a_cache_is_read(make, device):
    q, k, v = make(3, 6, 1, 40), make(3, 2, 600, 40), make(3, 2, 600, 24)
    lengths = torch.tensor([0, 77, 300], device=device)
    compiled = sf.jit(cached)
    got = check(cached, q, k, v, lengths, compiled=compiled)
    k[1, :, 77:], v[:, :, 384:] = math.nan, math.nan
    assert torch.equal(compiled(q, k, v, lengths), got)
    k[1, 0, 76, 0] = math.nan
    spoilt = compiled(q, k, v, lengths).isnan()
    assert spoilt[1, :3].all() and spoilt.sum() == spoilt[1, :3].numel()


def test_one_query_for_each_of_a_few_heads(make, target):
    if target != "cpu":
        pytest.skip("only a CPU has a loop of its own for these")
    compiled, lengths = sf.jit(cached), torch.tensor([1, 97, 203])
    for group, width, value_width in (
        (1, 16, 16),
        (2, 48, 80),
        (3, 64, 16),
        (5, 64, 64),
        (7, 16, 32),
    ):
        k, v = make(3, 210, 2, width).transpose(1, 2), make(3, 2, 210, value_width)
        check(cached, make(3, 2 * group, 1, width), k, v, lengths, compiled=compiled)


def test_a_few_rows_are_one_launch_whatever_their_mask(make, device, target):
    """The mask comes from the kernel before, and changes between calls."""
    if target == "cpu":
        pytest.skip("only a GPU splits the keys")

    def attend_once(q, k, v, marks):
        seen = marks.cumsum(-1)[:, None, None] % 2 == 1
        scores = q @ k.repeat_interleave(2, 1).mT / 8
        weights = scores.masked_fill(~seen, torch.finfo(torch.bfloat16).min).softmax(-1)
        return weights @ v.repeat_interleave(2, 1)

    def attend(q, k, v, marks):
        first = attend_once(q, k, v, marks)
        return attend_once(first, k, v, marks.flip(0) * (first[:, 0, 0, :1] < 99))

    compiled = sf.jit(attend)
    args = make(2, 2, 3, 64), make(2, 1, 700, 64), make(2, 1, 700, 64) + 1
    for edges in (0, 40), (650, 699), (300, 301):
        marks = torch.zeros(2, 700, dtype=torch.int64, device=device)
        marks[0, edges] = 1  # and the other sequence sees nothing
        check(attend, *args, marks, compiled=compiled)
    names = [kernel.name for kernel in compiled.explain(*args, marks).kernels]
    assert [name for name in names if "attention" in name] == ["attention"] * 2


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_few_rows_at_any_width_and_length(make, device, target, dtype):
    if target == "cpu":
        pytest.skip("only a GPU splits the keys")
    compiled = sf.jit(cached)
    for batch, group, queries, keys, width, value_width in (
        (1, 4, 2, 1301, 64, 64),
        (2, 1, 5, 37, 128, 80),
        (70, 7, 1, 333, 128, 128),
        (3, 2, 1, 2, 8, 8),
    ):
        q, k = make(batch, group, queries, width), make(batch, 1, keys, width)
        args = [x.to(dtype) for x in (q, k, make(batch, 1, keys, value_width))]
        check(cached, *args, keys - torch.arange(batch, device=device) % keys, compiled=compiled)


def test_written_out_attention_is_one_kernel(make):
    q, k, v = (make(1, 100, 2, 32).transpose(1, 2) for _ in range(3))
    check(windowed, q, k, v, make(2).abs() / 8)


@slow
def test_other_documents_are_skipped(make, device):
    q, k, v = (make(1, 2, 900, 16) for _ in range(3))
    document = torch.arange(900, device=device) // 70
    compiled = sf.jit(packed)
    got = check(packed, q, k, v, document, compiled=compiled)
    v[:, :, :200] = math.nan
    assert torch.equal(compiled(q, k, v, document)[:, :, 512:], got[:, :, 512:])


def within_documents(q, k, v, document):
    query, key = positions(q, k)
    seen = (document[:, None, :, None] == document[:, None, None]) & (key <= query + 90)
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


@slow
@pytest.mark.parametrize(("batch", "heads", "width"), [(2, 3, 16), (1, 1, 80)])
def test_documents_of_any_length_in_any_order(make, device, target, batch, heads, width):
    """There are more jobs than blocks, so the longest are taken first."""
    heads *= 24 if target == "cuda" else 1
    chance = torch.linspace(0, 0.2, 1100, device=device) ** 2
    starts = torch.rand(batch, 1100, device=device) < chance
    document = (starts.cumsum(1) * 7 % 11) << 33
    q, k, v = (make(batch, n, 1100, width) for n in (heads, 1, 1))
    check(within_documents, q, k, v, document)


@slow
def test_rows_that_share_keys_skip_different_tiles(make):
    q, k, v = (make(1, 1, n, 40) for n in (1600, 800, 800))
    check(windowed, q, k, v, make(1).abs() / 8)


@slow
def test_lengths_and_documents_take_few_variants(make, device, target):
    compiled, before, seeded = sf.jit(packed), sf.stats(), random.Random(0)
    for _ in range(12 if target == "cuda-emulated" else 500):
        tokens = seeded.randint(2, 4000 if target == "cuda" else 400)
        document = (torch.rand(tokens, device=device) < 0.03).cumsum(0)
        args = *(make(1, 2, tokens, 32) for _ in range(3)), document
        wanted = packed(*(x.float() for x in args[:3]), document)
        torch.testing.assert_close(compiled(*args).float(), wanted, rtol=3e-2, atol=3e-2)
    assert sf.stats()["traces"] - before["traces"] == 1
    assert sf.stats()["builds"] - before["builds"] <= 6


def paged(q, keys, values, table, lengths):
    k, v = keys[table].flatten(1, 2).transpose(1, 2), values[table].transpose(1, 2).flatten(2, 3)
    return cached(q, k, v, lengths)


@slow
def test_a_paged_cache_is_read_in_place(make, device):
    compiled, lengths = sf.jit(paged), torch.tensor([500, 3, 90], device=device)
    for rows, pages in (16, 35), (5, 30), (256, 2), (24, 9):
        table = torch.randint(-1, 40, (3, pages), device=device)
        args = make(3, 4, 2, 32), make(40, rows, 2, 32), make(40, 2, rows, 32), table, lengths
        check(paged, *args, compiled=compiled)
        check(paged, args[0][:, :, :1], *args[1:], compiled=compiled)
    for report in compiled.explain(*args), sf.explain(paged, *args):
        assert sum(kernel.bytes_written for kernel in report.kernels) < args[1][0].nbytes * pages
    if device == "cpu":
        table[1, -1] = 40
        with pytest.raises(sf.OutOfRangeError):
            compiled(*args)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@slow
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "width", "value_width"),
    [(7, 45, 300, 128, 128), (2, 150, 290, 256, 256), (4, 70, 300, 192, 128), (1, 33, 20, 36, 7),
     (2, 300, 300, 80, 160), (2, 3, 9, 256, 200), (3, 5, 0, 16, 16), (3, 0, 5, 16, 16)],
)  # fmt: skip
def test_widths_and_groups(make, heads, queries, keys, width, value_width):
    args = make(2, heads, queries, width), make(2, 1, keys, width), make(2, 1, keys, value_width)
    check(causal, *args, use_libraries=False)


@slow
def test_later_calls_with_any_width_and_alignment(make):
    compiled = sf.jit(causal, use_libraries=False)
    for width, start in (16, 0), (16, 1), (300, 0), (13, 0):
        args = [make(2 * 2 * 37 * width + start)[start:].view(2, 2, 37, width) for _ in range(3)]
        check(causal, *args, compiled=compiled)


@slow
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_a_result_that_is_returned_is_not_copied(make, target, order):
    if target != "cuda":
        pytest.skip("elsewhere eager's layout does not follow the queries")
    args = [make(2, 40, 40, 32).permute(order) for _ in range(3)]
    compiled = sf.jit(causal)
    assert check(causal, *args, compiled=compiled).stride() == causal(*args).stride()
    assert len(compiled.explain(*args).steps) == 1


@slow
def test_nothing_is_built_after_precompiling(make, device):
    compiled, lengths = sf.jit(cached), torch.tensor([5, 280], device=device)
    args = make(2, 4, 1, 32), make(2, 2, 300, 32), make(2, 2, 300, 32)
    for x in args:
        sf.mark_static(x, 3)
    compiled.precompile(*args, lengths)
    before = sf.stats()["builds"]
    check(cached, make(2, 4, 70, 32), *args[1:], lengths, compiled=compiled)
    check(cached, make(769)[1:].view(2, 4, 3, 32), *args[1:], lengths, compiled=compiled)
    assert sf.stats()["builds"] == before


def masked_by(fill):
    def attend(q, k, v, seen):
        return (q @ k.mT).float().masked_fill(~seen, fill).softmax(-1).to(v.dtype) @ v

    return attend


@slow
@pytest.mark.parametrize("fill", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_a_query_that_sees_nothing_gets_what_eager_gives(make, device, fill):
    seen = torch.rand(2, 1, 70, 200, device=device) < 0.5
    seen[0, :, 3], seen[1, :, :, :130] = False, False
    check(masked_by(fill), make(2, 2, 70, 16), make(2, 2, 200, 16), make(2, 2, 200, 16), seen)


@slow
@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_weights_that_are_masked_again_after_the_softmax(make, device, fill):
    def attend(q, k, v, lengths):
        hidden = positions(q, k)[1] >= lengths[:, None, None, None]
        return (q @ k.mT / 4).masked_fill(hidden, fill).softmax(-1).masked_fill(hidden, 0) @ v

    q, k, v = (make(3, 2, n, 16) for n in (70, 200, 200))
    assert not check(attend, q, k, v, torch.tensor([0, 77, 200], device=device))[0].any()


@slow
def test_keys_are_not_copied_for_an_einsum(make):
    def attend(q, k, v):
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).softmax(-1)
        return torch.einsum("bhqk,bkhd->bhqd", weights, v)

    args, compiled = [make(2, 70, 3, 16) for _ in range(3)], sf.jit(attend)
    check(attend, *args, compiled=compiled)
    assert len(compiled.explain(*args).steps) == 1


@slow
@pytest.mark.parametrize("adds", [False, True])
def test_faint_tiles_are_skipped_only_by_rows_that_see_something(make, device, adds):
    def attend(q, k, v, starts):
        query, key = positions(q, k)
        scores, hidden = (q @ k.mT).float(), (key > query) | (key < starts[:, None, None])
        least = torch.finfo(torch.float32).min
        scores = (
            scores + torch.where(hidden, least, 0) if adds else scores.masked_fill(hidden, -1e9)
        )
        return scores.softmax(-1).to(v.dtype) @ v

    q, k, v = (make(2, 700, 16) for _ in range(3))
    starts, compiled = torch.tensor([0, 200], device=device), sf.jit(attend)
    got = check(attend, q, k, v, starts, compiled=compiled)
    v[:, 640:] = math.nan
    assert torch.equal(compiled(q, k, v, starts)[0, 128:512], got[0, 128:512])


def repeated(q, k, v, padding):
    """As in transformers."""
    k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
    query, key = positions(q, k)
    seen = (key <= query + (k.shape[-2] - q.shape[-2])) & padding[:, None, None, :].bool()
    return F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)


def looked_up(q, k, v, padding):
    """transformers indexes its tables by positions, and gives a view of the mask."""
    batch = torch.arange(q.shape[0], device=q.device)[:, None, None, None]
    query, key = (x[None, None] for x in positions(q, k))
    document = (padding == 0).cumsum(-1) // 9
    seen = (key[..., None, :] != query) & (document[batch, key] >= document[batch, query])
    mask = seen.expand(-1, q.shape[1], -1, -1)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def joined(q, k, v, _padding):
    return causal(q, k, v).transpose(1, 2).flatten(2)


def grouped(q, k, v, padding):
    scores = q.unflatten(1, (2, 3)) @ k[:, :, None].mT / math.sqrt(32)
    bias = torch.where(padding > 0, 0.0, -math.inf).to(q.dtype)
    return (scores + bias[:, None, None, None]).softmax(-1) @ v[:, :, None]


def with_keys_across(q, k, v, padding):
    weights = torch.einsum("hqd,hdk->hqk", q[0, :2], k[0].mT.contiguous()) * -0.2
    return torch.bmm(weights.softmax(-1), v[0])


@slow
@pytest.mark.parametrize("front", ["jit", "compile"])
@pytest.mark.parametrize("function", [repeated, looked_up, joined, grouped, with_keys_across])
def test_ways_of_writing_it(make, device, function, front):
    padding = (torch.arange(150, device=device) >= torch.tensor([[0], [70]], device=device)).long()
    args = make(2, 6, 20, 32), make(2, 2, 150, 32), make(2, 2, 150, 32), padding
    if front == "jit":
        check(function, *args)
        return
    torch.compiler.reset()
    got = torch.compile(function, backend="shapefuse", dynamic=True)(*args)
    torch.testing.assert_close(got, function(*args), rtol=3e-2, atol=3e-2)
    assert "library call" not in str(sf.explain(function, *args))


@slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(make, device):
    document, slopes = torch.arange(150, device=device) // 40, make(4).float().abs() / 16

    def is_seen(_batch, _head, query, key):
        return (query > key) & (document[query] == document[key])

    def change(score, _batch, head, query, key):
        return 20 * torch.tanh(score / 20) - slopes[head] * (query - key)

    blocks = create_block_mask(is_seen, None, None, 150, 150, device=device)

    def attend(q, k, v):
        return flex_attention(q, k, v, change, blocks, enable_gqa=True)

    args = make(2, 150, 4, 32).transpose(1, 2), make(2, 2, 150, 32), make(2, 2, 150, 32)
    torch.compiler.reset()
    got, wanted = torch.compile(attend, backend="shapefuse")(*args), attend(*args)
    tolerance = 1e-5 if got.dtype == torch.float32 else 1.6e-2
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, check_stride=True)
    report = sf.explain(attend, *args)
    assert "library call" not in str(report)
    assert sum(kernel.bytes_written for kernel in report.kernels) < 2 * got.nbytes


def test_weights_that_are_returned_stay_in_memory(make):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    report = sf.jit(attend).explain(*(make(2, 9, 16) for _ in range(3)))
    assert "attention" not in [kernel.name for kernel in report.kernels]


def with_sinks(q, k, v, sinks):
    """As in gpt-oss."""
    query, key = positions(q, k)
    scores = q @ k.mT / 4 + torch.where(key < query, 0, torch.finfo(torch.bfloat16).min).to(q.dtype)
    joined = torch.cat([scores, sinks.view(-1, 1, 1).expand(*q.shape[:-1], 1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def with_a_biased_matmul(q, k, v, slopes):
    """As in BLOOM."""
    bias = (slopes[:, None, None] * positions(q, k)[1] / 64).repeat(q.shape[0], 1, 1)
    scores = bias.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.25)
    weights = scores.view(*q.shape[:-1], k.shape[-2]).softmax(-1)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1))


def by_buckets(q, k, v, table):
    """As in T5."""
    query, key = positions(q, k)
    ahead = key - (query + k.shape[-2] - q.shape[-2])
    bucket = (ahead > 0) * 8 + (ahead.abs().float().log1p() * 1.7).long().clamp(max=7)
    return F.scaled_dot_product_attention(
        q, k, v, F.embedding(bucket, table).permute(2, 0, 1)[None]
    )


def by_distance(q, k, v, table):
    query, key = positions(q, k)
    bias = table.T[:, (query - key).clamp(-8, 7)] - (query - key).abs().float().log1p().to(q.dtype)
    return (q @ k.mT * 0.2 + bias).masked_fill(key > query + 9, -math.inf).softmax(-1) @ v


def by_sum(q, k, v, table):
    query, key = positions(q, k)
    return (q @ k.mT * 0.2 + table.T[:, (query + key) % 16]).softmax(-1) @ v


@pytest.mark.parametrize(
    "function",
    [pytest.param(by_buckets, marks=slow), by_distance, pytest.param(by_sum, marks=slow)],
)
def test_a_bias_by_distance_is_never_a_whole_matrix(make, function):
    compiled = sf.jit(function, use_libraries=False)
    for queries, keys in (150, 200), (200, 67), (2, 70), (0, 5):
        args = make(2, 3, queries, 16), make(2, 3, keys, 16), make(2, 3, keys, 16), make(16, 3)
        if not queries:
            assert not compiled(*args).numel()
            continue
        check(function, *args, compiled=compiled)
        written = max(kernel.bytes_written for kernel in compiled.explain(*args).kernels)
        assert function is by_sum or written <= max(args[0].nbytes, 4 * 3 * (queries + keys))


def with_gated_heads(q, k, v, gates):
    return (q @ k.mT / 4).softmax(-1) * gates[:, None, None] @ v


@pytest.mark.parametrize(
    "function",
    [with_sinks, *(pytest.param(f, marks=slow) for f in (with_a_biased_matmul, with_gated_heads))],
)
def test_work_around_the_softmax(make, function):
    args, compiled = [make(2, 4, 110, 16) for _ in range(3)], sf.jit(function)
    check(function, *args, make(4), compiled=compiled)
    if function is with_sinks:
        sinks = torch.tensor([200, -200, math.nan, math.inf]).to(args[0])
        check(function, *args, sinks, compiled=compiled)


@slow
@pytest.mark.parametrize(("queries", "keys"), [(3, 1100), (60, 600)])
def test_work_around_the_softmax_with_split_keys(make, queries, keys):
    def attend(q, k, v, sinks, gates):
        joined = torch.cat([q @ k.mT / 4, sinks.view(-1, 1, 1).expand(*q.shape[:-1], 1)], -1)
        return joined.softmax(-1)[..., :-1] * gates @ v

    q, k, v = (make(1, 1, n, 16) for n in (queries, keys, keys))
    check(attend, q, k, v * 8, make(1) + 7, make(keys))


@slow
def test_dropout_draws_what_it_draws_when_the_weights_are_stored(make):
    def attend(q, k, v):
        weights = F.dropout((q @ k.mT / 4).softmax(-1), 0.5)
        return weights @ v, weights

    args, outputs = [make(1, 2, 103, 16) for _ in range(3)], []
    for compiled in sf.jit(attend), sf.jit(lambda *args: attend(*args)[:1]):
        compiled(*args)
        torch.manual_seed(1)
        outputs.append(compiled(*args)[0])
    tolerance = 1e-5 if args[0].dtype == torch.float32 else 1.6e-2
    torch.testing.assert_close(*outputs, rtol=tolerance, atol=tolerance)
    assert "attention" in [kernel.name for kernel in compiled.explain(*args).kernels]


@pytest.mark.parametrize("rise", [pytest.param(0.1, marks=slow), 30])
def test_scores_that_leap_or_climb_along_the_keys(make, rise):
    """Tiles are weighed against the largest score of an earlier one."""

    def attend(q, k, v, bias):
        return ((q @ k.mT).float() / 4 + bias).softmax(-1).to(v.dtype) @ v

    q, k, v = (make(6, n, 16) for n in (20, 330, 330))
    key = torch.arange(330, device=q.device)
    bias = torch.stack([key, key // 140 * 5, (key == 200) * 0.4]).mul(rise)[:, None].float()
    check(attend, q, k, v, torch.cat([bias, bias.flip(-1)]))


@slow
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (2, 1100), (9, 1100)])
def test_a_faint_key_counts_where_the_others_are_fainter(make, device, queries, keys):
    def attend(q, k, v, drop):
        is_late = positions(q, k)[1] > 100
        scores = (q @ k.mT).float().masked_fill(is_late, -1e9) - drop * ~is_late
        return scores.softmax(-1).to(v.dtype) @ v

    args = [make(2, n, 16) for n in (queries, keys, keys)]
    check(attend, *args, torch.tensor([3, 1e30], device=device).view(2, 1, 1))


@slow
@pytest.mark.parametrize(("queries", "keys"), [(70, 300), (2, 1100), (9, 1100)])
def test_a_faint_key_counts_where_the_products_are_fainter(make, queries, keys):
    def attend(q, k, v):
        return (q @ k.mT).masked_fill(positions(q, k)[1] > 100, -(2.0**30)).softmax(-1) @ v

    q, k, v = (make(1, n, 16) for n in (queries, keys, keys))
    q[..., 0], k[..., 0] = 0, 1
    q[0, 1, 0] = -(2.0**34)
    check(attend, q, k, v + 1)


@slow
def test_a_large_product_outweighs_a_finite_bias(make):
    def attend(q, k, v):
        scores = (q @ k.mT).float() + torch.where(positions(q, k)[1] > 100, -1e9, 0)
        return scores.softmax(-1).to(v.dtype) @ v

    q, k, v = (make(2, 300, 16) for _ in range(3))
    q[..., 0], k[:, 280, 0] = 1, 2.0**34
    check(attend, q, k, v)


@slow
def test_a_boolean_mask_is_recovered_from_the_bias_for_cudnn(make, device, target):
    """Without a GPU, PyTorch is made to take attention apart as it does on one."""

    def as_for_cudnn(q, k, v, mask):
        bias = torch.where(mask, 0.0, torch.scalar_tensor(-65504.0, dtype=q.dtype))
        return torch._scaled_dot_product_cudnn_attention(q, k, v, bias, False)[0]

    op = torch.ops.aten.scaled_dot_product_attention.default
    q, k, v = (make(1, 2, 400, 16) for _ in range(3))
    document = torch.arange(400, device=device) // 50
    wanted = packed(q, k, v, document)
    v[:, :, :64] = math.nan
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        if target != "cuda":
            patch.setattr(op, "_dispatch_cache", {})
            patch.setitem(op.py_kernels, torch.DispatchKey.CompositeImplicitAutograd, as_for_cudnn)
        got = torch.compile(packed, backend="shapefuse")(q, k, v, document)
    torch.testing.assert_close(got[:, :, 256:], wanted[:, :, 256:], rtol=3e-2, atol=3e-2)
