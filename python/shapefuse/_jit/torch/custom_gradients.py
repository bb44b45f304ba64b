"""A `torch.autograd.Function`. Its forward is traced, and the backward pass calls its backward."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, _is_setup_context_defined

from shapefuse._builder import Value
from shapefuse._jit.core.code import followed
from shapefuse._jit.core.trace import untraceable
from shapefuse._jit.core.views import View
from shapefuse._jit.torch.calls import Arguments, kept_apart, kind_of, own
from shapefuse._jit.torch.tensors import Tensors, tensors_in

APPLY = torch.autograd.Function.apply.__func__  # type: ignore[attr-defined]


class _Context(FunctionCtx):
    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    @property
    def saved_tensors(self) -> Any:
        return self.to_save


def _run_forward(function: Any, context: _Context, args: Any) -> Any:
    with torch.no_grad():
        if not _is_setup_context_defined(function.setup_context):
            return followed(function.forward, context, *args)
        returned = followed(function.forward, *args)
        followed(function.setup_context, context, args, returned)
        return returned


def _backward(function: Any, read: Callable[..., Any], wanted: list[int]) -> Callable[..., Any]:
    backward = function.vjp if function.backward is torch.autograd.Function.backward else None

    def call(*operands: Any) -> list[torch.Tensor]:
        # A backward may write to what it saved, which a run may share with something else.
        attributes, seeds, kinds = read(list(map(kept_apart, operands)))
        context = _Context(**attributes)
        found = (backward or function.backward)(context, *seeds)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(context.needs_input_grad):  # type: ignore[attr-defined]
            raise RuntimeError(f"{function.__name__}.backward must give a gradient for each input")
        made = []
        for position, (shape, dtype) in zip(wanted, kinds, strict=True):
            if (g := found[position]) is None:
                made.append(operands[0].new_zeros(shape, dtype=dtype))
            else:
                made.append(g.sum_to_size(shape).to(operands[0].device, dtype))
        return own(made, operands)

    return call


def apply(tensors: Tensors, function: Any, *args: Any, **kwargs: Any) -> Any:
    """What stands for `function.apply`."""
    if not tensors.tracks([x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]):
        return followed(function.apply, *args, **kwargs)
    if kwargs or _is_setup_context_defined(function.setup_context):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
    builder, name = tensors.trace.builder, f"{function.__name__}.backward"
    views = {i: tensors.view(x) for i, x in enumerate(args) if isinstance(x, torch.Tensor)}
    inputs = {i: view for i, view in views.items() if view.tracked}
    tracks, operands = tensors.tracks([args[i] for i in inputs]), [x.value for x in inputs.values()]
    context = _Context(needs_input_grad=tuple(i in inputs for i in range(len(args))))
    returned = _run_forward(function, context, args)
    if context.dirty_tensors:
        raise untraceable(f"the gradient of {function.__name__}, which changes an input in place")

    results = list(returned) if isinstance(returned, tuple) else [returned]
    outputs = {i: tensors.view(x) for i, x in enumerate(results) if isinstance(x, torch.Tensor)}
    constants = set(map(tensors.view, context.non_differentiable))
    varying = [i for i, view in outputs.items() if view.dtype.is_float and view not in constants]
    vars(context).pop("non_differentiable", None)
    for x in tensors_in(vars(context)):
        tensors.view(x).storage.is_saved = True
    kept = Arguments(tensors, vars(context))

    def rule(given: list[Any], _wanted: list[bool]) -> list[Value]:
        found = dict(zip(varying, given, strict=True))
        seeds: list[Any] = [None] * len(results)
        for i, view in outputs.items():
            if found.get(i) is not None:
                seeds[i] = tensors.wrap(View.fresh(found[i]))
            elif context.materialize_grads:
                seeds[i] = tensors.wrap(View.fresh(builder.full(view.shape, 0, view.dtype)))
        kinds = [(tensors.trace.numbers(x.shape), args[i].dtype) for i, x in inputs.items()]
        kept.add(seeds, kinds)
        types = list(map(kind_of, inputs.values()))
        call = _backward(function, kept.reader(), list(inputs))
        return builder.fallback(name, call, kept.operands, types, sizes=kept.sizes)

    paths = builder.gradient_path(name, operands, [kind_of(outputs[i]) for i in varying], rule)
    storages = [view.storage for view in (*views.values(), *outputs.values())]
    for i, view in outputs.items():
        if i not in varying:
            made = view.detached()
        elif view is view.storage.root and storages.count(view.storage) == 1:
            value = builder.with_gradient_of(paths[varying.index(i)], view.value)
            made = View.fresh(value, view.order)
            made.storage.tracked, made.storage.is_saved = tracks, view.storage.is_saved
        else:
            made = view.with_gradient_of(paths[varying.index(i)], tracks)
        results[i] = tensors.wrap(made, results[i].device)
    return tuple(results) if isinstance(returned, tuple) else results[0]
