"""Having PyTorch's tracer record the stand-ins of `any_size`, for this back end alone.

It reaches into PyTorch, and does nothing if that has moved on.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import output_graph

from shapefuse._torch.any_size import STAND_INS
from shapefuse._torch.swap import compiles_with


def _stand_in(kind: str, target: Any, args: Any) -> Callable[..., Any] | None:
    if kind == "call_method":
        receiver = args[0].node.meta.get("example_value") if hasattr(args[0], "node") else None
        target = getattr(torch.Tensor, target, None) if isinstance(receiver, torch.Tensor) else None
    return next((each for original, each in STAND_INS.items() if original is target), None)


def record_stand_ins(backend: Callable[..., Any]) -> None:
    tracer = getattr(output_graph, "SubgraphTracer", None)
    if tracer is None:
        return
    create = tracer.create_proxy

    @functools.wraps(create)
    def create_proxy(self: Any, kind: str, target: Any, args: Any, *rest: Any, **more: Any) -> Any:
        is_ours = compiles_with(getattr(self, "output_graph", None), backend)
        if is_ours and (stand_in := _stand_in(kind, target, args)):
            kind, target = "call_function", stand_in
        return create(self, kind, target, args, *rest, **more)

    tracer.create_proxy = create_proxy
