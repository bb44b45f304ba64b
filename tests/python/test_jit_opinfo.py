"""PyTorch's own samples under sf.jit: each gives eager's values and gradients, or is refused."""

import itertools
import random

import pytest
import torch
from against_eager import as_function, assert_same, with_gradients
from opinfo_exceptions import EXCEPTIONS

import shapefuse as sf

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", ["interpreter"], indirect=True)]

DIFFERENCES = {
    **dict.fromkeys(
        ["native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"],
        "the statistics that it returns have gradients here",
    ),
    "max_pool2d_with_indices_backward": "a backward operator",
    "native_dropout_backward": "a backward operator",
}


def compare(op, sample, opinfo):
    """Returns whether the sample was traced."""
    apply, tensors = as_function(op, sample)
    with opinfo.Recorder() as recorder:
        returns_tensors = bool(apply(*tensors))
    is_random = any(torch.Tag.nondeterministic_seeded in each.tags for each in recorder.seen)
    if is_random or not (tensors and returns_tensors):
        return False
    try:
        got = with_gradients(sf.jit(apply), tensors)
    except sf.Error as error:
        if any(words in str(error) for words in ("cannot trace", "unbacked", "does not compute")):
            return False
        raise
    named = str(sample.summary())
    want = with_gradients(apply, tensors)
    try:
        assert_same({named: got}, {named: want}, (1e-4, 1e-4), strides=False)
    except AssertionError:
        if not opinfo.is_as_accurate(got, want, apply, tensors):
            raise
    return True


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_every_operator(dtype, target):
    import test_opinfo as opinfo
    from torch.testing._internal.common_methods_invocations import op_db  # which takes seconds

    traced, failures = set(), {}
    for op in op_db:
        if op.full_name in EXCEPTIONS | DIFFERENCES or not op.supports_dtype(dtype, "cpu"):
            continue
        if op.name.startswith("jiterator"):  # only for a GPU
            continue
        differentiates = op.supports_autograd and dtype.is_floating_point
        samples = list(
            itertools.islice(op.sample_inputs_func(op, "cpu", dtype, differentiates), 40)
        )
        random.Random(op.full_name).shuffle(samples)
        try:
            if sum(compare(op, sample, opinfo) for sample in samples[: 4 if differentiates else 1]):
                traced.add(op.full_name)
        except Exception as error:
            failures[op.full_name] = " ".join(repr(error).split())[:400]
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
    assert len(traced) > 250


def raises(function, tensors):
    try:
        function(*tensors)
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError):
        return True
    return False


def test_what_eager_refuses_is_refused(target):
    """But for the calls that docs/jit.md allows: with `out`, or with nothing to compute."""
    from torch.testing._internal.common_methods_invocations import op_db

    refused, computed = 0, []
    for op in op_db:
        for case in op.error_inputs("cpu") if op.error_inputs_func else ():
            sample = case.sample_input
            apply, tensors = as_function(op, sample)
            if "out" in sample.kwargs or not raises(apply, tensors):
                continue
            if raises(sf.jit(apply), tensors):
                refused += 1
            elif all(x.numel() for x in tensors):
                computed.append(f"{op.full_name}: {sample.summary()}")
    assert not computed, "\n".join(computed)
    assert refused > 500
