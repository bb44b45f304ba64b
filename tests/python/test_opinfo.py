"""PyTorch's own samples of its operators, and of their gradients.

Every operator is tried whose samples reach our table, directly or through a decomposition. The
whole sweep is slow; every run takes a seeded few.
"""

import functools
import itertools
import random

import pytest
import torch
from against_eager import TOLERANCES, as_function, assert_same, fresh_compiler, with_gradients  # noqa: F401
from opinfo_exceptions import EXCEPTIONS
from torch._dynamo.exc import BackendCompilerFailed, TorchRuntimeError
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shapefuse as sf
from shapefuse._operators import LIBRARY_CALLS, find_lowering
from shapefuse._torch.decompositions import decompositions
from shapefuse._torch.stand_ins import STAND_INS

SAMPLES = {torch.float32: 3, torch.bfloat16: 1, torch.int64: 1, torch.uint8: 1, torch.bool: 1}
SHARES = 32


@functools.cache
def cases():
    """The import is slow, and would freeze the flags in torch.backends for every other test."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    listed = [op for op in op_db if not op.name.startswith("jiterator")]
    return [(op, dtype) for op in listed for dtype in SAMPLES if dtype in op.dtypes]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op)
        return op(*args, **(kwargs or {}))


def is_ours(op):
    """An operator that works in place is compiled as its pure twin."""
    name = str(op).replace("_.", ".")
    known = find_lowering(str(op)) or find_lowering(name) or op in decompositions()
    return (known or "as_strided" in name) and not name.startswith(LIBRARY_CALLS)


def is_as_accurate(got, want, fn, tensors):
    """Where sums cancel, or eager rounds between steps, float64 decides between the two."""
    wide = [x.double() if x.is_floating_point() else x for x in tensors]
    return all(
        (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        and (ours.double() - exact).norm() <= 2 * (eager.double() - exact).norm()
        for ours, eager, exact in zip(
            *map(tree_leaves, (got, want, with_gradients(fn, wide))), strict=True
        )
    )


def falls_back_by_design(tensors):
    """Kernels hold no complex numbers, and those of a graph run on one device."""
    return any(x.is_complex() for x in tensors) or len({x.device for x in tensors}) > 1


def compare(op, sample, dtype):
    """Returns whether the sample is one that we compile."""
    apply, tensors = as_function(op, sample)
    if any(x.layout is not torch.strided for x in tensors):
        return False
    torch._dynamo.allow_in_graph(apply)  # the other arguments stay constants
    with Recorder() as recorder:
        returns_tensors = bool(apply(*tensors))
    is_random = any(torch.Tag.nondeterministic_seeded in each.tags for each in recorder.seen)
    if is_random or not (returns_tensors and all(map(is_ours, recorder.seen))):
        return False
    torch.compiler.reset()
    sf.reset_stats()
    try:
        got = with_gradients(sf.compile(lambda *given: apply(*given), fullgraph=True), tensors)
    except (TorchRuntimeError, BackendCompilerFailed) as failure:
        if isinstance(failure, BackendCompilerFailed) and "with symbolic" not in str(failure):
            raise
        # PyTorch cannot trace this operator, or its gradient, over symbolic sizes.
        torch.compiler.reset()
        static = torch.compile(apply, backend="shapefuse", dynamic=False, fullgraph=True)
        got = with_gradients(static, tensors)
    want, named = with_gradients(apply, tensors), str(sample.summary())
    tolerance = (1e-4, 1e-4) if dtype is torch.float32 else TOLERANCES.get(dtype)
    try:
        assert_same({named: got}, {named: want}, tolerance, strides=False)
    except AssertionError:
        if not (dtype.is_floating_point and is_as_accurate(got, want, apply, tensors)):
            raise
    missed = [name for name in sf.stats()["fallbacks"] if find_lowering(name)]
    assert not missed or falls_back_by_design(tree_leaves([tensors, want])), named
    return True


def run(op, dtype, device, count):
    """Returns how many samples were compared."""
    if op.full_name in EXCEPTIONS or (op.full_name, str(dtype)[6:]) in EXCEPTIONS:
        return 0
    if not op.supports_dtype(dtype, device):
        return 0
    torch.manual_seed(0)
    differentiates = op.supports_autograd and dtype is torch.float32
    # As PyTorch's own tests name it: a bare "cuda" gets a softmax gradient that eager refuses.
    indexed = str(torch.empty(0, device=device).device)
    samples = op.sample_inputs_func(op, indexed, dtype, differentiates)
    samples = list(itertools.islice(samples, 100))
    random.Random(f"{op.full_name} {dtype}").shuffle(samples)
    return sum(compare(op, sample, dtype) for sample in samples[:count])


def test_a_few_operators(target, device):
    chosen = random.Random(target).sample(cases(), 200)
    compared = (case for case in chosen if run(*case, device, 1))
    assert len(list(itertools.islice(compared, 10))) == 10


def test_stand_ins_equal_what_they_replace():
    compared = set()
    for op, dtype in cases():
        if op.op not in STAND_INS or dtype not in (torch.float32, torch.int64):
            continue
        for sample in op.sample_inputs_func(
            op, "cpu", dtype, op.supports_autograd and dtype.is_floating_point
        ):
            given = [sample.input, *sample.args]
            got, want = (
                with_gradients(functools.partial(fn, **sample.kwargs), given)
                for fn in (STAND_INS[op.op], op.op)
            )
            assert_same(got, want, strides=False)
            compared.add(op.name)
    assert len(compared) >= 8


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("share", range(SHARES))
def test_every_operator(share, target, device):
    compared, failures = 0, []
    for op, dtype in cases()[share::SHARES]:
        try:
            compared += run(op, dtype, device, SAMPLES[dtype])
        except (AssertionError, RuntimeError) as failure:
            failures.append(f"{op.full_name}, {dtype}: {failure}")
    assert not failures, "\n\n".join(failures)
    assert compared > 20
