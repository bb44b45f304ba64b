"""Generated matmuls, with the work that they take in."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import shapefuse as sf

GENERATED = {"use_libraries": False}


def rope(y, cos, sin):
    low, high = y.unflatten(-1, (-1, 16)).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def stacked_gate(x, w, bias):
    gate, up = F.linear(x, w, bias).chunk(2, -1)
    return F.silu(gate) * up


def kept(x, w):
    y = F.linear(x, w)
    return y, y.relu()


def with_column_sums(x, w, other):
    y = F.linear(x, w) * other
    return y, y.sum(0)


def loss(x, w, targets):
    return F.cross_entropy(F.linear(x, w).tanh(), targets, reduction="none")


# The function, its operands' shapes in m, n, k and h = n / 16, and how many steps it takes.
PROGRAMS = {
    "plain": (F.linear, "mk nk", 1),
    "transposed": (lambda x, w: x.T @ w, "km kn", 1),
    "batched": (lambda x, w: (x @ w).sigmoid(), "3mk 3kn", 1),
    "bias_gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), "2mk nk n", 1),
    "residual": (lambda x, w, r, s: r + F.linear(x, w) * s, "mk nk mn m1", 1),
    "stored_across": (lambda x, w: (F.linear(x, w) + 1).T.contiguous(), "mk nk", 1),
    "gate": (lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b), "mk nk nk", 1),
    "stacked_gate": (stacked_gate, "mk nk n", 1),
    "low_rank": (lambda x, w, d, u: F.linear(x, w) - 2 * F.linear(x @ d, u), "mk nk k4 n4", 2),
    "rope": (lambda x, w, c, s: rope(F.linear(x, w), c, s), "mk nk m18 m18", 1),
    "first_columns": (lambda x, w: F.linear(x, w)[:, :9].exp(), "mk nk", 1),
    "kept": (kept, "mk nk", 1),
    "row_max": (lambda x, w: F.linear(x, w).amax(-1), "mk nk", 1),
    "batched_variance": (lambda x, w: (x @ w).var(-1), "3mk 3kn", 1),
    "log_sum_exp": (lambda x, w: F.linear(x, w).logsumexp(-1), "mk nk", 1),
    "column_sums": (with_column_sums, "mk nk mn", 1),
    "loss": (loss, "mk nk t", 1),
    # These read elements of other tiles.
    "softmax": (lambda x, w: F.linear(x, w).softmax(-1), "mk nk", 2),
    "rolled": (lambda x, w: (y := F.linear(x, w))[1:] - y[:-1], "mk nk", 2),
    "neighbours": (lambda x, w: (y := F.linear(x, w))[:, 1:] - y[:, :-1], "mk nk", 2),
    "spread": (lambda x, w, s: F.linear(x, w) * s, "mk nk 2mn", 2),
    "sum_of_heads": (lambda x, w: F.linear(x, w).unflatten(1, (-1, 16)).sum(2), "mk nk", 2),
}
FEW_ROWS = PROGRAMS | {
    "batched_across": (lambda x, w: (x @ w.mT).sigmoid(), "3mk 3nk", 1),
    "low_rank8": (lambda x, w, d, u: F.linear(x, w) + 2 * F.linear(x @ d, u), "mk nk k8 n8", 2),
}


def operands_of(shapes, sizes, dtype, device):
    generator = torch.Generator().manual_seed(0)
    made = []
    for word in shapes.split():
        if word == "t":
            made.append(torch.randint(sizes["n"], (sizes["m"],), generator=generator))
            continue
        shape = [sizes.get(letter) or int(letter) for letter in word]
        scale = sizes["k"] ** -0.25 if "k" in word else 1
        made.append((torch.randn(shape, generator=generator) * scale).to(dtype))
    return [x.to(device) for x in made]


def assert_as_close_as_eager(got, function, operands):
    exact = function(*(x.double() if x.is_floating_point() else x for x in operands))
    eager = function(*operands)
    for ours, theirs, wanted in zip(*map(tree_leaves, (got, eager, exact)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        noise = torch.finfo(ours.dtype).eps * wanted.abs().max()
        assert (ours - wanted).abs().max() <= 2 * (theirs - wanted).abs().max() + 4 * noise


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_matmul_takes_in_what_follows(name, device):
    function, shapes, steps = PROGRAMS[name]
    compiled = sf.jit(function, **GENERATED)
    for m, n, k in (67, 144, 40), (131, 80, 24):
        operands = operands_of(shapes, {"m": m, "n": n, "k": k}, torch.float32, device)
        assert_as_close_as_eager(compiled(*operands), function, operands)
    assert len(sf.explain(compiled, *operands).steps) == steps


@pytest.mark.parametrize("name", ["bias_gelu", "gate", "rope", "loss", "column_sums"])
def test_halves_with_many_tiles_and_with_one_row(name, device):
    function, shapes, _ = PROGRAMS[name]
    compiled = sf.jit(function, **GENERATED)
    for m, n, k in (5, 2208, 8), (1, 2208, 8):
        operands = operands_of(shapes, {"m": m, "n": n, "k": k}, torch.bfloat16, device)
        assert_as_close_as_eager(compiled(*operands), function, operands)


@pytest.mark.parametrize("name", ["batched_variance", "loss"])
def test_rows_that_fit_one_tile_need_no_second_launch(name, device):
    function, shapes, _ = PROGRAMS[name]
    compiled = sf.jit(function, **GENERATED)
    operands = operands_of(shapes, {"m": 150, "n": 40, "k": 24}, torch.bfloat16, device)
    assert_as_close_as_eager(compiled(*operands), function, operands)
    kernels = sf.explain(compiled, *operands).kernels
    assert "tiles of" in kernels[0].variant
    assert len(kernels) == (1 if "wgmma" in kernels[0].variant else 2)


def test_tanh_keeps_its_bound_and_its_bits_beside_any_neighbours(device):
    compiled = sf.jit(lambda x, w: F.linear(x, w).tanh(), **GENERATED)
    rising = torch.cat([torch.logspace(-40, -1, 2048), torch.linspace(0.1, 12, 6144)])
    x = torch.cat([rising, -rising]).to(device).view(-1, 64)
    identity = torch.eye(64, device=device)
    got = compiled(x, identity)
    exact = x.double().tanh()
    ulp = torch.nextafter(got.abs(), got.new_tensor(2)) - got.abs()
    assert ((got - exact).abs() <= 4 * ulp.double()).all()
    assert torch.equal(compiled(x.view(64, -1).T.contiguous(), identity), got.view(64, -1).T)


@pytest.mark.parametrize("m, n, k", [(0, 4, 4), (4, 0, 4), (4, 4, 0), (1, 1, 1)])
def test_empty_products(m, n, k, device):
    def layer(x, w, bias):
        return F.linear(x, w, bias).exp()

    operands = [torch.randn(shape, device=device) for shape in ((m, k), (n, k), (n,))]
    torch.testing.assert_close(sf.jit(layer, **GENERATED)(*operands), layer(*operands))


def test_an_epilogue_does_not_overwrite_what_its_matmul_still_reads(device):
    def step(x, w):
        x.add_(x @ w)

    x, w = operands_of("mk kk", {"m": 70, "k": 200}, torch.float32, device)
    wanted = x + x @ w
    sf.jit(step, **GENERATED)(x, w)
    torch.testing.assert_close(x, wanted, atol=1e-4, rtol=1e-4)


def test_a_pick_outside_the_row_is_refused():
    x, w = operands_of("mk nk", {"m": 3, "n": 70, "k": 8}, torch.float32, "cpu")
    with pytest.raises(IndexError, match="70"):
        sf.jit(loss, **GENERATED)(x, w, torch.tensor([0, 70, 1]))


def test_explain_says_what_was_chosen_and_why(monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_MAIN_LOOPS", "none")
    function, shapes, _ = PROGRAMS["bias_gelu"]
    operands = operands_of(shapes, {"m": 67, "n": 144, "k": 40}, torch.float32, "cpu")
    left = sf.explain(sf.jit(function), *operands).steps[0]
    assert left.kind == "call"
    assert left.choice == "left to the library: the library is faster at this shape"
    (fused,) = sf.explain(sf.jit(function, **GENERATED), *operands).steps
    assert fused.choice == "generated with its epilogue: there is no library"
    assert "general main loop" in fused.kernels[0].variant


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
@pytest.mark.parametrize(
    "name", ["bias_gelu", "batched_across", "stacked_gate", "low_rank8", "rope", "loss"]
)
def test_a_few_rows_stream_the_weights(name, device):
    function, shapes, _ = FEW_ROWS[name]
    compiled = sf.jit(function, **GENERATED)
    for m, n, k in (3, 144, 40), (7, 80, 1096):
        operands = operands_of(shapes, {"m": m, "n": n, "k": k}, torch.bfloat16, device)
        assert_as_close_as_eager(compiled(*operands), function, operands)
        assert "skinny" in sf.explain(compiled, *operands).steps[-1].kernels[0].variant
