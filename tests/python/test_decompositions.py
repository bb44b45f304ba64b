"""The functions that PyTorch's own traces or decompositions get wrong, through each front end."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compiled, fresh_compiler, with_gradients  # noqa: F401
from jit_targets import traced_or_on_gpu

import shapefuse as sf

aten = torch.ops.aten

pytestmark = [traced_or_on_gpu, pytest.mark.parametrize("front", [sf.jit, sf.compile, compiled])]


def assert_as_eager(front, fn, calls, device):
    fast = front(fn)
    for args in calls:
        args = [torch.as_tensor(x, device=device) for x in args]
        args = [x.requires_grad_(x.is_floating_point()) for x in args]
        assert_same(with_gradients(fast, args), with_gradients(fn, args))


def test_the_padding_after_labels_is_no_label(front, device):
    def fn(x, labels):
        loss = F.multilabel_margin_loss
        return loss(x, labels), loss(x, labels, reduction="none"), loss(x, labels, reduction="sum")

    batch = torch.randn(3, 4), [[2, -1, 1, 3], [-1, 0, 0, 0], [3, 0, 3, 1]]
    assert_as_eager(front, fn, [batch, (torch.randn(3), [1, 2, -1])], device)


def test_the_margin_loss_of_one_sample_has_no_axis(front, device):
    def fn(x, label):
        weight = torch.arange(x.shape[-1], device=x.device) + 0.5
        loss = F.multi_margin_loss
        return loss(x, label, reduction="none"), loss(x, label, 2, 0.5, weight)

    assert_as_eager(front, fn, [(torch.randn(4), 1), (torch.randn(3, 5), [4, 0, 4])], device)


def test_each_element_of_a_vector_has_its_own_weight_norm(front, device):
    calls = [(torch.randn(4), torch.randn(4)), (torch.randn(4, 3), torch.randn(4, 1))]
    assert_as_eager(front, lambda v, g: (torch._weight_norm(v, g, 0),), calls, device)


def test_index_fill_counts_from_the_end(front, device):
    calls = [(torch.randn(3, 4), [-1, 0]), (torch.randn(2, 5), [-5, 2, -3])]
    assert_as_eager(front, lambda x, places: (x.index_fill(1, places, 7),), calls, device)


def test_operators_called_by_their_aten_names(front, device):
    def fn(x, labels):
        first = labels[:, 0]
        return aten.multilabel_margin_loss(x, labels), aten.multi_margin_loss(x[0], first[0])

    assert_as_eager(front, fn, [(torch.randn(2, 4), [[3, 0, -1, 1], [1, -1, 0, 0]])], device)


OTHER_MODES = [("nearest", 1), ("nearest-exact", 2), ("linear", 1), ("bilinear", 2), ("bicubic", 2)]


@pytest.mark.parametrize(
    ("mode", "rank"),
    [("nearest", 2), *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHER_MODES)],
)
def test_a_scale_that_adds_no_element(mode, rank, front, device):
    def fn(x):
        return [F.interpolate(x, scale_factor=scale, mode=mode) for scale in (1.24, 2.24)]

    fast = front(fn)
    for sizes in ((4, 9), (4, 4), (9, 4), (4, 130)):
        x = torch.randn(2, 3, *sizes[:rank], device=device)
        assert_same(fast(x), fn(x), (1e-4, 1e-4))


def test_ldexp_and_threshold_keep_to_their_dtypes(front, device):
    def fn(x, exponents):
        tiny = torch.ldexp(x.double() * 1e300, exponents * -60)
        return torch.ldexp(x.half(), exponents), tiny * 1e90, F.threshold(exponents, -0.5, 9)

    x, exponents = (torch.tensor(each, device=device) for each in ([1e-3, 0, 3], [20, 22, 0]))
    assert_same(front(fn)(x, exponents), fn(x, exponents))


def test_adaptive_max_pooling_finds_eagers_places(front, device):
    def fn(x):
        return F.adaptive_max_pool2d(x, (3, 2), return_indices=True)

    ties = torch.randint(3, (2, 2, 7, 5)).float()
    holed = ties.masked_fill(ties == 0, torch.nan)
    assert_as_eager(front, fn, [(ties,), (holed,), (torch.randn(2, 3, 2, 8),)], device)


def test_a_reduction_takes_the_dtype_of_its_out(front, device):
    def fn(x, totals):
        torch.cumsum(x, 0, out=totals[:3])
        torch.var(x, 0, out=totals[3])
        aten.sum.IntList_out(x, [0], out=totals[4])
        return totals

    x = torch.tensor([[6e4, 1], [6e4, 2], [-900, 3]], device=device).half()
    assert_same(*(call(x, torch.zeros(5, 2, device=device)) for call in (front(fn), fn)))


def test_a_range_of_integers_rounds_as_eagers(front, device):
    def fn(x):
        return (x + torch.linspace(4, -3, 50, dtype=x.dtype, device=x.device),)

    assert_as_eager(front, fn, [([0] * 50,)], device)


def test_interpolation_follows_autocast(front, device):
    def fn(x):
        return F.interpolate(x, scale_factor=2.0), F.interpolate(x, 2, mode="area")

    x = torch.randn(2, 3, 4, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert_same(front(fn)(x), fn(x))


def test_norms_train_on_channels_last(front, device):
    def fn(x):
        normed = F.batch_norm(x, None, None, training=True)
        return normed, *torch.var_mean(x, (2, 3), keepdim=True)

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_as_eager(front, fn, [(x,)], device)
