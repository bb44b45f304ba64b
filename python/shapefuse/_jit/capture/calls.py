"""What a call reads when it goes to code that is not followed, such as a function in C."""

import abc
import contextlib
import contextvars
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shapefuse import _C
from shapefuse._jit.capture.reach import is_buffer, read_within
from shapefuse._jit.core import kinds
from shapefuse._jit.core.code import is_users_class
from shapefuse._jit.core.kinds import CONTAINERS, Effect, is_value, member_of
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.core.state import cannot_guard
from shapefuse._jit.core.trace import Trace

_LOADS_BY_NAME = ("getattr", "hasattr", "__getattribute__")
_STORES_BY_NAME = ("setattr", "delattr", "__setattr__", "__delattr__")
_LOADS_BY_KEY = ("get", "__getitem__", "__contains__")
_ADDS = ("append", "appendleft", "add", "insert")
_REPORTS = ("write", "flush", "__enter__", "__exit__", "acquire", "release")
_WRITING_MODES = ("a", "w", "x", "ab", "wb", "at", "wt")


class Callee(NamedTuple):
    """What a call comes down to, and the arguments that are bound to that."""

    function: Any
    args: tuple[Any, ...] = ()
    keywords: Any = types.MappingProxyType({})


def unbound(callee: Any) -> Callee:
    kind = type(callee)
    if kind is types.MethodType:
        outer = Callee(callee.__func__, (callee.__self__,))
    elif issubclass(kind, functools.partial):
        outer = Callee(callee.func, callee.args, callee.keywords)
    elif issubclass(kind, _C.Dispatcher):
        outer = Callee(callee._function)
    elif kind in kinds.BOUND_C_METHODS and (x := kinds.bound_object(callee)) is not None:
        members = (vars(base).get(callee.__name__) for base in type(x).__mro__)
        methods = [Callee(each, (x,)) for each in members if type(each) in kinds.C_METHODS]
        return methods[0] if methods else Callee(callee)
    else:
        return Callee(callee)
    inner = unbound(outer.function)
    return Callee(inner.function, inner.args + outer.args, {**inner.keywords, **outer.keywords})


def python_function(callee: Any) -> types.FunctionType | None:
    """The code that a call runs, unless that is in C."""
    if type(callee) is types.FunctionType:
        return callee
    found = [member_of(type(callee), "__call__")]
    if issubclass(type(callee), type) and not issubclass(callee, (*CONTAINERS, tuple)):
        found += (member_of(callee, name) for name in ("__init__", "__new__"))
    functions = (getattr(each, "__func__", each) for each in found)
    return next((each for each in functions if type(each) is types.FunctionType), None)


def _only_reports(function: Any, given: list[Any], is_discarded: bool) -> bool:
    """Whether a call that could do anything can give nothing back."""
    if function is open:
        return any(type(mode) is str and mode in _WRITING_MODES for mode in given[1:2])
    answers_by_raising = kinds.package_of(function) == "posix"  # as in os.path.exists
    return is_discarded and all(map(is_value, given)) and not answers_by_raising


class Calls:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._state = trace, trace.state
        self._settings: dict[Any, str] = {}
        self.is_in_cache = False  # whether a cached function is running

    def note(
        self, function: Any, given: list[Any], namespace: dict[str, Any], is_discarded: bool
    ) -> Effect:
        """Deals with a call of a function in C from code with these globals, or refuses it. What
        is left for the caller is the clock, or how much of the arguments is read."""
        self._trace.dialect.note_call(function, given)
        if self._is_lookup(function, given, namespace):
            return Effect.NOTHING
        if type(function) in kinds.C_METHODS and given:
            return self._note_method(function, given[0], given[1:], is_discarded)
        if function is np.datetime64 and given[:1] in (["now"], ["today"]):
            return Effect.CLOCK
        effect, name = kinds.effect_of(function), kinds.name_of(function)
        if effect is Effect.REPORTS:
            self._state.note_effect()
            return Effect.NOTHING
        if effect is Effect.UNKNOWN:
            if _only_reports(function, given, is_discarded):
                self._state.note_effect()
                return Effect.NOTHING
            is_random = name in ("os.urandom", "os.getrandom")
            raise cannot_guard(f"a random generator that uses {name}" if is_random else name)
        if effect is not Effect.SETTING:
            return effect
        asker = namespace.get("__name__", "")  # most of PyTorch asks only so as to restore them
        is_wanted = not asker.startswith("torch.") or asker.startswith("torch.backends")
        if is_wanted and all(map(is_value, given)):
            self.note_setting(function, given)
        return Effect.ARGUMENTS

    def note_setting(self, function: Any, given: list[Any]) -> None:
        self._settings[function, tuple(given)] = f"{kinds.name_of(function)}()"

    def require_settings(self) -> None:
        """For after the trace, since the function may have set them for a while."""
        for (function, arguments), name in self._settings.items():
            ask = functools.partial(function, *arguments) if arguments else function
            with contextlib.suppress(TypeError, RuntimeError):
                if is_value(answer := ask()) or type(answer) is set:
                    self._trace.pattern.setting(ask, name)

    def _is_lookup(self, function: Any, given: list[Any], namespace: dict[str, Any]) -> bool:
        """Deals with the functions that do what an instruction would."""
        state, name = self._state, getattr(function, "__name__", "")
        is_built_in = type(function) in kinds.C_METHODS or kinds.package_of(function) == "builtins"
        is_by_name = is_built_in and len(given) > 1 and isinstance(given[1], str)
        if is_by_name and name in _LOADS_BY_NAME:
            state.read_attribute(given[0], given[1])
            if hasattr(type(given[0]), "__dlpack__"):
                read_within(state, given[0], Effect.ENTRIES)
        elif is_by_name and name in _STORES_BY_NAME:
            state.write_attribute(given[0], given[1])
        elif function in (isinstance, issubclass) and len(given) > 1:
            self._note_abstract_test(given[0], given[1], function is isinstance)
        elif function is vars and given:
            state.read_attribute(given[0], "__dict__")
        elif function is globals:
            state.capture(namespace, "globals()")
        elif (function is id or function is hash) and given:
            state.pin(given[0])
        elif issubclass(type(function), weakref.ref):
            state.referent(function)
        else:
            return False
        return True

    def _note_abstract_test(self, x: Any, bases: Any, is_object: bool) -> None:
        """A class can be registered later, and an object can gain what a protocol asks for."""
        state, kind = self._state, type(x) if is_object else x
        for base in bases if type(bases) is tuple else [bases]:
            if not (isinstance(base, abc.ABCMeta) and is_users_class(base)):
                continue
            if getattr(base, "_is_protocol", False):
                for each in filter(is_users_class, base.__mro__):
                    for key in (*vars(each), *vars(each).get("__annotations__", ())):
                        if not key.startswith("_"):
                            state.read_attribute(x, key)
            elif isinstance(kind, type) and state.is_first_read(base, kind):
                ask = functools.partial(issubclass, kind, base)
                self._trace.pattern.setting(ask, f"what is registered with {base.__name__}")

    def _note_method(self, method: Any, x: Any, rest: list[Any], is_discarded: bool) -> Effect:
        name, base = method.__name__, method.__objclass__
        if issubclass(base, CONTAINERS):
            self._note_container_method(name, x, rest, is_discarded)
            return Effect.NOTHING
        if base is contextvars.ContextVar:
            self._state.read_variable(x)
            return Effect.NOTHING
        if name == "seed" and kinds.package_of(base) == "random" and None in rest:
            raise cannot_guard("a random generator that has no seed")
        holds_data = hasattr(type(x), "__dlpack__") or is_buffer(x) or name == "seed"
        is_quiet = is_discarded and all(map(is_value, rest)) and not holds_data
        if is_quiet or name in _REPORTS:
            if kinds.package_of(base) != "torch":
                self._state.note_effect()
            return Effect.NOTHING
        if kinds.effect_of(base) is Effect.UNKNOWN and self._state.place_of(x) is None:
            raise cannot_guard(kinds.name_of(base))
        return Effect.ARGUMENTS

    def _note_container_method(
        self, name: str, x: Any, rest: list[Any], is_discarded: bool
    ) -> None:
        state = self._state
        if issubclass(type(x), dict) and name in _LOADS_BY_KEY and rest:
            state.read_entry(x, rest[0])
            return
        state.rearrange(x)
        if name in _ADDS:
            return
        if name == "sort" or not is_discarded:
            read_within(state, x, Effect.ARGUMENTS if name == "sort" else Effect.ENTRIES)
        for each in rest:
            if name in ("index", "count", "remove", "__contains__"):
                state.pin(each)
            read_within(state, each, Effect.ENTRIES, refuses=name in ("extend", "update"))

    def through_cache(
        self, cached: Any, given: list[Any], is_discarded: bool
    ) -> Callable[..., Any]:
        """What to call for a function under functools.cache. Every call asks the cache again, and
        it never learns of a traced value."""
        name = getattr(cached, "__name__", "cache")
        if cached.cache_parameters()["maxsize"] == 0 or not all(map(self._is_lasting, given)):
            self._state.capture(cached.__wrapped__, name)
            return cached.__wrapped__

        def ask(*args: Any, **kwargs: Any) -> Any:
            keywords = {key: self._fixed(x) for key, x in kwargs.items()}
            again = functools.partial(cached, *map(self._fixed, args), **keywords)
            self.is_in_cache = True
            try:
                with self._trace.dialect.untraced():
                    answer = again()
            finally:
                self.is_in_cache = False
            question = again.args, tuple(keywords.items())
            if not is_discarded and self._state.is_first_read(cached, question):
                self._state.ask_again(again, answer, f"{name}()")
            return answer

        return ask

    def _is_lasting(self, x: Any) -> bool:
        if type(x) is tuple:
            return all(map(self._is_lasting, x))
        is_number = isinstance(scalar_in(x), Scalar)
        return is_number or is_value(x) or kinds.is_code(x) or bool(self._state.place_of(x))

    def _fixed(self, x: Any) -> Any:
        self._state.pin(x)
        if isinstance(number := scalar_in(x), Scalar):
            return number.kind(number)
        return tuple(map(self._fixed, x)) if type(x) is tuple else x
