"""Knowing whether the graph that PyTorch is tracing will come to this back end.

Our corrections to the tracer apply only then. The back end may stand behind wrappers: PyTorch's
own, which can be seen through, and a user's, which is known only once it has called us.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

from torch._dynamo import symbolic_convert
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch.utils.weak import WeakIdKeyDictionary

# The back end, and the wrappers that have called it.
_OURS: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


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


def is_tracing_for_us() -> bool:
    compilers = _compilers(getattr(current_output(), "compiler_fn", None))
    return any(each in _OURS for each in compilers)


def trace_again() -> NoReturn:
    """The one request to start the frame again that PyTorch lets a back end make."""
    raise TensorifyScalarRestartAnalysis
