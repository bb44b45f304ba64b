"""Python floats under `dynamic=True`.

PyTorch makes every float an input of the graph, down to each layer's epsilon. It then rewrites the
few uses that Inductor can take, fixes the value in the rest, and traces everything a second time.
Our kernels take a float wherever an operator does, so for this back end alone:

- a float that is an argument stays an input, for all its uses;
- any other, such as an attribute, is a constant until it is seen to change.

Both parts reach into PyTorch, and do nothing if it has moved on. The cost of that is time alone.
"""

import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch._dynamo
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd import graph_compile

from shapefuse._torch.swap import compiles_with, swapped

_ARGUMENT = re.compile(r"L\['\w+'\](\[[^]]*\])*")  # or an item in one, as the tracer spells it


def start_attributes_constant(backend: Callable[..., Any]) -> None:
    wrap = getattr(VariableBuilder, "wrap_symfloat", None)
    if wrap is None:
        return

    @functools.wraps(wrap)
    def wrap_symfloat(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not compiles_with(self.tx.output, backend) or _ARGUMENT.fullmatch(self.name):
            return wrap(self, *args, **kwargs)
        with torch._dynamo.config.patch(assume_static_by_default=True):
            return wrap(self, *args, **kwargs)

    VariableBuilder.wrap_symfloat = wrap_symfloat  # type: ignore[method-assign]


def kept_symbolic() -> AbstractContextManager[None]:
    """Leaves out the rewrite."""
    return swapped(graph_compile, "tensorify_python_scalars", lambda *_args, **_kwargs: None)
