"""Readings of the clock, which a traced function may report but its result must not depend on."""

import datetime
import time
from collections.abc import Iterable
from typing import Any

from shapefuse._jit.core.pattern import parts_of
from shapefuse._jit.core.state import cannot_guard

_TIMES = (int, float, str, datetime.date, datetime.time, datetime.timedelta, time.struct_time)


class _Ticks(int):
    """An int that nothing else shares, as small ones do."""


class Readings:
    """What came from the clock, or was computed from that, known by identity."""

    def __init__(self) -> None:
        self._sources: dict[int, tuple[Any, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._sources)

    def source_among(self, operands: Iterable[Any], depth: int = 4) -> str | None:
        """The clock that an operand came from, if any did."""
        for x in operands if self._sources else ():
            if id(x) in self._sources:
                return self._sources[id(x)][1]
            parts = (x.start, x.stop) if type(x) is slice else (parts_of(x) or {}).values()
            if depth and (source := self.source_among(parts, depth - 1)):
                return source
        return None

    def add(self, result: Any, source: str) -> Any:
        """The object to go on with, for a result that came from a clock."""
        if result is None or (type(result) is str and len(result) < 2):
            return result
        if type(result) is bool or not isinstance(result, _TIMES):
            raise self.refusal(source)
        result = _Ticks(result) if type(result) is int else result
        result = result * 1.0 if type(result) is float else result  # max may give a constant back
        self._sources[id(result)] = result, source
        return result

    def refuse(self, operands: Iterable[Any]) -> None:
        if source := self.source_among(operands):
            raise self.refusal(source)

    @staticmethod
    def refusal(source: str) -> Exception:
        return cannot_guard(f"a result or a branch that depends on the clock {source}")
