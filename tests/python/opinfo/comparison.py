"""Running trials through a front end."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from against_eager import assert_same, weighted_sum

import shapefuse as sf
from opinfo import aspects, exceptions, jit_exceptions
from opinfo.outcomes import assert_same_but_for_values, assert_same_values, observe, tolerance_for
from opinfo.samples import (
    Recorder,
    StableTies,
    by_form,
    call_of,
    copied,
    describe,
    is_plain,
    operators,
    samples_of,
    tensors_in,
)
from shapefuse._operators import find_lowering

_ASPECTS = {aspect.__name__: aspect for aspect in aspects.ASPECTS}
_LEAVES_MEMORY_UNSET = ("empty", "new_empty", "resize")
_SORTS = ("argsort", "sort", "topk")


class Front(NamedTuple):
    wrap: Callable[..., Any]
    exceptions: Any  # a module
    breadth: int  # a front end that traces quickly takes more samples


def _compile(function):
    torch.compiler.reset()
    return sf.compile(function)


FRONTS = {"compile": Front(_compile, exceptions, 1), "jit": Front(sf.jit, jit_exceptions, 3)}


class Case(NamedTuple):
    front: str
    aspect: str
    operator: str
    dtype: str

    def __str__(self):
        return " ".join(self)

    def listed_in(self, table):
        keys = self.operator, (self.operator, self.aspect), (self.operator, self.dtype)
        return next((table[key] for key in keys if key in table), None)


def cases(front):
    return [
        Case(front, aspect.__name__, name, dtype)
        for name in operators()
        for aspect, dtypes in aspects.ASPECTS.items()
        for dtype in dtypes
    ]


def _attempt(function, *arguments):
    """The result, or the exception."""
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _gradients_after_a_write(function, arguments, place):
    """With no place, nothing is written. Places count the arguments, then the results."""
    arguments = copied(arguments)
    results = tensors_in(function(*arguments))
    loss = weighted_sum(results)
    if place is not None:
        written = (arguments + results)[place].detach()
        written.mul_(3).add_(1) if written.is_floating_point() else written.zero_()
    wanted = [x for x in arguments if x.requires_grad]
    return torch.autograd.grad(loss, wanted, allow_unused=True, materialize_grads=True)


def _compare_writes(fast, function, arguments, results, may_refuse):
    """The gradient of the forward that ran, or autograd's error where eager cannot give it."""
    right = _gradients_after_a_write(fast, arguments, None)
    for place in range(len(arguments) + len(results)):
        got, want = (
            _attempt(_gradients_after_a_write, each, arguments, place) for each in (fast, function)
        )
        written = f"a write to {'argument' if place < len(arguments) else 'result'} {place}"
        if not isinstance(got, Exception):
            assert_same({written: got}, {written: right}, tolerance_for(right), strides=False)
        elif not (may_refuse or isinstance(want, Exception)):
            is_wrong = _attempt(assert_same, want, right, tolerance_for(right), False)
            assert is_wrong, f"{written} stops a backward that eager runs: {got}"


def _assert_no_fallback(tensors):
    """Kernels hold no complex numbers, and those of a graph run on one device."""
    if not any(x.is_complex() for x in tensors) and len({x.device for x in tensors}) < 2:
        missed = [name for name in sf.stats()["fallbacks"] if find_lowering(name)]
        assert not missed, f"fell back on {missed}"


def _compare(case, trial, is_random):
    """Returns whether the front end took the trial."""
    front, function = FRONTS[case.front], trial.call.function
    fast = front.wrap(function)
    may_refuse = case.listed_in(front.exceptions.REFUSED)
    sf.reset_stats()
    for arguments in trial.calls:
        with StableTies() if case.operator in _SORTS else contextlib.nullcontext():
            want = _attempt(observe, function, arguments)
        got = _attempt(observe, fast, arguments)
        if isinstance(want, Exception):
            assert isinstance(got, Exception), f"gave a result, where eager raises: {want}"
            continue
        if isinstance(got, Exception):
            if may_refuse or front.exceptions.is_refusal(got):
                return False
            raise got
        assert_same_but_for_values(got, want)
        if is_random or case.operator.startswith(_LEAVES_MEMORY_UNSET):
            continue
        if distance := case.listed_in(front.exceptions.ROUNDED):
            torch.testing.assert_close(got.results, want.results, rtol=0, atol=distance)
        else:
            assert_same_values(got, want, function, arguments)
        if trial.writes and any(x.requires_grad for x in want.results):
            _compare_writes(fast, function, arguments, want.results, may_refuse)
        if case.aspect == "values":
            _assert_no_fallback(want.arguments + want.results)
    return True


def _samples(case, device):
    op, dtype = operators()[case.operator], getattr(torch, case.dtype)
    if case.aspect == "errors":
        listed = op.error_inputs(device) if op.error_inputs_func else ()
        return list(filter(is_plain, (each.sample_input for each in listed)))
    return samples_of(op, dtype, device) if op.supports_dtype(dtype, device) else []


def _trials_of(case, sample):
    """The sample's trials, each with whether it draws random numbers."""
    op = operators()[case.operator]
    call = call_of(op, sample)
    arguments = copied(call.arguments)
    with Recorder() as recorder:
        made = _attempt(call.function, *arguments)
    if isinstance(made, Exception) != (case.aspect == "errors"):
        return []
    if not isinstance(made, Exception) and {x.layout for x in tensors_in(made)} != {torch.strided}:
        return []
    if not (recorder.is_ours() if case.front == "compile" else arguments):
        return []
    return [(trial, recorder.is_random()) for trial in _ASPECTS[case.aspect](op, sample)]


def run(case, device, most=None):
    """Returns how many trials were compared, and a line for each that failed."""
    count = aspects.ASPECTS[_ASPECTS[case.aspect]][case.dtype] * FRONTS[case.front].breadth
    # As PyTorch's own tests name it: a bare "cuda" gets a softmax gradient that eager refuses.
    device = str(torch.empty(0, device=device).device)
    compared, failures = 0, []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = by_form(_samples(case, device), str(case))
        usable = filter(None, map(functools.partial(_trials_of, case), samples))
        trials = itertools.chain.from_iterable(itertools.islice(usable, count))
        for trial, is_random in itertools.islice(trials, most):
            try:
                with trial.context():
                    compared += _compare(case, trial, is_random)
            except Exception as error:
                given = ", ".join(map(describe, trial.calls[0]))
                reason = " ".join(f"{type(error).__name__} {error}".split())[:400]
                failures.append(f"{case}: {trial.call.source} of {given}: {reason}")
    return compared, failures
