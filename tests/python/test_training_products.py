"""Matmuls in backward passes: their epilogues, and losses that keep no logits."""

import pytest
import torch
import torch.nn.functional as F
from test_epilogues import GENERATED, assert_as_close_as_eager, operands_of

import shapefuse as sf
from shapefuse._explain import report_on

WORDS = 17001
front_ends = pytest.mark.parametrize("front_end", [sf.jit, sf.compile])


def with_gradients(function):
    def step(*operands):
        operands = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
        y = function(*operands)
        wanted = [x for x in operands if x.requires_grad]
        return y.detach(), torch.autograd.grad(y, wanted, torch.ones_like(y))

    return step


def steps_of(function, compiled, operands):
    """Those of both passes, after a check of their results."""
    assert_as_close_as_eager(
        with_gradients(compiled)(*operands), with_gradients(function), operands
    )
    return report_on(with_gradients(compiled), "step", operands, {}).steps


def mlp(x, w, bias, v):
    return F.linear(F.gelu(F.linear(x, w, bias)), v) + x


def gated(x, w, u, v):
    return F.linear(F.silu(F.linear(x, w)) * F.linear(x, u), v)


@pytest.mark.slow
@pytest.mark.parametrize(
    "front_end, layer, shapes, products, others",
    [
        (sf.compile, mlp, "2mk nk n kn", 6, 0),
        (sf.compile, gated, "2mk nk nk kn", 7, 0),
        # sf.jit computes the activation again, and takes a gradient of any strides.
        (sf.jit, mlp, "2mk nk n kn", 6, 2),
        (sf.jit, gated, "2mk nk nk kn", 8, 2),
    ],
)
def test_backward_products_take_in_what_follows(front_end, layer, shapes, products, others):
    operands = operands_of(shapes, {"m": 20, "n": 64, "k": 32}, torch.bfloat16, "cpu")
    steps = steps_of(layer, front_end(layer, **GENERATED), operands)
    assert (sum(bool(step.choice) for step in steps), len(steps)) == (products, products + others)


def cross_entropy(x, w, bias, targets):
    return F.cross_entropy(F.linear(x, w, bias), targets)


def capped(x, w, bias, targets):
    logits = 30 * torch.tanh(F.linear(x[None], w).float() / 30) + bias
    return F.cross_entropy(logits[0], targets, reduction="none")


def shifted(x, w, bias, targets):
    logits = F.linear(torch.stack([x, -x]), w, bias)[:, :-1].contiguous()
    return F.cross_entropy(logits.flatten(0, 1), targets[1:].repeat(2))


def with_frozen_head(x, w, bias, targets):
    return cross_entropy(x, w.detach(), bias.detach(), targets) + (w[0] + bias[0]).sum()


def loss_operands(tokens, device="cpu"):
    return operands_of("mk nk n t", {"m": tokens, "n": WORDS, "k": 8}, torch.bfloat16, device)


def largest_saved(compiled, operands):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        with_gradients(compiled)(*operands)
    return max(x.numel() for x in saved)


@front_ends
@pytest.mark.parametrize(
    "loss",
    [
        cross_entropy,
        *(pytest.param(f, marks=pytest.mark.slow) for f in (capped, shifted, with_frozen_head)),
    ],
)
def test_a_loss_keeps_no_logits(front_end, loss):
    compiled = front_end(loss, **GENERATED)
    for tokens in 100, 81:
        operands = loss_operands(tokens)
        steps = steps_of(loss, compiled, operands)
        written = [kernel.bytes_written for step in steps for kernel in step.kernels]
        # Rows with gaps between them make no tiles, so that forward stores its logits for a while.
        assert sum(each > 2 * tokens * WORDS / 3 for each in written) == (loss is shifted)
        assert largest_saved(compiled, operands) == 8 * WORDS


@pytest.mark.slow
@front_ends
def test_logits_that_are_returned_are_not_computed_again(front_end):
    def loss(x, w, bias, targets):
        logits = F.linear(x, w, bias)
        return torch.cat([F.cross_entropy(logits, targets)[None], logits.sum(0)]), logits

    x, *rest = loss_operands(20)
    compiled = front_end(loss)
    report = report_on(
        lambda x: compiled(x, *rest)[0].sum().backward(), "step", [x.requires_grad_()], {}
    )
    assert sum(bool(step.choice) for step in report.steps) == 2


def test_an_outer_product_is_pointwise_work():
    def angles(frequencies, positions):
        return (frequencies[None, :, None] @ positions[:, None, :]).cos()

    operands = torch.randn(8), torch.randn(1, 5)
    for front_end in sf.jit, sf.compile:
        (step,) = sf.explain(front_end(angles), *operands).steps
        assert not step.choice
        torch.testing.assert_close(front_end(angles)(*operands), angles(*operands))


def normed_and_gated(x, gain, w, u, v):
    return gated(x * torch.rsqrt(x.square().mean(-1, keepdim=True)) * gain, w, u, v)


def test_what_only_a_weight_s_gradient_needs_is_not_saved():
    operands = operands_of("2mk k nk nk kn", {"m": 20, "n": 64, "k": 32}, torch.float32, "cpu")
    compiled, saved = torch.compile(normed_and_gated, backend="shapefuse", dynamic=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        got = with_gradients(compiled)(*operands)
    torch.testing.assert_close(got, with_gradients(normed_and_gated)(*operands), atol=1e-4, rtol=0)
    by_token = [x.shape[-1] for x in saved if x.numel() == 40 * x.shape[-1] > 40]
    assert sorted(by_token) == [32, 64, 64]


def test_logits_make_room_for_their_gradient_unless_they_are_held():
    def loss(x, w, targets):
        logits = F.linear(x, w)
        return F.cross_entropy(logits, targets), logits

    x, w, targets = operands_of("mk nk t", {"m": 9, "n": 1 << 14, "k": 8}, torch.float32, "cpu")
    leaves = [x.requires_grad_(), w.requires_grad_()]
    eager_loss, eager_logits = loss(x, w, targets)
    expected = torch.autograd.grad(eager_loss, leaves)
    compiled = torch.compile(loss, backend="shapefuse", dynamic=False)

    def allocations(total, **options):
        with torch.profiler.profile(profile_memory=True) as profile:
            got = torch.autograd.grad(total, leaves, **options)
        torch.testing.assert_close(got, expected)
        events = profile.profiler.kineto_results.events()
        large = [each for each in events if each.nbytes() >= eager_logits.nbytes]
        return len(large) - 1  # PyTorch makes zeros for the gradient of the result

    total, logits = compiled(x, w, targets)
    assert allocations(total) == 1
    torch.testing.assert_close(logits, eager_logits)
    total, logits = compiled(x, w, targets)
    row = logits[3].detach()
    del logits
    assert allocations(total) == 1
    torch.testing.assert_close(row, eager_logits[3])
    total = compiled(x, w, targets)[0]
    assert [allocations(total, retain_graph=True), allocations(total)] == [1, 0]

    def from_storage(saved):
        return torch.empty(0, dtype=saved[0]).set_(*saved[1:])

    for pack, unpack in [
        (lambda x: x.detach().numpy(), torch.from_numpy),
        (lambda x: (x.dtype, x.untyped_storage(), 0, x.shape, x.stride()), from_storage),
    ]:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            total = compiled(x, w, targets)[0]
        assert allocations(total, retain_graph=True) == 1


@pytest.mark.slow
def test_a_vocabulary_s_gradient_waits_until_the_activations_have_made_room():
    def loss(x, w, u, v, head, targets):
        logits = F.linear(gated(x, w, u, v), head)
        return F.cross_entropy(logits, targets), logits[0].detach().clone()

    sizes = {"m": 600, "n": 1 << 11, "k": 128, "v": 1 << 14}
    *leaves, targets = operands_of("mk nk nk kn vk t", sizes, torch.float32, "cpu")
    leaves = [x.requires_grad_() for x in leaves]
    expected = torch.autograd.grad(loss(*leaves, targets)[0], leaves)
    compiled = torch.compile(loss, backend="shapefuse", dynamic=False)
    for retains in False, True:
        total = compiled(*leaves, targets)[0]
        report = report_on(
            lambda y=total, retains=retains: torch.testing.assert_close(
                torch.autograd.grad(y, leaves, retain_graph=retains), expected
            ),
            "step",
            [],
            {},
        )
        written = [sum(kernel.bytes_written for kernel in step.kernels) for step in report.steps]
        assert written.index(leaves[-1].nbytes) > written.index(3 * 600 * 4 << 11)


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_a_large_embedding_s_gradient_has_no_wide_copy(device):
    def embed(table, ids):
        return F.embedding(ids, table, padding_idx=3) * 2

    table = torch.zeros(1 << 13, 1 << 10, dtype=torch.bfloat16, device=device)
    compiled = with_gradients(torch.compile(embed, backend="shapefuse", dynamic=False))
    ids = torch.tensor([[8191, 3, 0], [77, 8191, 8191]], device=device)
    torch.testing.assert_close(compiled(table, ids), with_gradients(embed)(table, ids))
    steps = report_on(compiled, "step", (table, ids), {}).steps
    assert (
        sum(kernel.bytes_written for step in steps for kernel in step.kernels) < 1.1 * table.nbytes
    )
