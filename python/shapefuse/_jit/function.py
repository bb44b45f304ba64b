"""The decorator, and the slow path of a decorated function."""

from __future__ import annotations

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from shapefuse import _C, _log
from shapefuse._explain import Report, explain
from shapefuse._jit.call import Call, Traced, trace_call
from shapefuse._jit.core import dlpack
from shapefuse._padding import check_options

_MOST_TRACES = 64

# Tracing puts stand-ins among a function's globals, so only one thread may trace at a time.
_tracing = threading.RLock()
os.register_at_fork(after_in_child=_tracing._at_fork_reinit)  # type: ignore[attr-defined]


class Function(_C.Dispatcher):
    """A function under `sf.jit`. A call that one of its traces serves runs no Python."""

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], as_numpy: bool = False
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._as_numpy = function, options, as_numpy
        self._subjects: list[str] = []  # of the newest trace
        self._converted: dict[bool, Function] = {}  # for DLPack arrays, by `as_numpy`

    def __repr__(self) -> str:
        return f"sf.jit({self._function!r})"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """As a function is pickled, by its name, if that leads to it."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (Function, (self._function, self._options))  # type: ignore[attr-defined]

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        """Traces the function for these arguments without running it, and builds every kernel that
        their marks' bounds allow, for the backward pass too."""
        call = Call(self._function, args, kwargs)
        if dlpack.has_foreign(call):
            dlpack.delegate(call, self._for_converted(call).precompile)
            return
        with _tracing:
            traced = self._trace(call, args, kwargs)
        for program in traced.compiled.programs:
            program.precompile()

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """The report of `sf.explain` for these arguments."""
        return explain(self, *args, **kwargs)

    def _for_converted(self, call: Call) -> Function:
        as_numpy = not dlpack.speaks_torch(call)
        return self._converted.setdefault(
            as_numpy, Function(self._function, self._options, as_numpy)
        )

    def _trace(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        cause = self._cause()
        traced = trace_call(call, self._options, self._as_numpy)
        if traced is None:
            call = Call(self._function, args, kwargs)
            traced = trace_call(call, self._options, self._as_numpy, shares_arrays=True)
        assert traced is not None
        _log.traced(getattr(self, "__name__", type(self._function).__name__), cause)
        self._add(traced.pattern, traced.subjects)
        return traced

    def _cause(self) -> str | None:
        """Why the newest trace did not serve."""
        if not self._patterns:
            return None
        refusal = self._patterns[0].refusal()
        if isinstance(refusal, str):
            return refusal.partition(". Build")[0]
        subject = self._subjects[refusal] if refusal >= 0 else "the arguments' number or keywords"
        return f"{subject} changed"

    def _add(self, pattern: _C.Pattern, subjects: list[str]) -> None:
        if len(self._patterns) >= _MOST_TRACES:
            warnings.warn(
                f"{self!r} needs more than {_MOST_TRACES} traces, so the oldest are dropped. This "
                f"time {self._cause()}. Pass what changes as an argument, and do not branch "
                "on it.",
                stacklevel=2,
            )
        self._patterns = (pattern, *self._patterns[: _MOST_TRACES - 1])
        self._subjects = subjects

    def _trace_and_run(self, /, *args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return self._function(*args, **kwargs)
        known = self._patterns
        with _tracing:
            if self._patterns is not known:  # another thread may have traced this kind of call
                traced = None
            elif dlpack.has_foreign(call := Call(self._function, args, kwargs)):
                self._add(dlpack.adapter(call, self._for_converted(call)), call.pattern.subjects())
                traced = None
            else:
                traced = self._trace(call, args, kwargs)
        return self(*args, **kwargs) if traced is None else traced.compiled.run(*traced.slots)


class _Method(functools.partial[Any]):
    """A decorated function, bound to an instance."""

    func: Function

    def __getattr__(self, name: str) -> Any:
        if name in ("precompile", "explain"):
            return functools.partial(getattr(self.func, name), *self.args)
        if name in ("__name__", "__qualname__"):
            return getattr(self.func, name)
        raise AttributeError(name)


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compiles a PyTorch or NumPy function, method or module once for every size.

    The first call traces it, with symbols for its sizes and its int and float arguments. Later
    calls go straight to the compiled program. The options are those of `sf.padded_strides`.
    """
    check_options(options)
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        kind = type(function).__name__
        raise _C.ArgumentError(f"sf.jit takes a function or module, not a {kind}.")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(function, torch.nn.Module):
        from shapefuse._jit.torch.module import JitModule

        return JitModule(function, Function(function, options))
    return Function(function, options)
