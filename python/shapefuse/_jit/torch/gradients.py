"""Joining a trace's forward and backward programs to PyTorch's autograd."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shapefuse import _C
from shapefuse._builder import AS_NUMBER, AS_TENSOR, Source, Value, parameter, result
from shapefuse._dtypes import BOOL
from shapefuse._jit.core.results import Compiled, Results
from shapefuse._jit.core.trace import Trace
from shapefuse._jit.core.views import Storage, strides_in_order
from shapefuse._jit.torch.calls import taped
from shapefuse._torch.saved_strides import keeping_saved_strides


@dataclasses.dataclass(frozen=True, slots=True)
class _Passes:
    """The forward program returns the outputs, then the tensors and then the numbers to save. The
    backward program takes a gradient for each output, what was saved, and whether each gradient was
    given."""

    forward: _C.Program
    backward: _C.Program
    output_count: int
    saved_end: int
    constants: tuple[int, ...]  # the outputs that have no gradient
    feeds: tuple[tuple[int, ...], ...]  # for each input, the outputs that it has a gradient from
    calls_operators: bool  # any that has no lowering


class SfJit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, slots: Sequence[Any], *_differentiated: Any) -> Any:
        if passes.calls_operators:
            ctx.tape = {}
            made = taped(ctx.tape, passes.forward, *slots)
        else:
            made = passes.forward(*slots)
        ctx.passes = passes
        ctx.numbers = [x.item() if torch.is_tensor(x) else x for x in made[passes.saved_end :]]
        ctx.save_for_backward(*made[passes.output_count : passes.saved_end])
        if passes.constants:
            constants = (made[position] for position in passes.constants)
            ctx.mark_non_differentiable(*(x for x in constants if isinstance(x, torch.Tensor)))
        if passes.output_count - len(passes.constants) > 1:
            ctx.set_materialize_grads(False)
            ctx.outputs = [
                None if i in passes.constants else (x.shape, x.dtype, x.device)
                for i, x in enumerate(made[: passes.output_count])
            ]
        return made[: passes.output_count]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise _C.ArgumentError(
                "sf.jit gives first derivatives only, and create_graph=True asks for more. Call "
                "the function without sf.jit for those."
            )
        passes, are_given = ctx.passes, [g is not None for g in gradients]
        is_partial = not all(given or i in passes.constants for i, given in enumerate(are_given))
        if is_partial:
            gradients = tuple(
                torch.zeros(kind[0], dtype=kind[1], device=kind[2]) if g is None and kind else g
                for g, kind in zip(gradients, ctx.outputs, strict=True)
            )
        given = *gradients, *ctx.saved_tensors, *ctx.numbers, *are_given
        if passes.calls_operators:
            found = taped(ctx.tape, passes.backward, *given)
        else:
            found = passes.backward(*given)
        if is_partial:
            found = [
                g if any(are_given[i] for i in outputs) else None
                for g, outputs in zip(found, passes.feeds, strict=True)
            ]
        return None, None, *found


def _slot(storage: Storage) -> int:
    assert storage.place is not None
    return storage.place.slot


def compile(trace: Trace, results: Results, options: Mapping[str, Any]) -> Compiled | None:
    """None if no gradient flows from anything that the function returns or writes."""
    builder = trace.builder
    made = [
        (source, view)
        for source, view in zip(results.sources, results.views, strict=True)
        if source == result(source.place)
    ]
    outputs = list(dict.fromkeys(source for source, _ in made))
    tracked = {source: view for source, view in made if view and view.tracked}
    # Autograd must hear of these writes, so they are made outside, by copy_.
    copied = {}
    for storage in trace.inputs:
        if storage.has_tracked_write:
            root = storage.root
            source = builder.output(storage.value, strides_in_order(root.shape, root.order))
            tracked[source], copied[_slot(storage)] = root, len(outputs)
            outputs.append(source)
    if not tracked:
        return None
    ys = {source: view.value for source, view in tracked.items()}
    feeds = {
        storage: tuple(outputs.index(y) for y, view in tracked.items() if view.tracked >> bit & 1)
        for bit, storage in enumerate(trace.inputs)
    }
    inputs = {storage: fed for storage, fed in feeds.items() if fed}
    for storage in trace.inputs:
        if storage.first_write and not storage.has_tracked_write:
            builder.update(storage.first_value, storage.value)

    # The caller may overwrite whatever eager would not keep. Autograd checks the rest.
    changing = {
        parameter(_slot(storage))
        for storage in trace.inputs
        if not (storage.is_saved or storage.has_tracked_write)
    }
    kept = {source for source, view in made if view and view.storage.is_saved}
    stays = [Source(*source[:2]) not in changing for source in builder.sources]
    stays += [result(position) in kept for position in range(builder.output_count)]
    passes = _differentiate(trace, outputs, ys, inputs, stays, options)
    differentiated = list(map(_slot, inputs))
    positions = {source: position for position, source in enumerate(outputs)}
    slot_count = len(trace.pattern.places)
    held = [each for each in results.sources if each not in (*outputs, parameter(each.place))]
    constants = tuple(map(builder.captured, held))
    positions |= {source: len(outputs) + i for i, source in enumerate(held)}
    picks = [positions.get(each, each.place - slot_count) for each in results.sources]

    apply = keeping_saved_strides(SfJit.apply)

    def run(*slots: Any) -> Any:
        given = list(slots) if copied else slots
        for slot in copied:
            x = slots[slot]
            given[slot] = x.new_empty_strided(x.shape, x.stride()).copy_(x)  # type: ignore[index]
        made = apply(passes, given, *[given[slot] for slot in differentiated])
        for slot, position in copied.items():
            slots[slot].copy_(made[position])
        pool = (*made, *constants, *slots)
        return [pool[pick] for pick in picks]

    return Compiled(run, [passes.forward, passes.backward], results.assemble)


def _differentiate(
    trace: Trace,
    outputs: list[Source],
    ys: dict[Source, Value],
    inputs: dict[Storage, tuple[int, ...]],
    stays: list[bool],
    options: Mapping[str, Any],
) -> _Passes:
    builder, framework = trace.builder, trace.host.framework
    input_count, calls_operators = len(builder.sources), bool(builder.fallbacks)
    seeds = [
        builder.seed(parameter(outputs.index(source)), f"grad{i}", y)
        for i, (source, y) in enumerate(ys.items())
    ]
    # A flag comes last among the arguments, so its place is counted from the end.
    are_given = [
        builder.scalar_input(parameter(outputs.index(source) - len(outputs)), f"has_grad{i}", BOOL)
        for i, source in enumerate(ys)
        if len(ys) > 1
    ]
    found = builder.gradients(list(ys.values()), seeds, [x.first_value for x in inputs], are_given)
    for storage, g in zip(inputs, found, strict=True):
        x = storage.root
        g = builder.full(x.shape, 0, x.dtype) if g is None else g
        builder.output(g, strides_in_order(x.shape, x.order))
    returns = [result(position) for position in range(len(inputs))]
    device = trace.host.cuda_index
    forward, backward, needs = _C.split_passes(builder.whole, device, input_count, bytes(stays))

    def origin(is_result: bool, position: int) -> Source:
        return result(position) if is_result else Source(*builder.sources[position][:2])

    def is_seed(is_result: bool, position: int) -> bool:
        return not is_result and position >= input_count

    saved = [need for need in needs if not is_seed(*need[:2])]
    saved.sort(key=lambda need: not need[2])  # tensors first
    sources, count = [], 2 * len(outputs) + len(saved)
    for need in needs:
        place = origin(*need[:2]).place if is_seed(*need[:2]) else len(outputs) + saved.index(need)
        source = parameter(place % count)
        sources.append((*source, AS_TENSOR if need[2] else AS_NUMBER))
    kept = [*outputs, *(origin(*need[:2]) for need in saved)]
    slot_count = len(trace.pattern.places)
    return _Passes(
        builder.compile_part(
            forward, builder.sources[:input_count], framework, slot_count, kept, options
        ),
        builder.compile_part(backward, sources, framework, count, returns, options),
        output_count=len(outputs),
        saved_end=len(outputs) + sum(need[2] for need in saved),
        constants=tuple(i for i, source in enumerate(outputs) if source not in ys),
        feeds=tuple(inputs.values()),
        calls_operators=calls_operators,
    )
