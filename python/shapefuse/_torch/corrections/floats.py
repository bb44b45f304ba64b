"""Python floats under `dynamic=True`.

PyTorch makes every float an input of the graph, down to each layer's epsilon. It then rewrites the
few uses that Inductor can take, fixes the value in the rest, and traces everything a second time.
Our kernels take a float wherever an operator does, so for this back end alone:

- a float that is an argument stays an input, for all its uses;
- any other, such as an attribute, is a constant until it is seen to change.
"""

import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch._dynamo

from shapefuse._torch import patches, wrappers

_ARGUMENT = re.compile(r"L\['\w+'\](\[[^]]*\])*")  # or an item in one, as the tracer spells it


def _constant_unless_an_argument(wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap)
    def wrap_symfloat(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not wrappers.is_tracing_for_us() or _ARGUMENT.fullmatch(self.name):
            return wrap(self, *args, **kwargs)
        with torch._dynamo.config.patch(assume_static_by_default=True):
            return wrap(self, *args, **kwargs)

    return wrap_symfloat


def start_attributes_constant() -> None:
    name = "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat"
    patches.install(name, _constant_unless_an_argument)


def kept_symbolic() -> AbstractContextManager[None]:
    """Leaves out the rewrite."""
    name = "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars"
    return patches.applied(name, lambda _: lambda *_args, **_kwargs: None)
