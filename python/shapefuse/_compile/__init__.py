"""`sf.compile`, which imports PyTorch only when it is used."""

import functools
from typing import Any

from shapefuse import _C, _hooks


def compile(model: Any = None, /, *, fullgraph: bool = False, **options: Any) -> Any:
    """Compiles a PyTorch function or module once for every shape. Also a decorator.

    This is `torch.compile(model, backend="shapefuse", dynamic=True, options=options)`, with
    PyTorch's tracer set not to specialise on sizes 0 and 1 or on chance equalities, to keep
    data-dependent sizes in the graph, and to honour the bounds of `sf.mark_unbacked` and
    `sf.mark_dynamic`.
    """
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, **options)
    if not callable(model):
        raise _C.ArgumentError(
            f"sf.compile takes a function or module, not a {type(model).__name__}."
        )
    try:
        from shapefuse._compile.tracer import compile_model
    except ModuleNotFoundError as missing:
        if missing.name not in ("torch", "sympy"):
            raise
        raise _C.Error("sf.compile needs PyTorch. Run `pip install shapefuse[torch]`.") from missing
    return compile_model(model, fullgraph, options)


def _compile_captured(forward: Any, wrapped: Any, options: Any) -> Any:
    from shapefuse._compile.direct import Direct
    from shapefuse._compile.tracer import compile_model

    return Direct(wrapped, options, compile_model(forward, False, options), refuses_effects=False)


_hooks.compile_captured = _compile_captured
