"""Why functions were traced and what fell back: for SHAPEFUSE_LOG, and for `sf.explain`."""

import itertools
from collections import deque
from typing import NamedTuple

from shapefuse import _C


class Trace(NamedTuple):
    serial: int
    function: str
    line: str


next_serial = itertools.count().__next__
recent_traces: deque[Trace] = deque(maxlen=256)
fallback_names: set[str] = set()


def traced(function: str, cause: str | None) -> None:
    """Records a trace. `cause` says why no earlier one serves, and is None for the first."""
    line = f"{function} was traced" + (f" again: {cause}" if cause else "")
    recent_traces.append(Trace(next_serial(), function, line))
    _C.log_line(_C.SF_LOG_TRACE, line)


def fell_back(operator: str) -> None:
    """Records that the host framework computes an operator, for want of a lowering."""
    fallback_names.add(operator)
    _C.log_line(_C.SF_LOG_FALLBACK, f"{operator} is left to the host framework")
