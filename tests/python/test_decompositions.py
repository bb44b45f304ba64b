"""The functions that PyTorch's own traces or decompositions get wrong, through each front end."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compiled, fresh_compiler, with_gradients  # noqa: F401
from jit_targets import traced_or_on_gpu

import shapefuse as sf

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
