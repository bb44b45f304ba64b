"""All that a caller can see of one call, and the comparison of two such outcomes."""

from typing import Any, NamedTuple

import torch
from against_eager import TOLERANCES, assert_same, significant_strides, with_gradients

from opinfo.samples import copied, tensors_in


class Outcome(NamedTuple):
    results: list[Any]
    gradients: Any
    arguments: list[Any]  # afterwards

    def strides(self):
        return list(map(significant_strides, self.results))

    def sharing(self):
        """For each result, the first argument or result in the same memory."""
        tensors = self.arguments + self.results
        places = [x.untyped_storage().data_ptr() if x.numel() else None for x in tensors]
        return [place and places.index(place) for place in places[len(self.arguments) :]]

    def kinds(self):
        return [(x.shape, x.dtype, x.device, x.requires_grad) for x in self.results]


def observe(function, arguments):
    arguments = copied(arguments)
    results, gradients = with_gradients(function, arguments)
    return Outcome(tensors_in(results), gradients, tensors_in(arguments))


def _is_as_accurate(got, want, exact):
    """Where sums cancel, or eager rounds between steps, float64 decides between the two."""
    return all(
        (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        and (ours.double() - wide).norm() <= 2 * (eager.double() - wide).norm()
        for ours, eager, wide in zip(*map(tensors_in, (got, want, exact)), strict=True)
    )


def _widened(x):
    if not (torch.is_tensor(x) and x.is_floating_point()):
        return x
    return x.detach().double().requires_grad_(x.requires_grad)


def tolerance_for(tensors):
    """That of the narrowest float among them."""
    return max([(1e-4, 1e-4), *(TOLERANCES.get(x.dtype, (0, 0)) for x in tensors)])


def assert_same_values(got, want, function, arguments):
    named = [each._asdict() for each in (got, want)]
    try:
        assert_same(*named, tolerance_for(want.results + want.arguments), strides=False)
    except AssertionError as difference:
        try:
            exact = observe(function, list(map(_widened, arguments)))
        except RuntimeError:
            raise difference from None
        if not (
            any(x.is_floating_point() for x in want.results) and _is_as_accurate(got, want, exact)
        ):
            raise


def assert_same_but_for_values(got, want):
    for part in (Outcome.kinds, Outcome.sharing, Outcome.strides):
        ours, eager = part(got), part(want)
        assert ours == eager, f"{part.__name__}: {ours}, where eager has {eager}"
