"""The decorator, and the slow path of a decorated function."""

from __future__ import annotations

import functools
import operator
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from shapefuse import _C, _log
from shapefuse._explain import Report, name_of, report_on
from shapefuse._jit.adapter import Adapter
from shapefuse._jit.call import Call, Foreignness, Traced, trace_call
from shapefuse._padding import check_options

_MOST_TRACES = 64


def _is_recorded() -> bool:
    """Whether PyTorch is tracing the caller, and so must see the function's operators."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    from shapefuse._jit.torch.modes import is_watched

    return is_watched()


class Function(_C.Dispatcher):
    """A function under `sf.jit`. A call that one of its traces serves runs no Python."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        foreignness: Foreignness | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._foreignness = function, options, foreignness
        self._make_call = functools.partial(Call, function)
        self._subjects: list[str] = []  # of the newest trace
        self._converted: dict[Foreignness, Function] = {}  # for DLPack arrays
        self._locks: dict[int, threading.RLock] = {}  # by process, since a fork may find one held
        self._was_unsettled = False  # whether the newest trace served only its own call

    def __repr__(self) -> str:
        return f"sf.jit({self._function!r})"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        torch = sys.modules.get("torch")
        is_dynamos = torch is not None and torch.compiler.is_dynamo_compiling()
        return (functools.partial if is_dynamos else _Method)(self, instance)

    @property
    def __code__(self) -> Any:
        """Which `torch.export` wants of a module's forward."""
        return getattr(self._function, "forward", self._function).__code__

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
        if call.has_foreign:
            Adapter(call, self._for_converted).precompile()
            return
        with self._lock():
            traced = self._trace(args, kwargs)
            if traced.unsettled:  # as when it fills a cache
                traced = self._trace(args, kwargs)
        for program in traced.compiled.programs:
            program.precompile()

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """The report of `sf.explain` for these arguments."""
        return report_on(self, name_of(self), args, kwargs)

    def _lock(self) -> threading.RLock:
        """So that threads which make the same first call share one trace."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _for_converted(self, foreignness: Foreignness) -> Function:
        return self._converted.get(foreignness) or self._converted.setdefault(
            foreignness, Function(self._function, self._options, foreignness)
        )

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        cause, make_call = self._cause(), functools.partial(self._make_call, args, kwargs)
        traced = trace_call(make_call, self._options, self._foreignness)
        _log.traced(getattr(self, "__name__", type(self._function).__name__), cause)
        if not traced.unsettled:
            self._add(traced.pattern, traced.subjects)
        elif self._was_unsettled:
            warnings.warn(
                f"{self!r} is traced again for each call, since {traced.unsettled}. Pass what "
                "changes as an argument.",
                stacklevel=2,
            )
        self._was_unsettled = bool(traced.unsettled)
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
        if _is_recorded():
            return self._function(*args, **kwargs)
        known = self._patterns
        with self._lock():
            if self._patterns is not known:  # another thread may have traced this kind of call
                traced = None
            elif (call := Call(self._function, args, kwargs)).has_foreign:
                self._add(Adapter(call, self._for_converted).pattern(), call.pattern.subjects())
                traced = None
            else:
                traced = self._trace(args, kwargs)
        return self(*args, **kwargs) if traced is None else traced.compiled.run(*traced.slots)


# By these two names, Dynamo traces through a wrapper to its function.
setattr(Function, "__script_if_tracing_wrapper", True)
setattr(Function, "__original_fn", property(operator.attrgetter("_function")))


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
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(function, torch.export.ExportedProgram):
        function = function.module()
    if not callable(function):
        kind = type(function).__name__
        raise _C.ArgumentError(f"sf.jit takes a function or module, not a {kind}.")
    if torch is not None and isinstance(function, torch.nn.Module):
        from shapefuse._jit.torch.module import JitModule

        return JitModule(function, Function(function, options))
    return Function(function, options)
