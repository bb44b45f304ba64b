"""The ways in which a sample is tried. Each aspect turns a sample into trials, or into none.

Every trial compares values, gradients, dtypes, strides, the sharing of memory and the arguments
afterwards, and requires an error where eager raises one.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opinfo.outcomes import observe
from opinfo.samples import Call, call_of, copied, tensors_in

# Eager fills any other wrongly, writes beyond it, or fails.
_NEEDS_A_CONTIGUOUS_OUT = ("tril", "triu", "narrow_copy", "nn.functional.linear")


class Trial(NamedTuple):
    call: Call
    calls: list[list[Any]]  # the arguments of each call of one compiled function
    context: Callable[[], Any] = contextlib.nullcontext
    writes: bool = False  # whether each tensor is also overwritten before a backward


def _as_given(call, **options):
    return Trial(call, [call.arguments], **options)


def _in_order(x, order):
    inverse = [order.index(axis) for axis in range(x.dim())]
    return x.permute(order).contiguous().permute(inverse)


def _reversed(x):
    return _in_order(x, list(range(x.dim()))[::-1])


def _channels_last(x):
    return _in_order(x, [0, *range(2, x.dim()), 1]) if x.dim() > 2 else x


def _every_other(x):
    return torch.stack([x, x], 1)[:, 0] if x.dim() else x


def _laid_out(call, layouts):
    """A trial for each layout that differs from those before it."""
    seen = [[x.stride() for x in call.arguments]]
    for layout in layouts:
        arguments = [layout(x.detach()).requires_grad_(x.requires_grad) for x in call.arguments]
        if (strides := [x.stride() for x in arguments]) not in seen:
            seen.append(strides)
            yield Trial(call, [arguments])


def _without_gradients(call):
    call.arguments = [x.detach() if torch.is_tensor(x) else x for x in call.arguments]
    return call


def values(op, sample):
    yield _as_given(call_of(op, sample))


def layouts(op, sample):
    call = _without_gradients(call_of(op, sample))
    first = call.arguments[0] if call.arguments else torch.empty(0)
    if first.numel() and sum(size > 1 for size in first.shape) > 1:
        yield from _laid_out(call, [_channels_last, _reversed])


def aliasing(op, sample):
    """Calls that leave an argument's elements as they are, and so might return a view."""
    call = _without_gradients(call_of(op, sample))
    outcome = observe(call.function, call.arguments)
    is_view = any(place is not None and place < len(call.arguments) for place in outcome.sharing())
    if is_view or any(
        x.numel() == y.numel() > 1 and torch.equal(x.flatten(), y.flatten())
        for x in call.arguments
        for y in outcome.results
        if x.device == y.device
    ):
        yield _as_given(call)
        yield from _laid_out(call, [_every_other])


def writes(op, sample):
    call = call_of(op, sample)
    if any(x.requires_grad and x.numel() > 1 for x in call.arguments):
        yield _as_given(call, writes=True)


def _wider(x):
    return x.new_zeros(x.shape, dtype=torch.float64 if x.dtype is torch.float32 else torch.float32)


def out(op, sample):
    """Into tensors of another layout, of a wider dtype, and of no size yet."""
    if not op.supports_out or "out" in sample.kwargs:
        return
    plain = _without_gradients(call_of(op, sample))
    made = plain.function(*copied(plain.arguments))
    if not any(x.numel() for x in tensors_in(made)):
        return
    layout = torch.clone if op.name in _NEEDS_A_CONTIGUOUS_OUT else _reversed
    for make in (lambda x: layout(x.new_zeros(x.shape)), _wider, lambda x: x.new_zeros(0)):
        targets = make(made) if torch.is_tensor(made) else tuple(map(make, tensors_in(made)))
        call = Call(op.op, (sample.input, *sample.args), {**sample.kwargs, "out": targets})
        yield _as_given(_without_gradients(call))


def in_place(op, sample):
    if op.inplace_variant is not None:
        call = Call(op.inplace_variant, (sample.input, *sample.args), sample.kwargs)
        yield _as_given(_without_gradients(call))


def autocast(op, sample):
    """Calls on which autocast has an effect."""
    call = call_of(op, sample)
    if not call.arguments:
        return

    def context():
        return torch.autocast(call.arguments[0].device.type, torch.bfloat16)

    try:
        plain = observe(call.function, call.arguments)
        with context():
            cast = observe(call.function, call.arguments)
    except RuntimeError:  # eager has no such kernel or gradient
        return
    if plain.kinds() != cast.kinds():
        yield _as_given(call, context=context)


def _may_stop_a_gpu(call, arguments):
    """Such as a class that is no longer ignored. Eager would fail a device-side assertion."""
    indices = [x for x in tensors_in(arguments) if x.is_cuda and x.dtype is torch.int64]
    try:
        if indices and arguments is not call.arguments:
            call.function(*(x.cpu() if torch.is_tensor(x) else x for x in copied(arguments)))
    except (RuntimeError, IndexError, ValueError):
        return True
    return False


def numbers(op, sample):
    """Passed as arguments, and then changed: first the floats, then the integers."""
    call = call_of(op, sample, takes_numbers=True)
    calls = [call.arguments]
    shift = 0 if "dropout" in op.name else 0.125  # a chance of 0 must not come to draw numbers
    for kind, change in ((float, lambda x: x / 2 + shift), (int, lambda x: x + 1)):
        if any(type(x) is kind for x in call.arguments):
            calls.append([change(x) if type(x) is kind else x for x in call.arguments])
    if len(calls) > 1:
        yield Trial(call, [each for each in calls if not _may_stop_a_gpu(call, each)])


def errors(op, sample):
    yield _as_given(call_of(op, sample))


_OTHER_DTYPES = "bfloat16 float16 int64 int32 int8 uint8 bool"

# How many samples of each dtype an aspect takes. The error inputs bring their own dtypes.
ASPECTS = {
    values: {"float32": 3, **dict.fromkeys(_OTHER_DTYPES.split(), 1)},
    layouts: {"float32": 1},
    aliasing: {"float32": 2},
    writes: {"float32": 1},
    out: {"float16": 1},
    in_place: {"float32": 1, "int32": 1},
    autocast: {"float32": 1, "bfloat16": 1},
    numbers: {"float32": 2, "int8": 1},
    errors: {"float32": 8},
}
