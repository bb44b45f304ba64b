"""Having the interpreter report the frames and instructions that one thread runs."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from shapefuse import _C
from shapefuse._jit.core.code import Owner, owner_of


class Listener(Protocol):
    missed_some: bool  # set if the reports stopped, as when a debugger starts

    def enter(self, frame: FrameType) -> bool:
        """Whether to report the instructions of a frame that starts."""

    def step(self, frame: FrameType, offset: int) -> None:
        """Before an instruction. It may be one of another frame of the same code."""


if sys.version_info >= (3, 12):
    # These events are for all threads, and so are on while any thread listens.
    _EVENTS = sys.monitoring.events
    _thread, _lock = threading.local(), threading.Lock()
    _users: collections.Counter[int | None] = collections.Counter()  # by id of code; None for all
    _tools: list[int] = []

    def _on_start(code: CodeType, _offset: int) -> Any:
        if owner_of(code.co_filename) >= Owner.OPAQUE:
            return sys.monitoring.DISABLE
        listener = getattr(_thread, "listener", None)
        if listener and listener.enter(sys._getframe(1)) and id(code) not in _thread.codes:
            _thread.codes[id(code)] = code
            _count(code, 1)
        return None

    def _on_instruction(code: CodeType, offset: int) -> None:
        if listener := getattr(_thread, "listener", None):
            _thread.latest = code
            listener.step(sys._getframe(1), offset)

    def _claim_tool() -> int:
        for tool in (4, 3, 2, 1, 0):
            with contextlib.suppress(ValueError):
                sys.monitoring.use_tool_id(tool, "shapefuse")
                sys.monitoring.register_callback(tool, _EVENTS.PY_START, _on_start)
                sys.monitoring.register_callback(tool, _EVENTS.INSTRUCTION, _on_instruction)
                return tool
        raise _C.LimitError("sf.jit needs one of sys.monitoring's tool ids. Stop another tool.")

    def _count(code: CodeType | None, change: int) -> None:
        key = code and id(code)
        with _lock:
            _tools[:] = _tools or [_claim_tool()]
            _users[key] += change
            is_used = bool(_users[key] or _users.pop(key))
            if code is None:
                sys.monitoring.set_events(_tools[0], _EVENTS.PY_START * is_used)
            else:
                sys.monitoring.set_local_events(_tools[0], code, _EVENTS.INSTRUCTION * is_used)

    def unreported(function: Callable[..., Any]) -> Callable[..., Any]:
        """Marks a part of the tracer that calls none of the user's code."""
        return function

    def _witness(listener: Listener, function: Callable[[], Any]) -> Any:
        """When another tool first asks for a code's lines, CPython stops reporting its
        instructions. That happens to a new copy of this code too, which can tell."""
        result = sys.call_tracing(function, ())  # which works at a debugger's prompt too
        _thread.latest = None
        listener.missed_some = _thread.latest is None
        return result

    def run(listener: Listener, function: Callable[[], Any]) -> Any:
        witness = _witness.__code__.replace()
        _count(None, 1)
        _count(witness, 1)
        _thread.codes, _thread.listener = {id(witness): witness}, listener
        try:
            return FunctionType(witness, globals())(listener, function)
        finally:
            _thread.listener = None
            for code in (*_thread.codes.values(), None):
                _count(code, -1)
            _thread.codes.clear()

else:

    def unreported(function: Callable[..., Any]) -> Callable[..., Any]:
        """Here all code runs at half speed while there is a trace function."""

        def call(*args: Any) -> Any:
            previous = sys.gettrace()
            sys.settrace(None)
            try:
                return function(*args)
            finally:
                sys.settrace(previous)

        return call

    def run(listener: Listener, function: Callable[[], Any]) -> Any:
        def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
            if owner_of(frame.f_code.co_filename) >= Owner.OPAQUE or not listener.enter(frame):
                return None
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return on_event

        def on_event(frame: FrameType, event: str, _argument: Any) -> None:
            if event == "opcode":
                listener.step(frame, frame.f_lasti)

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            return sys.call_tracing(function, ())
        finally:
            listener.missed_some = sys.gettrace() is not on_call
            sys.settrace(sys.gettrace() or previous if listener.missed_some else previous)
