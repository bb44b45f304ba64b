"""Knowing whether the graph that PyTorch is tracing will come to this back end.

Our corrections to the tracer apply only then. The back end may stand behind wrappers: PyTorch's
own, which can be seen through, and a user's, which is known only once it has called us.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NoReturn

from torch._dynamo import symbolic_convert
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch.utils.weak import WeakIdKeyDictionary

# The back end, and the wrappers that have called it.
_OURS: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
_captures_for_us = contextvars.ContextVar("captures_for_us", default=False)


def current_output() -> Any:
    """The tracer's record of the graph that this thread is tracing or compiling, or None."""
    return getattr(getattr(symbolic_convert.tls, "current_tx", None), "output", None)


def _compilers(compiler: Any) -> Iterator[Any]:
    """From the outermost wrapper inwards."""
    while compiler is not None:
        yield compiler
        splitter = getattr(compiler, "__self__", None)  # DistributedDataParallel's
        compiler = (
            getattr(compiler, "_torchdynamo_orig_backend", None)
            or getattr(compiler, "compiler_fn", None)
            or getattr(splitter, "backend_compile_fn", None)
        )


def claim(compiler: Any) -> None:
    _OURS[compiler] = True


def leads_to_us(compiler: Any) -> bool:
    return any(each in _OURS for each in _compilers(compiler))


@contextlib.contextmanager
def capturing_for_us() -> Iterator[None]:
    """For a capture in which the tracer is not told of the back end."""
    token = _captures_for_us.set(True)
    try:
        yield
    finally:
        _captures_for_us.reset(token)


def is_tracing_for_us() -> bool:
    output = current_output()
    return output is not None and (_captures_for_us.get() or leads_to_us(output.compiler_fn))


def may_break(tracer: Any) -> bool:
    """Whether the caller allows a graph break."""
    return not (tracer.output.root_tx.one_graph or tracer.error_on_graph_break)


def trace_again() -> NoReturn:
    """The one request to start the frame again that PyTorch lets a back end make."""
    raise TensorifyScalarRestartAnalysis
