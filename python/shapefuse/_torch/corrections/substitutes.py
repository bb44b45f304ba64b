"""Having PyTorch's tracer record our stand-ins, for this back end alone."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from shapefuse import _C
from shapefuse._torch import patches, wrappers
from shapefuse._torch.corrections.eager_rules import refusing_out
from shapefuse._torch.corrections.exact_numbers import exact_operator
from shapefuse._torch.corrections.numpy_dtypes import with_numpys_dtype
from shapefuse._torch.stand_ins import STAND_INS
from shapefuse._torch.stand_ins.jagged import JAGGED_STAND_INS, is_jagged

_CREATE_PROXY = "torch._dynamo.output_graph:SubgraphTracer.create_proxy"
_corrected = weakref.WeakSet[Any]()  # the contexts of such traces


def _example(x: Any) -> Any:
    return x.node.meta.get("example_value") if isinstance(x, torch.fx.Proxy) else x


def _entry(table: dict[Any, Callable[..., Any]], target: Any) -> Callable[..., Any] | None:
    """A target need not be hashable."""
    return next((each for original, each in table.items() if original is target), None)


def _stand_in(kind: str, target: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """A subclass such as DTensor has rules for PyTorch's operators, and maybe not for ours."""
    if kind == "call_method" and isinstance(_example(args[0]), torch.Tensor):
        target = getattr(torch.Tensor, target, None)
    if kwargs.get("out") is not None and (
        refuse := refusing_out(target, *map_aggregate((args, kwargs), _example))
    ):
        return refuse
    operands = list(map(_example, (*args, *kwargs.values())))
    if any(map(is_jagged, operands)) and (found := _entry(JAGGED_STAND_INS, target)):
        return found
    if found := _entry(STAND_INS, target):
        return None if any(map(is_traceable_wrapper_subclass, operands)) else found
    if not kind.startswith("call"):
        return None
    exact = None if kwargs else exact_operator(target, operands)
    return exact or with_numpys_dtype(target, *map_aggregate((args, kwargs), _example))


def _recording_stand_ins(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_proxy(
        self: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
    ) -> Any:
        if wrappers.is_tracing_for_us():
            _corrected.add(wrappers.current_output().tracing_context)
            if stand_in := _stand_in(kind, target, args, kwargs):
                kind, target = "call_function", stand_in
        return create(self, kind, target, args, kwargs, *rest, **more)

    return create_proxy


def _with_integer_places(unique: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(unique)
    def fake_unique(*args: Any, **kwargs: Any) -> Any:
        made = unique(*args, **kwargs)
        if not wrappers.is_tracing_for_us():
            return made
        return made[0], *(each.new_empty(each.shape, dtype=torch.int64) for each in made[1:])

    return fake_unique


def record_stand_ins() -> None:
    patches.install(_CREATE_PROXY, _recording_stand_ins)
    patches.install("torch._subclasses.fake_impls:_unique", _with_integer_places)


def require_corrections(module: torch.fx.GraphModule) -> None:
    """Lets no graph through that the tracer recorded without them."""
    output = wrappers.current_output()
    if output is None:
        if any("example_value" in node.meta for node in module.graph.nodes):
            raise _C.ArgumentError(
                "this graph was traced for another back end, without Shapefuse's corrections to "
                "the tracer. A wrapper must call the back end while it is being called itself."
            )
    elif output.tracing_context not in _corrected:
        if wrappers.is_tracing_for_us():
            raise patches.no_longer_applies(_CREATE_PROXY)
        wrappers.claim(output.compiler_fn)
        wrappers.trace_again()
