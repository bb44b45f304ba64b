"""Tracing one call, from its arguments to a pattern and what serves it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from shapefuse import _C, _stats
from shapefuse._arguments import is_tensor, positional_names
from shapefuse._jit.capture.observer import Observer
from shapefuse._jit.capture.reach import read_within
from shapefuse._jit.core import foreign, results, stores, updates
from shapefuse._jit.core.code import users_line
from shapefuse._jit.core.kinds import Effect, package_of
from shapefuse._jit.core.pattern import Fetch, Pattern, Place, Test, is_array, parts_of, rebuilder
from shapefuse._jit.core.state import State
from shapefuse._jit.core.trace import Trace
from shapefuse._jit.core.writes import Change
from shapefuse._jit.numpy.dialect import NumpyDialect, NumpyHost


class Foreignness(NamedTuple):
    """For a call whose arrays stand for those of another library."""

    as_numpy: bool  # the function uses NumPy's operators, even if the arrays are tensors
    rebinds: bool  # the library's arrays are immutable


class _Assumptions(NamedTuple):
    """What must be settled before a trace, though only the trace can show it."""

    met: tuple[Any, ...] = ()  # captured things of PyTorch's, which choose the host and device
    shares_arrays: bool = False
    counters: frozenset[str] = frozenset()  # integers in lent objects that change with each call


class _Restart(BaseException):
    """No Exception, so that the function that is traced does not catch it."""

    def __init__(self, assumptions: _Assumptions) -> None:
        self.assumptions = assumptions


class SpeaksTorch(BaseException):
    """The function, which was taken to use NumPy's operators, uses PyTorch."""


class Traced(NamedTuple):
    pattern: _C.Pattern
    compiled: results.Compiled
    slots: list[Any]  # of the call that was traced
    subjects: list[str]
    unsettled: str | None  # why it serves no later call: what it both read and changed


def _is_number(x: Any) -> bool:
    return type(x) in (int, float) or isinstance(x, np.integer | np.floating)


def _parameter_names(function: Any, count: int) -> list[str]:
    names = positional_names(function)
    return [names[i] if i < len(names) else f"args[{i - len(names)}]" for i in range(count)]


class Call:
    """The places of one call: its arguments, down to their leaves, and what the function reads."""

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        refuses_effects: bool = False,
    ) -> None:
        self.function, self.pattern = function, Pattern(args, kwargs)
        self.state = State(self.pattern, refuses_effects)
        self.leaves: list[Place] = []  # arrays and numbers
        self.others: list[Place] = []  # what is captured, though it is an argument
        self.containers: set[Place] = set()
        self._copies: list[tuple[Place, Any, dict[Any, Any] | None]] = []
        names = [*_parameter_names(function, len(args)), *kwargs]
        self.arguments = []
        for position, x in enumerate((*args, *kwargs.values())):
            self.arguments.append(
                self.pattern.add(x, names[position], Fetch.ARGUMENT, None, position)
            )
        pending = list(self.arguments)
        for place in pending:  # which grows, so that places are met in the order of their slots
            x = place.value
            if is_array(x) or _is_number(x) or foreign.is_foreign(x):
                place.require(Test.TYPE, type(x))
                self.leaves.append(place)
            elif parts_of(x) is not None:
                self.containers.add(place)
                pending += self.pattern.unpack(place)
            else:
                self.others.append(place)
                if not callable(x) and place.name != "self":
                    self.state.lent.add(place)

    @property
    def has_foreign(self) -> bool:
        return any(foreign.is_foreign(place.value) for place in self.leaves)

    def begin(self, trace: Trace) -> None:
        """Sees the trace before the function runs."""

    def finish(self, trace: Trace, returned: Any, stores: list[results.Recipe]) -> results.Results:
        return results.Results(trace, returned, stores)

    def invoke(self, function: Callable[..., Any], leaves: Mapping[Place, Any]) -> Any:
        """Calls a function with each leaf replaced."""

        def rebuilt(place: Place) -> Any:
            if place not in self.containers:
                return leaves.get(place, place.value)
            made = rebuilder(place.value)([rebuilt(child) for child in place.children])
            self._copies.append((place, made, parts_of(made)))
            return made

        given, count = list(map(rebuilt, self.arguments)), self.pattern.positional_count
        return function(
            *given[:count], **dict(zip(self.pattern.keywords, given[count:], strict=True))
        )

    def refuse_changed_containers(self) -> None:
        for place, made, before in self._copies:
            now, before = parts_of(made) or {}, before or {}
            if list(now) != list(before) or any(now[key] is not before[key] for key in now):
                raise _C.ArgumentError(
                    f"the function changes the {type(made).__name__} '{place.name}', which later "
                    "calls would not do. Return the new entries, or update arrays in place."
                )


def _is_torch(x: Any) -> bool:
    """Whether it is PyTorch, or a module, function or object of it."""
    return "torch" in map(package_of, (x, *type(x).__mro__))


def _start_trace(call: Call, foreignness: Foreignness | None, assumed: _Assumptions) -> Trace:
    """Chooses the libraries and the device, and starts again if what is captured says otherwise."""
    given = [place.value for place in call.leaves if is_array(place.value)]
    tensors = list(filter(is_tensor, given))
    is_placed = any(x.dim() for x in tensors)
    as_numpy = foreignness is not None and foreignness.as_numpy
    uses_torch = bool(tensors or assumed.met)
    host: results.CompilingHost
    if uses_torch:
        from shapefuse._jit.torch.dialect import TorchDialect
        from shapefuse._jit.torch.host import TorchHost

        host = TorchHost(call.pattern, [*tensors, *filter(is_tensor, assumed.met)])
    else:
        host = NumpyHost()
    trace = Trace(call.state, host, assumed.shares_arrays)
    if uses_torch and not as_numpy:
        trace.dialect = TorchDialect(trace)
    else:
        trace.dialect = NumpyDialect(trace, foreignness is not None and foreignness.rebinds)

    call.state.counters = dict.fromkeys(assumed.counters, trace.dialect.argument)

    def notice(x: Any) -> None:
        if as_numpy and _is_torch(x):
            raise SpeaksTorch
        if (is_tensor(x) and x.is_cuda) if uses_torch else _is_torch(x):
            raise _Restart(assumed._replace(met=(x,)))

    if as_numpy or not (is_placed or host.cuda_index >= 0 or (given and not tensors)):
        call.state.notice = notice
    return trace


@contextlib.contextmanager
def _running(trace: Trace) -> Iterator[None]:
    """The surroundings in which the function is traced."""
    try:
        _C.set_tracing(True)
        with trace.dialect.tracing():
            yield
    except _C.Error as error:
        error.args = (f"{error}{users_line(error.__traceback__)}",)
        raise
    finally:
        _C.set_tracing(False)


def _undo_traced_stores(trace: Trace, changes: list[Change]) -> list[str]:
    """Gives the names of the places."""

    def holds_traced(x: Any, depth: int = 4) -> bool:
        parts = (parts_of(x) or {}).values() if depth else ()
        return results.is_traced(trace, x) or any(holds_traced(each, depth - 1) for each in parts)

    stores = [change for change in changes if holds_traced(change.now)]
    for change in stores:
        change.undo()
    return [change.name for change in stores]


def _without_scratch(trace: Trace) -> Iterator[Change]:
    """Gives the changes, but undoes those to what the library works out anew for each call."""
    for change in list(trace.state.writes.changes()):
        is_read = any(trace.state.read_and_changed([change]))
        if trace.dialect.is_scratch(change.holder, change.key) and not is_read:
            change.undo()
        else:
            yield change


class _Outcome(NamedTuple):
    returned: Any
    stores: list[results.Recipe]
    counters: frozenset[str]
    unsettled: str | None  # why the trace serves no later call


def _run_function(call: Call, trace: Trace) -> _Outcome:
    stand_ins = {place: trace.dialect.argument(place) for place in call.leaves}
    state, observer = call.state, Observer(trace, stand_ins)
    try:
        for place in call.others:
            state.watch(place)
        state.capture(call.function, getattr(call.function, "__name__", "self"))
        with _running(trace):
            returned = call.invoke(functools.partial(observer.run, call.function), stand_ins)
        observer.readings.refuse([returned])
        read_within(state, returned, Effect.ENTRIES, refuses=False)
    finally:
        changes = list(_without_scratch(trace))
        in_lent = [change for change in changes if stores.is_made_again(state, change)]
        changes = [change for change in changes if not stores.is_made_again(state, change)]
        made_again = stores.recipes(state, in_lent)
        for change in in_lent:
            change.undo()
        stored = _undo_traced_stores(trace, changes)
    if changes or state.has_changed_context or any(x.first_write for x in trace.inputs):
        state.note_effect()
    if stored:
        raise _C.ArgumentError(
            f"the function stores a traced value in '{stored[0]}', which only the call that "
            "is traced would do. Return the value, update an array in place, pass the object "
            "that holds it as an argument, or use sf.compile."
        )
    made_again += results.attribute_stores(trace, stand_ins.values())
    observer.readings.refuse([change.now for change in in_lent])
    call.refuse_changed_containers()
    observer.calls.require_settings()
    state.require_distinct_keys()
    state.require_library_code()
    outcome = _Outcome(returned, made_again, frozenset(stores.counters(state, in_lent)), None)
    if observer.missed_some:
        return outcome._replace(unsettled="a debugger stopped in it")
    if name := next(state.read_and_changed(changes), None):
        return outcome._replace(unsettled=f"it both reads and changes '{name}'")
    for change in changes:
        warnings.warn(
            f"the function changed '{change.name}' while sf.jit traced it. Later calls do not run "
            "its Python code, so they do not change that.",
            stacklevel=2,
        )
    return outcome


def _trace(
    call: Call, options: Mapping[str, Any], foreignness: Foreignness | None, assumed: _Assumptions
) -> Traced:
    trace, pattern = _start_trace(call, foreignness, assumed), call.pattern
    call.begin(trace)
    with trace.active():
        returned, made_again, counters, unsettled = _run_function(call, trace)
        if not counters <= assumed.counters:
            raise _Restart(assumed._replace(counters=counters | assumed.counters))
        made = call.finish(trace, returned, made_again)
        if updates.needs_shared_arrays(trace):
            raise _Restart(assumed._replace(shares_arrays=True))
        trace.watch_unread_arrays()
        compiled = cast(results.CompilingHost, trace.host).compile(trace, made, options)
    _stats.traces["jit"] += 1
    run = updates.whole_call(trace, compiled)
    if foreignness is not None:
        inputs = [(each.place, each.first_write) for each in trace.inputs if each.place]
        names = {place.slot: place.name for place, _ in inputs}
        run = foreign.with_loans(run, names, [place.slot for place, write in inputs if write])
    slots, subjects = pattern.slots(), pattern.subjects()
    traced = Traced(
        pattern.compile(run), results.Compiled(run, compiled.programs), slots, subjects, unsettled
    )
    call.state.release()
    return traced


def trace_call(
    make_call: Callable[[], Call], options: Mapping[str, Any], foreignness: Foreignness | None
) -> Traced:
    assumed = _Assumptions()
    while True:
        call = make_call()
        try:
            return _trace(call, options, foreignness, assumed)
        except BaseException as error:
            if isinstance(error, _Restart | SpeaksTorch) or call.state.refuses_effects:
                for change in list(call.state.writes.changes()):  # the next trace makes them again
                    change.undo()
            if not isinstance(error, _Restart):
                raise
            assumed = error.assumptions
