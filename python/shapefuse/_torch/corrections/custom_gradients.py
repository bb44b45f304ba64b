"""Calls of a `torch.autograd.Function`, where PyTorch's trace would give other gradients."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch._C import _functorch
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import ConstantVariable, TupleVariable, VariableTracker

from shapefuse._torch import patches, wrappers


def _example(x: Any) -> Any:
    return x.as_proxy().node.meta["example_value"] if x.is_tensor() else None


def _results(made: Any) -> list[Any]:
    return [made] if made.is_tensor() else made.items


def _apart(tx: Any, arguments: Sequence[Any]) -> Iterator[Any]:
    """The tracer keeps one gradient for each tensor, so one that is repeated goes as a view."""
    seen = set()
    for x in arguments:
        if x.is_tensor() and x.requires_grad:
            if x.as_proxy().node in seen:
                x = x.call_method(tx, "view_as", [x], {})
            seen.add(x.as_proxy().node)
        yield x


def _untraceable(tx: Any, ctx: Any, made: Any) -> str | None:
    settings = tx.output.side_effects.store_attr_mutations.get(ctx, {})
    results = [id(_example(x)) for x in _results(made) if x.is_tensor()]
    leading = itertools.takewhile(lambda x: x.is_tensor(), () if made.is_tensor() else made.items)
    if "dirty_tensors" in settings:
        return "writes to an input, and calls mark_dirty"
    if len(set(results)) < len(results):
        return "returns one tensor twice"
    if not set(ctx.non_differentiable or ()) <= {x.as_proxy() for x in leading}:
        return "marks as not differentiable a result whose place the tracer mistakes"
    makes_zeros = settings.get("materialize_grads")
    if makes_zeros is None or makes_zeros.as_python_constant() or not wrappers.may_break(tx):
        return None
    is_several = len(results) - len(ctx.non_differentiable or ()) > 1
    return "takes None for the gradient of an unused result" if is_several else None


def _break_the_graph(function: Any, reason: str) -> NoReturn:
    unimplemented(
        gb_type="autograd.Function that only eager differentiates rightly",
        context=function.__qualname__,
        explanation=f"Its forward {reason}.",
        hints=["Allow a graph break here."],
    )


def _needs_a_gradient(x: torch.Tensor) -> bool:
    is_batched = _functorch.is_batchedtensor(x)
    return _needs_a_gradient(_functorch.get_unwrapped(x)) if is_batched else x.requires_grad


def _is_under_vmap() -> bool:
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Vmap for level in levels)


def _need_gradients(tx: Any, values: Any) -> bool:
    """Also updates the tracer's notes, which miss a write to a base, and `torch.func.grad`."""
    tensors = list[Any]()
    VariableTracker.visit(lambda x: tensors.append(x) if x.is_tensor() else None, values)
    for x in tensors:
        x.synchronize_attributes(tx)
    return any(_needs_a_gradient(_example(x)) for x in tensors)


def _keeping_custom_rules(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def call_apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if not wrappers.is_tracing_for_us():
            return usual(self, tx, args, kwargs)
        is_differentiated = torch.is_grad_enabled() and _need_gradients(tx, (args, kwargs))
        has_a_rule = self.fn_cls.vmap is not torch.autograd.Function.vmap
        if (is_differentiated or has_a_rule) and _is_under_vmap():
            _break_the_graph(self.fn_cls, "is called under vmap")
        if is_differentiated:
            return usual(self, tx, list(_apart(tx, args)), kwargs)
        made = usual(self, tx, args, kwargs)  # as a plain function, in the caller's mode
        if torch.is_grad_enabled() and _need_gradients(tx, made):
            _break_the_graph(self.fn_cls, "reads a tensor that needs a gradient, and is no input")
        return made

    return call_apply


def _breaking_if_untraceable(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def trace_backward(self: Any, tx: Any, ctx: Any, tracer: Any, made: Any, *rest: Any) -> Any:
        if wrappers.is_tracing_for_us() and (reason := _untraceable(tx, ctx, made)):
            _break_the_graph(self.fwd_fn, reason)
        return usual(self, tx, ctx, tracer, made, *rest)

    return trace_backward


def _marking_real_contexts(usual: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, eager calls the forward, which is then traced as a frame of its own."""

    @functools.wraps(usual)
    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_real = not self.inference
        if name == "mark_non_differentiable" and is_real and wrappers.is_tracing_for_us():
            attribute = ConstantVariable.create("non_differentiable")
            name, args = "__setattr__", [attribute, TupleVariable(args)]
        return usual(self, tx, name, args, kwargs)

    return call_method


def _wiring_last_names(usual: Callable[..., Any]) -> Callable[..., Any]:
    """The forward's graph returns every value that it made. After `y.add_(1)` or an idle `y.to`,
    a result is among them under several names, and autograd sends its gradient to the last."""

    @functools.wraps(usual)
    def wire(self: Any, made: Any, graph: Any, inputs: Any, outputs: Any, *rest: Any) -> Any:
        if wrappers.is_tracing_for_us():
            last = {id(_example(x)): x for x in outputs if x.is_tensor()}
            made = TupleVariable([last.get(id(_example(x)), x) for x in _results(made)])
        return usual(self, made, graph, inputs, outputs, *rest)

    return wire


def record_custom_gradients() -> None:
    variables = "torch._dynamo.variables.misc"
    patches.install(f"{variables}:AutogradFunctionVariable.call_apply", _keeping_custom_rules)
    patches.install(
        f"{variables}:AutogradFunctionContextVariable.call_method", _marking_real_contexts
    )
    patches.install(f"{patches.APPLY}.trace_backward_graph", _breaking_if_untraceable)
    patches.install(f"{patches.APPLY}.handle_saved_tensors_wiring", _wiring_last_names)
