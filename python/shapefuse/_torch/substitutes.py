"""Having PyTorch's tracer record our stand-ins, for this back end alone.

It reaches into PyTorch, and does nothing if that has moved on.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import output_graph
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from shapefuse._torch.exact_numbers import exact_operator
from shapefuse._torch.stand_ins import STAND_INS
from shapefuse._torch.swap import compiles_with


def _example(x: Any) -> Any:
    return x.node.meta.get("example_value") if isinstance(x, torch.fx.Proxy) else x


def _stand_in(kind: str, target: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """A subclass such as DTensor has rules for PyTorch's operators, and maybe not for ours."""
    if kind == "call_method" and isinstance(_example(args[0]), torch.Tensor):
        target = getattr(torch.Tensor, target, None)
    found = next((each for original, each in STAND_INS.items() if original is target), None)
    operands = list(map(_example, (*args, *kwargs.values())))
    if found:
        return None if any(map(is_traceable_wrapper_subclass, operands)) else found
    return exact_operator(target, operands) if kind.startswith("call") and not kwargs else None


def record_stand_ins(backend: Callable[..., Any]) -> None:
    tracer = getattr(output_graph, "SubgraphTracer", None)
    if tracer is None:
        return
    create = tracer.create_proxy

    @functools.wraps(create)
    def create_proxy(
        self: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
    ) -> Any:
        is_ours = compiles_with(getattr(self, "output_graph", None), backend)
        if is_ours and (stand_in := _stand_in(kind, target, args, kwargs)):
            kind, target = "call_function", stand_in
        return create(self, kind, target, args, kwargs, *rest, **more)

    tracer.create_proxy = create_proxy
