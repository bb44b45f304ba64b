"""The tracer notes a tensor's shape and `requires_grad` once for each name that it has. A write
under another name, or to its base, leaves those notes stale."""

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import TensorVariable

from shapefuse._torch import patches, wrappers


def _after_a_refresh(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def read(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        x = self.proxy.node.meta.get("example_value") if type(self) is TensorVariable else None
        if x is not None and wrappers.is_tracing_for_us() and (x.is_inference() or x._version):
            kind = self.class_type
            self.synchronize_attributes(tx)
            self.class_type = kind
        return usual(self, tx, *args, **kwargs)

    return read


def refresh_written_tensors() -> None:
    for method in ("var_getattr", "call_method"):
        patches.install(f"torch._dynamo.variables:TensorVariable.{method}", _after_a_refresh)
