"""Following the instructions that a function runs while it is traced.

Before each one, the observer tells the state what is about to be read or written, and replaces
operands by their stand-ins. It does that on the frame's own stack, so no other thread sees them.
"""

import functools
import logging
import math
import re
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._builder import Size
from shapefuse._dtypes import BOOL
from shapefuse._jit.capture import monitor
from shapefuse._jit.capture.bytecode import Instruction, instructions
from shapefuse._jit.capture.calls import Calls, python_function, unbound
from shapefuse._jit.capture.clock import Readings
from shapefuse._jit.capture.reach import read_within
from shapefuse._jit.core import kinds
from shapefuse._jit.core.code import Owner, followed, has_effects, owner_of
from shapefuse._jit.core.kinds import CONTAINERS, Effect, is_value, member_of
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.core.pattern import Place, is_array
from shapefuse._jit.core.results import is_traced
from shapefuse._jit.core.stand_ins import stand_in, with_eager_class, with_values
from shapefuse._jit.core.trace import Trace

_EMPTY = object()  # for a slot of the stack that holds nothing
_FOLLOWED = followed.__code__
_DIVISIONS = ("/", "/=", "//", "//=", "%", "%=")
_JOINS = ("+", "+=", "*", "|", "")  # the last is a slice or a subscript
_OF_STAND_INS = re.compile(r"\bSym(Int|Float|Bool)\b|symbolic sizes|'Scalar'|Traced(Tensor|Array)")
_NESTING = 3  # how deep in lists captured arrays get stand-ins


def _divides_by_zero(a: Any, b: Any) -> bool:
    a, b = scalar_in(a), scalar_in(b)
    given = {type(a), type(b)}
    if Scalar not in given or not given <= {Scalar, int, float}:
        return False
    return b.is_zero_divisor() if type(b) is Scalar else b == 0


def _is_users(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) is Owner.USER


def _takes_identity(callee: Any, frame: FrameType) -> bool:
    """What it makes of an argument may be compared with what was made outside the function."""
    if callee is id:
        return _is_users(frame)
    return issubclass(type(callee), type) and issubclass(callee, weakref.ref)


class Observer:
    """Its methods that are named in bytecode.py each take a frame, an instruction and operands."""

    def __init__(self, trace: Trace, stand_ins: Mapping[Place, Any]) -> None:
        self._arguments = {id(x): place for place, x in stand_ins.items() if is_array(place.value)}
        self._trace, self._state = trace, trace.state
        self.readings, self.calls = Readings(), Calls(trace)
        self.missed_some = False
        self._frames: dict[FrameType, dict[int, Instruction]] = {}  # those that are followed
        self._eager: set[FrameType] = set()  # those of them that must make real arrays
        self._new_code: set[int] = set()  # of functions that are made during the trace
        self._originals: dict[int, Any] = {}  # of captured arrays' stand-ins, by id
        self._awaited: dict[FrameType, tuple[Instruction, str]] = {}  # results from a clock
        self._raised: BaseException | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            self._frames[sys._getframe()] = {}
            return function(*args, **kwargs)

        try:
            return monitor.run(self, call)
        finally:
            self._frames.clear()
            self._eager.clear()
            self._awaited.clear()
            if self._raised is not None:  # the function may have caught it
                raise self._raised

    # What the interpreter reports

    def enter(self, frame: FrameType) -> bool:
        if frame in self._frames or self.calls.is_in_cache:
            return not self.calls.is_in_cache
        code, function, state = frame.f_code, _C.frame_function(frame), self._state
        is_new = id(code) in self._new_code and id(function) not in state.objects
        first = _C.frame_variable(frame, 0) if code.co_argcount and _is_users(frame) else None
        is_known = is_new or id(function) in state.objects or id(first) in state.objects
        caller = frame.f_back
        if not (is_known or caller in self._frames or (caller and caller.f_code is _FOLLOWED)):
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
                operands = _C.frame_operands(frame, at.first, at.width, _EMPTY)
                getattr(self, at.action)(frame, at, *operands)
        except BaseException as error:
            self._raised = self._raised or error
            raise

    # Stand-ins

    def _has_stand_ins(self, frame: FrameType) -> bool:
        return _is_users(frame) and frame not in self._eager

    def _traced(self, x: Any, depth: int = 0) -> Any:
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
        if at.name == "__class__":
            _C.replace_operand(frame, at.first, with_eager_class(x))
        if issubclass(type(x), types.ModuleType):
            if self._has_stand_ins(frame) and (other := self._trace.dialect.stand_in(x)) is not x:
                _C.replace_operand(frame, at.first, x := other)
        elif hasattr(type(x), "__dlpack__"):
            (x,) = self._substitute(frame, at.first, [x])
            read_within(self._state, x, Effect.ENTRIES)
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
        elif python_function(member_of(type(x), "__setitem__")) and not is_traced(self._trace, x):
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

    def same(self, frame: FrameType, at: Instruction, a: Any, b: Any) -> None:
        """Each argument has a stand-in of its own, though two may be one array."""
        for depth, (x, y) in enumerate([(a, b), (b, a)], at.first):
            if isinstance(number := scalar_in(x), Scalar) and type(y) is number.kind:
                _C.replace_operand(frame, depth, y if number == y else None)
        one, other = (self._arguments.get(id(x)) or self._state.place_of(x) for x in (a, b))
        if a is b or not (one and other and is_array(one.value) and is_array(other.value)):
            return self._tell_apart(a, b)
        _C.replace_operand(frame, at.first, one.value)
        _C.replace_operand(frame, at.first + 1, other.value)
        return self._state.compare_identities(one, other)

    def _show_identities(self, frame: FrameType, slot: int, operands: Sequence[Any]) -> None:
        for position, x in enumerate(operands, slot):
            if place := self._arguments.get(id(x)):
                _C.replace_operand(frame, position, place.value)
                self._state.pin_argument(place)

    def _tell_apart(self, a: Any, b: Any) -> None:
        """Two captured objects that differ now may be one later."""
        one, other = self._state.place_of(a), self._state.place_of(b)
        if one and other and a is not b and type(a) is type(b):
            self._state.compare_identities(one, other)

    def operate(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        first = operands[0]
        if at.name in _DIVISIONS and _is_users(frame) and _divides_by_zero(*operands):
            for depth in (at.first, at.first + 1):  # so that Python raises its error
                _C.replace_operand(frame, depth, 0)
        if not all(map(is_value, operands)):
            self._read_operands(frame, at, operands)
        if self.readings and not issubclass(type(first), list | tuple):
            self._follow_clock(frame, at, [first] if type(first) is str else operands)

    def _read_operands(self, frame: FrameType, at: Instruction, operands: Sequence[Any]) -> None:
        """A list that meets an array becomes one. Other objects' operators are Python code."""
        state = self._state
        meets_array = any(
            hasattr(type(x), "__dlpack__") or is_traced(self._trace, x) for x in operands
        )
        given = self._substitute(frame, at.first, operands, _NESTING * meets_array)
        if at.name == "+=" and issubclass(type(given[0]), CONTAINERS):
            state.rearrange(given.pop(0))
        if at.name in ("==", "!="):
            self._tell_apart(*operands)
        for x in given:
            is_followed = kinds.is_plain_class(type(x)) and type(x) is not types.SimpleNamespace
            is_shallow = is_followed or (at.name in _JOINS and not meets_array)
            read_within(state, x, Effect.ENTRIES if is_shallow else Effect.ARGUMENTS)

    def unpack(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        for x in self._substitute(frame, at.first, operands):
            read_within(self._state, x, Effect.ENTRIES)

    def match_class(self, frame: FrameType, at: Instruction, x: Any, *_pattern: Any) -> None:
        _C.replace_operand(frame, at.first, with_values(x))
        read_within(self._state, x, Effect.ARGUMENTS, refuses=False)

    def test(self, frame: FrameType, at: Instruction, x: Any) -> None:
        if source := self.readings.source_among([x], 0):
            raise self.readings.refusal(source)
        if at.raises_if is not None and (truth := self._truth(x)) is not None:
            reason = f"{frame.f_code.co_filename} would raise at line {frame.f_lineno}"
            goes_on = self._trace.expect(truth != at.raises_if, reason)
            _C.replace_operand(frame, at.first, goes_on != at.raises_if)
        elif hasattr(type(x), "__len__") and not kinds.is_plain_class(type(x)):
            self.unpack(frame, at, x)

    def _truth(self, x: Any) -> Size:
        """Of a traced number or element. Dynamo can raise the function's own error."""
        if self._state.refuses_effects:
            return None
        if isinstance(number := scalar_in(x), Scalar):
            return number.truth()
        view = self._trace.dialect.view_of(x)
        is_element = view and self._trace.builder.proves(math.prod(view.shape) == 1)
        return view.value.to(BOOL).item() != 0 if view and is_element else None

    def format(self, frame: FrameType, at: Instruction, x: Any, *_specification: Any) -> None:
        self._follow_clock(frame, at, [x])
        read_within(self._state, x, Effect.ENTRIES, refuses=False)
        if self._makes_text(frame, at):
            _C.replace_operand(frame, at.first, with_values(x))

    def _makes_text(self, frame: FrameType, at: Instruction) -> bool:
        """Whether a result could depend on it. A message may show symbols, which costs no guard."""
        return _is_users(frame) and not at.is_in_message

    def handle(self, _frame: FrameType, _at: Instruction, error: BaseException) -> None:
        """The function must not take its other path for an error that eager would not raise."""
        if isinstance(error, _C.Error) or _OF_STAND_INS.search(str(error)):
            self._raised = self._raised or error

    def hand_over(self, frame: FrameType, at: Instruction, x: Any) -> None:
        """Code in C may be what receives it, as in `sum(w for w in weights)`."""
        if id(x) in self._state.arrays and type(x) is np.ndarray:
            if frame not in self._eager:
                _C.replace_operand(frame, at.first, x := self._traced(x))
            read_within(self._state, x, Effect.ENTRIES)

    # Calls

    def call(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        callee = operands[0] is _EMPTY
        self._call(frame, at, at.first + callee, operands[callee:], False)

    def call_unpacked(self, frame: FrameType, at: Instruction, *operands: Any) -> None:
        callee = operands[0] is _EMPTY
        start = at.first + callee + 1
        self.unpack(frame, at._replace(first=start), *operands[callee + 1 :])
        given = _C.frame_operands(frame, start - 1, at.width - callee, _EMPTY)
        self._call(frame, at, start - 1, given, True)

    def _call(
        self, frame: FrameType, at: Instruction, slot: int, operands: Sequence[Any], is_packed: bool
    ) -> None:
        """`operands` start with the callee, which is at `slot` on the stack."""
        callee, bound, keywords = unbound(operands[0])
        function, dialect = python_function(callee), self._trace.dialect
        owner = Owner.OPAQUE if function is None else owner_of(function.__code__.co_filename)
        other = dialect.stand_in(callee) if self._has_stand_ins(frame) else callee
        if function in (logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel):
            self.calls.note_setting(function, [*bound, *_arguments(operands[1:], is_packed)])
        elif (
            function and self._state.refuses_effects and has_effects(function.__code__.co_filename)
        ):
            self._state.note_effect()
        if not is_packed and _takes_identity(callee, frame):
            self._show_identities(frame, slot, operands)
        if owner is Owner.SILENT or (owner < Owner.OPAQUE and other is callee):
            return
        given = [*bound, *_arguments(operands[1:], is_packed), *keywords.values()]
        effect = Effect.ARGUMENTS
        if type(callee) is kinds.CACHED_FUNCTION:
            other, effect = self.calls.through_cache(callee, given, at.is_discarded), Effect.NOTHING
        elif function is None:
            effect = self.calls.note(callee, given, frame.f_globals, at.is_discarded)
        if effect is Effect.CLOCK:
            self._awaited[frame] = at, kinds.name_of(callee)
        elif effect is not Effect.NOTHING:
            # These only read their lists, so copies with stand-ins in them will do.
            takes_lists = (
                callee is sum or function or kinds.package_of(callee) in ("numpy", "scipy")
            )
            depth = _NESTING if takes_lists else is_packed
            made = self._substitute(frame, slot + 1, operands[1:], depth)
            given = [*bound, *_arguments(made, is_packed), *keywords.values()]
            for x in given:
                read_within(self._state, x, effect)
            if effect is Effect.ARGUMENTS:
                self._follow_clock(frame, at, given)
        if other is callee and self._has_stand_ins(frame):
            other = stand_in(self._trace, callee, given, self._makes_text(frame, at))
        if other is not callee:
            _C.replace_operand(frame, slot, functools.partial(other, *bound, **keywords))


def _arguments(operands: Sequence[Any], is_packed: bool) -> list[Any]:
    listed: list[Any] = []
    for x in operands:
        if is_packed and type(x) in (tuple, list, dict):
            listed += x.values() if type(x) is dict else x
        elif x is not _EMPTY:
            listed.append(x)
    return listed
