"""Tracing one call, from its arguments to a pattern and what serves it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shapefuse import _C, _stats
from shapefuse._arguments import is_tensor, positional_names
from shapefuse._jit.core import dlpack, results, updates
from shapefuse._jit.core.code import users_line
from shapefuse._jit.core.pattern import (
    Fetch,
    Pattern,
    Place,
    Test,
    is_array,
    parts_of,
    rebuilder,
)
from shapefuse._jit.core.stand_ins import is_instance, stand_in
from shapefuse._jit.core.state import State
from shapefuse._jit.core.trace import Trace


class Traced(NamedTuple):
    pattern: _C.Pattern
    compiled: results.Compiled
    slots: list[Any]  # of the call that was traced
    subjects: list[str]


def _is_number(x: Any) -> bool:
    return type(x) in (int, float) or isinstance(x, np.integer | np.floating)


def _parameter_names(function: Any, count: int) -> list[str]:
    names = positional_names(function)
    return [names[i] if i < len(names) else f"args[{i - len(names)}]" for i in range(count)]


class Call:
    """The places of one call: its arguments, down to their leaves, and what the function reads."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.pattern = function, Pattern(args, kwargs)
        self.state = State(self.pattern)
        self.leaves: list[Place] = []  # arrays and numbers
        self.containers: set[Place] = set()
        self._lent: list[tuple[Place, Any, dict[Any, Any] | None]] = []
        names = [*_parameter_names(function, len(args)), *kwargs]
        self.arguments = []
        for position, x in enumerate((*args, *kwargs.values())):
            self.arguments.append(
                self.pattern.add(x, names[position], Fetch.ARGUMENT, None, position)
            )
        pending = list(self.arguments)
        for place in pending:  # which grows, so that places are met in the order of their slots
            x = place.value
            if is_array(x) or _is_number(x) or dlpack.is_foreign(x):
                place.require(Test.TYPE, type(x))
                self.leaves.append(place)
            elif parts_of(x) is not None:
                self.containers.add(place)
                pending += self.pattern.unpack(place)
            else:
                self.state.watch(place)

    def arrays(self) -> list[Any]:
        """Arguments come first."""
        given = [place.value for place in self.leaves if is_array(place.value)]
        return given + [place.value for place in self.state.arrays.values()]

    def invoke(self, function: Callable[..., Any], replace: Callable[[Place], Any]) -> Any:
        """Calls a function with each leaf replaced."""
        leaves = {place: replace(place) for place in self.leaves}

        def rebuilt(place: Place) -> Any:
            if place not in self.containers:
                return leaves.get(place, place.value)
            made = rebuilder(place.value)([rebuilt(child) for child in place.children])
            self._lent.append((place, made, parts_of(made)))
            return made

        given, count = list(map(rebuilt, self.arguments)), self.pattern.positional_count
        return function(
            *given[:count], **dict(zip(self.pattern.keywords, given[count:], strict=True))
        )

    def refuse_changed_containers(self) -> None:
        for place, made, before in self._lent:
            now, before = parts_of(made) or {}, before or {}
            if list(now) != list(before) or any(now[key] is not before[key] for key in now):
                raise _C.ArgumentError(
                    f"the function changes the {type(made).__name__} '{place.name}', which later "
                    "calls would not do. Return the new entries, or update arrays in place."
                )


def _choose_libraries(
    call: Call, as_numpy: bool
) -> tuple[results.CompilingHost, Callable[[Trace], Any]]:
    arrays = call.arrays()
    if not arrays:
        uses_torch = call.state.holds(dlpack.is_torch)
    else:
        uses_torch = is_tensor(arrays[0]) or any(is_tensor(place.value) for place in call.leaves)
    if uses_torch:
        from shapefuse._jit.torch.dialect import TorchDialect
        from shapefuse._jit.torch.host import TorchHost

        given = [place.value for place in call.leaves if is_tensor(place.value)]
        sized = any(x.dim() for x in given)
        host: results.CompilingHost = TorchHost(
            call.pattern, given if sized else list(filter(is_tensor, arrays))
        )
        if not as_numpy:
            return host, TorchDialect
    from shapefuse._jit.numpy.dialect import NumpyDialect, NumpyHost

    return host if uses_torch else NumpyHost(), NumpyDialect


@contextlib.contextmanager
def _running(trace: Trace) -> Iterator[None]:
    """The surroundings in which the function is traced."""

    state = trace.state
    namespaces = [namespace for namespace, name in state.builtin_users if name == "isinstance"]
    with state.substituted(
        functools.partial(stand_in, trace), functools.partial(results.is_traced, trace)
    ):
        try:
            for namespace in namespaces:
                namespace["isinstance"] = is_instance
            _C.set_tracing(True)
            with trace.dialect.tracing():
                yield
        except _C.Error as error:
            error.args = (f"{error}{users_line(error.__traceback__)}",)
            raise
        finally:
            _C.set_tracing(False)
            for namespace in namespaces:
                del namespace["isinstance"]


def trace_call(
    call: Call, options: Mapping[str, Any], as_numpy: bool, shares_arrays: bool = False
) -> Traced | None:
    """None if it must be traced again with `shares_arrays`. With `as_numpy`, tensors stand for
    arrays of a library that has NumPy's functions."""
    function = call.function
    call.state.watch_function(function, getattr(function, "__name__", "self"))
    call.state.explore()
    host, dialect = _choose_libraries(call, as_numpy)
    trace = Trace(call.pattern, call.state, host, shares_arrays)
    trace.dialect = dialect(trace)
    with trace.active():
        stand_ins = {place: trace.dialect.argument(place) for place in call.leaves}
        with _running(trace):
            returned = call.invoke(function, stand_ins.__getitem__)
        call.refuse_changed_containers()
        made = results.Results(trace, returned)
        if updates.needs_shared_arrays(trace):
            return None
        trace.watch_unread_arrays()
        compiled = host.compile(trace, made, options)
    _stats.traces["jit"] += 1
    compiled = compiled._replace(run=updates.with_updates(trace, compiled.run))
    pattern = call.pattern
    traced = Traced(pattern.compile(compiled.run), compiled, pattern.slots(), pattern.subjects())
    for place in pattern.places:  # cycles would keep the arrays until the collector runs
        place.value = None
    return traced
