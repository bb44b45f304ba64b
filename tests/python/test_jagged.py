"""Work along the ragged axis of jagged tensors, against each sequence by itself."""

import pytest
import torch
import torch.nn.functional as F

import shapefuse as sf

slow = pytest.mark.slow


def attend(x, is_causal=False):
    q = x.transpose(1, 2)
    return F.scaled_dot_product_attention(q, q.sin(), q, is_causal=is_causal).transpose(1, 2)


FUNCTIONS = {
    "attention": attend,
    "causal": lambda x: attend(x, is_causal=True),
    "sum": lambda x: x.sum(1),
    "mean": lambda x: torch.mean(x, dim=[-3], keepdim=True),
    "softmax": lambda x: F.softmax(x * 3, dim=1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "causal" else slow) for name in FUNCTIONS]
)
def test_any_lengths_share_a_trace_and_are_not_padded(name):
    function = FUNCTIONS[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    compiled, before = (
        torch.compile(function, backend="shapefuse", dynamic=True, fullgraph=True),
        sf.stats(),
    )
    for lengths in [5, 1, 35, 7, 2], [150, 0, 3]:
        values = torch.randn(sum(lengths), 4, 8, requires_grad=True)
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        x = torch.nested.nested_tensor_from_jagged(values, offsets)
        got = compiled(x)
        parts = [function(part[None].double()) for part in values.split(lengths)]
        assert not got.is_nested or got.shape == x.shape
        got, wanted = (
            (got.values(), torch.cat(parts, 1)[0]) if got.is_nested else (got, torch.cat(parts))
        )
        seed = torch.randn_like(got)
        found, exact = (torch.autograd.grad(y, values, seed.to(y))[0] for y in (got, wanted))
        torch.testing.assert_close((got, found), (wanted.float(), exact), equal_nan=True)
    after = sf.stats()
    assert after["traces"] - before["traces"] == 2  # one for each pass
    assert after["fallbacks"] == before["fallbacks"]


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ["attention", "causal"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_gpu_skips_the_other_sequences(name, trains, device):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    function, lengths = FUNCTIONS[name], [256, 0, 1, 700, 45]  # NaN spreads within a tile
    torch.compiler.reset()
    values = torch.randn(sum(lengths), 4, 64, device=device).bfloat16()
    values[:100] = torch.nan
    values.requires_grad_(trains)
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0)
    compiled = torch.compile(function, backend="shapefuse", dynamic=True, fullgraph=True)
    got = compiled(torch.nested.nested_tensor_from_jagged(values, offsets)).values()
    wanted = torch.cat([function(part[None].double()) for part in values.split(lengths)], 1)[0]
    torch.testing.assert_close(got[384:].double(), wanted[384:], rtol=2e-2, atol=2e-2)
    if trains:
        seed = torch.randn_like(got)
        found, exact = (torch.autograd.grad(y, values, seed.to(y))[0] for y in (got, wanted))
        torch.testing.assert_close(found[384:], exact[384:], rtol=3e-2, atol=6e-2)
