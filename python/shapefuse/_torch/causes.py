"""Asking PyTorch's tracer what it is tracing, and why again."""

from torch._dynamo.utils import guard_failures
from torch._guards import CompileContext, TracingContext

from shapefuse import _log


def log_trace() -> None:
    """Call it while the tracer has a graph with the back end."""
    context, attempt = TracingContext.try_get(), CompileContext.current_compile_id()
    if context is None or not context.traced_code:
        _log.traced("a graph", None)
        return
    earlier = (attempt.frame_compile_id or 0) if attempt else 0
    frame = context.traced_code[0]
    # Each earlier trace of the frame has just recorded the first of its guards that failed.
    failures = guard_failures.get(frame, [])[-earlier:] if earlier else []
    lines = (str(each).split("\n")[0].split("  # ")[0] for each in failures)
    causes = [line.partition(": ")[2].strip() for line in lines]
    wrappers = ("shapefuse/_compile/tracer.py", "torch/_dynamo/external_utils.py")
    own = next((c for c in context.traced_code if not c.co_filename.endswith(wrappers)), frame)
    name = own.co_qualname.removesuffix(".forward").rpartition(".")[2]
    _log.traced(name, "; ".join(dict.fromkeys(causes)) or None)
