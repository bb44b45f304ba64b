"""Following the instructions that a function runs while it is traced.

Before each one, the observer tells the state what is about to be read or written, and replaces
operands by their stand-ins. It does that on the frame's own stack, so no other thread sees them.
"""

import contextlib
import contextvars
import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._jit.core import kinds, monitor
from shapefuse._jit.core.bytecode import Instruction, instructions
from shapefuse._jit.core.clock import Readings
from shapefuse._jit.core.code import Owner, owner_of
from shapefuse._jit.core.kinds import CONTAINERS, Effect, is_value
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.core.pattern import MISSING
from shapefuse._jit.core.results import is_traced
from shapefuse._jit.core.stand_ins import stand_in
from shapefuse._jit.core.state import cannot_guard, member_of
from shapefuse._jit.core.trace import Trace

_EMPTY = object()  # for a slot of the stack that holds nothing
_BY_NAME = ("getattr", "hasattr", "__getattribute__")
_BY_KEY = ("get", "__getitem__", "__contains__")
_STORES_BY_NAME = ("setattr", "delattr", "__setattr__", "__delattr__")
_DIVISIONS = ("/", "/=", "//", "//=", "%", "%=")
_ADDS = ("append", "appendleft", "add", "insert")


def _python_function(callee: Any) -> types.FunctionType | None:
    """The code that a call runs, unless that is in C."""
    if type(callee) is types.FunctionType:
        return callee
    found = [member_of(type(callee), "__call__")]
    if issubclass(type(callee), type) and not issubclass(callee, (*CONTAINERS, tuple)):
        found += (member_of(callee, name) for name in ("__init__", "__new__"))
    functions = (getattr(each, "__func__", each) for each in found)
    return next((each for each in functions if type(each) is types.FunctionType), None)


def _divides_by_zero(a: Any, b: Any) -> bool:
    a, b = scalar_in(a), scalar_in(b)
    given = {type(a), type(b)}
    if Scalar not in given or not given <= {Scalar, int, float}:
        return False
    return b.is_zero_divisor() if type(b) is Scalar else b == 0


def _is_users(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) is Owner.USER


class Observer:
    """Its methods that are named in bytecode.py each take a frame, an instruction and operands."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._state = trace, trace.state
        self.readings = Readings()
        self.missed_some = False
        self._frames: dict[FrameType, dict[int, Instruction]] = {}  # those that are followed
        self._eager: set[FrameType] = set()  # those of them that must make real arrays
        self._new_code: set[int] = set()  # of functions that are made during the trace
        self._originals: dict[int, Any] = {}  # of captured arrays' stand-ins, by id
        self._awaited: dict[FrameType, tuple[Instruction, str]] = {}  # results from a clock
        self._settings: dict[Any, str] = {}
        self._is_paused = False
        self._raised: BaseException | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            self._frames[sys._getframe()] = {}
            return function(*args, **kwargs)

        try:
            with monitor.reporting(self):
                return sys.call_tracing(call, ())  # which works at a debugger's prompt too
        finally:
            self._frames.clear()
            self._eager.clear()
            self._awaited.clear()
            if self._raised is not None:  # the function may have caught it
                raise self._raised

    def require_settings(self) -> None:
        """Outside the trace, since the function may have set them for a while."""
        for (function, arguments), name in self._settings.items():
            ask = functools.partial(function, *arguments) if arguments else function
            with contextlib.suppress(TypeError, RuntimeError):
                if is_value(answer := ask()) or type(answer) is set:
                    self._trace.pattern.setting(ask, name)

    # What the interpreter reports

    def enter(self, frame: FrameType) -> bool:
        if frame in self._frames or self._is_paused:
            return not self._is_paused
        code, function, state = frame.f_code, _C.frame_function(frame), self._state
        is_new = id(code) in self._new_code and id(function) not in state.objects
        first = _C.frame_variable(frame, 0) if code.co_argcount and _is_users(frame) else None
        is_known = is_new or id(function) in state.objects or id(first) in state.objects
        if not (is_known or frame.f_back in self._frames):
            return False
        self._frames[frame] = instructions(code)
        if code.co_name == "__array__" or frame.f_back in self._eager:
            self._eager.add(frame)
        if not is_new and code.co_name != "<module>":
            if first is not None and id(function) not in state.objects:
                state.read_special_method(type(first), function)
            state.enter(function, _is_users(frame))
        return True

    def step(self, frame: FrameType, offset: int) -> None:
        try:
            if self._awaited and frame in self._awaited:
                self._take_reading(frame, offset)
            if frame in self._frames and (at := self._frames[frame].get(offset)):
                operands = _C.frame_operands(frame, at.first, at.count, _EMPTY)
                getattr(self, at.action)(frame, at, *operands)
        except BaseException as error:
            self._raised = self._raised or error
            raise

    # Stand-ins

    def _has_stand_ins(self, frame: FrameType) -> bool:
        return _is_users(frame) and frame not in self._eager

    def _traced(self, x: Any, depth: int = 3) -> Any:
        """With stand-ins for the captured arrays in it."""
        kind = type(x)
        if kind in (list, tuple, dict):
            parts = list(x.values() if kind is dict else x) if depth else []
            made = [each if is_value(each) else self._traced(each, depth - 1) for each in parts]
            if all(map(lambda a, b: a is b, made, parts)):
                return x
            self._state.read_entries(x)
            return dict(zip(x, made, strict=True)) if kind is dict else kind(made)
        if not hasattr(kind, "__dlpack__") or self._state.place_of(x) is None:
            return x
        other = self._trace.dialect.stand_in(x)
        self._originals[id(other)] = x
        return other

    def _substitute(
        self, frame: FrameType, first: int, operands: Sequence[Any], depth: int = 0
    ) -> list[Any]:
        if not self._has_stand_ins(frame):
            return list(operands)
        made = [self._traced(x, depth) for x in operands]
        for position, x in enumerate(made):
            if x is not operands[position]:
                _C.replace_operand(frame, first + position, x)
        return made

    def _store_original(self, frame: FrameType, at: Instruction, stored: Sequence[Any]) -> None:
        """`total += x` stores the array that it has just updated."""
        if stored and id(stored[0]) in self._originals:
            _C.replace_operand(frame, at.first, self._originals[id(stored[0])])

    # The clock

    def _follow_clock(self, frame: FrameType, at: Instruction, operands: Sequence[Any]) -> None:
        if source := self.readings.source_among(operands):
            if any(is_traced(self._trace, x) or hasattr(type(x), "__dlpack__") for x in operands):
                raise self.readings.refusal(source)
            self._awaited[frame] = at, source

    def _take_reading(self, frame: FrameType, offset: int) -> None:
        at, source = self._awaited[frame]
        if offset == at.following:
            (result,) = _C.frame_operands(frame, at.first, 1, None)
            if result is not None and not callable(result) and not at.is_discarded:
                _C.replace_operand(frame, at.first, self.readings.add(result, source))
        if offset >= at.following or offset in self._frames[frame]:
            del self._awaited[frame]

    # Variables and attributes

    def load_global(self, frame: FrameType, at: Instruction) -> None:
        self._state.read_global(frame.f_globals, at.name, "", at.is_augmented)

    def store_global(self, frame: FrameType, at: Instruction, *stored: Any) -> None:
        self._store_original(frame, at, stored)
        self._state.write_global(frame.f_globals, at.name, "", at.is_augmented)

    def load_cell(self, frame: FrameType, at: Instruction) -> None:
        self._state.read_cell(_C.frame_variable(frame, at.argument), at.name, at.is_augmented)

    def store_cell(self, frame: FrameType, at: Instruction, *stored: Any) -> None:
        self._store_original(frame, at, stored)
        self._state.write_cell(_C.frame_variable(frame, at.argument), at.name, at.is_augmented)

    def load_attribute(self, frame: FrameType, at: Instruction, x: Any) -> None:
        if issubclass(type(x), types.ModuleType):
            if self._has_stand_ins(frame) and (other := self._trace.dialect.stand_in(x)) is not x:
                _C.replace_operand(frame, at.first, x := other)
        elif hasattr(type(x), "__dlpack__"):
            (x,) = self._substitute(frame, at.first, [x])
            self._state.read_within(x, Effect.ENTRIES)
        elif self.readings.source_among([x], 0):
            self._follow_clock(frame, at, [x])
        self._state.read_attribute(x, at.name, at.is_augmented)

    def load_inherited(self, _frame: FrameType, at: Instruction, *operands: Any) -> None:
        x = operands[-1]
        self._state.read_inherited(x if issubclass(type(x), type) else type(x), at.name)

    def store_attribute(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        self._store_original(frame, at, operands[:-1])
        self._state.write_attribute(operands[-1], at.name, at.is_augmented)

    def make_function(self, _frame: FrameType, _at: Instruction, code: types.CodeType) -> None:
        self._new_code.add(id(code))

    # Containers and operators

    def load_item(self, frame: FrameType, at: Instruction, x: Any, key: Any) -> None:
        if issubclass(type(x), (*CONTAINERS, tuple)) and (
            is_value(key) or issubclass(type(x), dict)
        ):
            self.readings.refuse([key])
            self._state.read_entry(x, key, at.is_augmented)
        else:
            self.operate(frame, at, x, key)

    def store_item(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        x, key = operands[-2:]
        if issubclass(type(x), CONTAINERS):
            self._store_original(frame, at, operands[:-2])
            self._state.write_entry(x, key, at.is_augmented)
        elif _python_function(member_of(type(x), "__setitem__")) and not is_traced(self._trace, x):
            self._store_original(frame, at, operands[:-2])
        else:
            self.readings.refuse(operands)
            self.operate(frame, at, *operands)

    def store_slice(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        self.readings.refuse(operands[2:])
        self.operate(frame, at._replace(is_discarded=True), *operands)

    def contains(self, frame: FrameType, at: Instruction, key: Any, x: Any) -> None:
        self._state.pin(key)
        if issubclass(type(x), dict):
            self.load_item(frame, at, x, key)
        else:
            self.operate(frame, at, key, x)

    def same(self, _frame: FrameType, _at: Instruction, a: Any, b: Any) -> None:
        """Two captured objects that differ now may be one later."""
        state = self._state
        one, other = state.place_of(a), state.place_of(b)
        if (
            one
            and other
            and a is not b
            and type(a) is type(b)
            and state.is_first_read(a, ("is", id(b)))
        ):
            first, second = one.slot, other.slot
            state.pattern.require_answer(lambda *slots: slots[first] is slots[second], one.name)

    def operate(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        state, first = self._state, operands[0]
        if at.name in _DIVISIONS and _is_users(frame) and _divides_by_zero(*operands):
            for depth in (at.first, at.first + 1):  # so that Python raises its error
                _C.replace_operand(frame, depth, 0)
        if not all(map(is_value, operands)):
            # Lists are only joined or compared, unless they meet an array.
            meets_array = any(is_traced(self._trace, x) or id(x) in state.arrays for x in operands)
            given = self._substitute(frame, at.first, operands, 3 * meets_array)
            if at.name == "+=" and issubclass(type(first), CONTAINERS):
                state.may_change(given.pop(0))
            if at.name in ("==", "!=") and len(operands) == 2:
                self.same(frame, at, *operands)
            for x in given:
                depth = Effect.ENTRIES if kinds.is_plain_class(type(x)) else Effect.ARGUMENTS
                is_joined = at.name in ("+", "+=", "*", "|", "") and not meets_array
                is_namespace = type(x) is types.SimpleNamespace
                state.read_within(x, Effect.ENTRIES if is_joined and not is_namespace else depth)
        if self.readings and not issubclass(type(first), list | tuple):
            is_text = type(first) is str
            self._follow_clock(frame, at, operands if not is_text else [first])

    def unpack(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        for x in self._substitute(frame, at.first, operands):
            self._state.read_within(x, Effect.ENTRIES)

    def match_class(self, _frame: FrameType, _at: Instruction, x: Any, *_pattern: Any) -> None:
        self._state.read_within(x, Effect.ARGUMENTS, refuses=False)

    def test(self, frame: FrameType, at: Instruction, x: Any) -> None:
        if source := self.readings.source_among([x], 0):
            raise self.readings.refusal(source)
        if hasattr(type(x), "__len__") and not kinds.is_plain_class(type(x)):
            self.unpack(frame, at, x)

    def format(self, _frame: FrameType, _at: Instruction, x: Any, *_specification: Any) -> None:
        self._state.read_within(x, Effect.ENTRIES, refuses=False)

    def hand_over(self, frame: FrameType, at: Instruction, x: Any) -> None:
        """Code in C may be what receives it, as in `sum(w for w in weights)`."""
        if id(x) in self._state.arrays and type(x) is np.ndarray:
            if frame not in self._eager:
                _C.replace_operand(frame, at.first, x := self._traced(x))
            self._state.read_within(x, Effect.ENTRIES)

    # Calls

    def call(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        callee = operands[0] is _EMPTY
        self._call(frame, at, at.first + callee, operands[callee:], False)

    def call_unpacked(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        callee = operands[0] is _EMPTY
        start = at.first + callee + 1
        self.unpack(frame, at._replace(first=start), *operands[callee + 1 :])
        given = _C.frame_operands(frame, start - 1, at.count - callee, _EMPTY)
        self._call(frame, at, start - 1, given, True)

    def _call(
        self, frame: FrameType, at: Instruction, slot: int, operands: Sequence[Any], is_packed: bool
    ) -> None:
        """`operands` start with the callee, which is at `slot` on the stack."""
        callee, bound, keywords = _unbound(operands[0])
        function = _python_function(callee)
        owner = Owner.OPAQUE if function is None else owner_of(function.__code__.co_filename)
        is_replaced = (
            self._has_stand_ins(frame) and self._trace.dialect.stand_in(callee) is not callee
        )
        if owner is Owner.SILENT or (owner < Owner.OPAQUE and not is_replaced):
            return

        def arguments(given: Sequence[Any]) -> list[Any]:
            listed = [*bound]
            for x in given:
                if is_packed and type(x) in (tuple, list, dict):
                    listed += x.values() if type(x) is dict else x
                elif x is not _EMPTY:
                    listed.append(x)
            return [*listed, *keywords.values()]

        given, other = arguments(operands[1:]), callee
        if function is None:
            self._trace.dialect.note_call(callee, given)
        if type(callee) is kinds.CACHED_FUNCTION:
            other = self._through_cache(callee, given, at.is_discarded)
        elif (
            depth := self._depth(frame, at, callee, given) if function is None else Effect.ARGUMENTS
        ):
            lists = 3 * (depth is Effect.ARGUMENTS and kinds.package_of(callee) != "heapq")
            given = arguments(self._substitute(frame, slot + 1, operands[1:], lists or is_packed))
            for x in given:
                self._state.read_within(x, depth)
            if depth is Effect.ARGUMENTS:
                self._follow_clock(frame, at, given)
        if other is callee and self._has_stand_ins(frame):
            other = self._trace.dialect.stand_in(stand_in(callee, given))
        if other is not callee:
            _C.replace_operand(frame, slot, functools.partial(other, *bound, **keywords))

    def _depth(
        self, frame: FrameType, at: Instruction, callee: Any, given: list[Any]
    ) -> Effect | None:
        """How much of its arguments a function in C reads, other than what is dealt with here."""
        state, name = self._state, getattr(callee, "__name__", "")
        is_method = type(callee) in kinds.C_METHODS and bool(given)
        is_built_in = is_method or kinds.package_of(callee) == "builtins"
        if is_built_in and len(given) > 1 and isinstance(given[1], str):
            if name in _BY_NAME:
                return state.read_attribute(given[0], given[1])
            if name in _STORES_BY_NAME:
                return state.write_attribute(given[0], given[1])
        if callee is vars and given:
            return state.read_attribute(given[0], "__dict__")
        if callee is globals:
            return state.capture(frame.f_globals, "globals()")
        if callee is id or callee is hash:
            return state.pin(given[0]) if given else None
        if issubclass(type(callee), weakref.ref):
            state.referent(callee)
            return None
        if is_method:
            return self._method_depth(at, callee, given)
        effect = kinds.effect_of(callee)
        if effect is Effect.SETTING and all(map(is_value, given)):
            asker = frame.f_globals.get("__name__", "")
            if not asker.startswith("torch.") or asker.startswith("torch.backends"):
                self._settings[callee, tuple(given)] = f"{kinds.name_of(callee)}()"
        elif effect is Effect.CLOCK:
            self._awaited[frame] = at, kinds.name_of(callee)
        elif effect is Effect.UNKNOWN and not _only_reports(at, callee, given):
            what = kinds.name_of(callee)
            is_random = what in ("os.urandom", "os.getrandom")
            raise cannot_guard(f"{'a random generator, seeded by ' * is_random}{what}")
        elif effect is not Effect.NOTHING:
            return Effect.ENTRIES if effect is Effect.ENTRIES else Effect.ARGUMENTS
        return None

    def _method_depth(self, at: Instruction, method: Any, given: list[Any]) -> Effect | None:
        state, name, (x, *rest) = self._state, method.__name__, given
        kind = type(x)
        if issubclass(kind, dict) and name in _BY_KEY and rest:
            return state.read_entry(x, rest[0])
        if issubclass(method.__objclass__, CONTAINERS):
            state.may_change(x)
            if not at.is_discarded and name not in _ADDS:
                state.read_within(x, Effect.ENTRIES)
            for each in () if name in _ADDS else rest:
                state.read_within(each, Effect.ENTRIES, refuses=name in ("extend", "update"))
            return None
        if kind is contextvars.ContextVar:
            return state.read_variable(x) if name == "get" else None
        if name == "seed" and kinds.package_of(method.__objclass__) == "random" and None in rest:
            raise cannot_guard("a random generator that has no seed")
        is_quiet = at.is_discarded and all(map(is_value, rest)) and not is_traced(self._trace, x)
        is_report = name in ("write", "flush", "__enter__", "__exit__", "acquire", "release")
        if is_report or (is_quiet and not hasattr(kind, "__dlpack__") and "seed" not in name):
            return None
        effect = kinds.effect_of(method.__objclass__)
        if effect is Effect.UNKNOWN and state.place_of(x) is None:
            raise cannot_guard(kinds.name_of(method.__objclass__))
        return None if method.__objclass__ is object and name == "__init__" else Effect.ARGUMENTS

    def _through_cache(self, cached: Any, given: list[Any], is_discarded: bool) -> Any:
        """What to call for a function under functools.cache. Every call asks the cache again, and
        it never learns of a traced value."""
        state, name = self._state, getattr(cached, "__name__", "cache")

        def is_fixed(x: Any) -> bool:
            if type(x) is tuple:
                return all(map(is_fixed, x))
            is_number = isinstance(scalar_in(x), Scalar)
            return is_number or is_value(x) or kinds.is_code(x) or bool(state.place_of(x))

        def fixed(x: Any) -> Any:
            state.pin(x)
            if isinstance(number := scalar_in(x), Scalar):
                return number.kind(number)
            return tuple(map(fixed, x)) if isinstance(x, tuple) and not is_value(x) else x

        def ask(*args: Any, **kwargs: Any) -> Any:
            again = functools.partial(
                cached, *map(fixed, args), **{key: fixed(x) for key, x in kwargs.items()}
            )
            self._is_paused = True
            try:
                with self._trace.dialect.untraced():
                    answer = again()
            finally:
                self._is_paused = False
            question = cached, again.args, tuple(again.keywords.items())
            if not is_discarded and state.is_first_read(cached, question):
                state.ask_again(again, answer, f"{name}()")
            return answer

        is_kept = cached.cache_parameters()["maxsize"] != 0 and all(map(is_fixed, given))
        if not is_kept:
            state.capture(cached.__wrapped__, name)
        return ask if is_kept else cached.__wrapped__


def _unbound(callee: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """What a call comes down to, and the arguments that are bound to that."""
    bound: list[Any] = []
    keywords: dict[str, Any] = {}
    while True:
        kind = type(callee)
        if kind is types.MethodType:
            callee, bound = callee.__func__, [callee.__self__, *bound]
        elif issubclass(kind, functools.partial):
            callee, bound, keywords = (
                callee.func,
                [*callee.args, *bound],
                callee.keywords | keywords,
            )
        elif issubclass(kind, _C.Dispatcher):
            callee = callee._function
        elif kind in kinds.BOUND_C_METHODS and (x := kinds.bound_object(callee)) is not None:
            members = (vars(base).get(callee.__name__, MISSING) for base in type(x).__mro__)
            method = next((each for each in members if type(each) in kinds.C_METHODS), None)
            return (callee, bound, keywords) if method is None else (method, [x, *bound], keywords)
        else:
            return callee, bound, keywords


def _only_reports(at: Instruction, callee: Any, given: list[Any]) -> bool:
    """Whether a call that could do anything can give nothing back."""
    if callee is open:
        return any(mode in ("a", "w", "x", "ab", "wb", "at", "wt") for mode in given[1:])
    answers_by_raising = kinds.package_of(callee) == "posix"  # as in os.path.exists
    return at.is_discarded and all(map(is_value, given)) and not answers_by_raising
