"""Counts of what Shapefuse has done in this process."""

from collections import Counter
from typing import Any

from shapefuse import _C

traces: Counter[str] = Counter()
library_calls: Counter[str] = Counter()
fallbacks: Counter[str] = Counter()


def stats() -> dict[str, Any]:
    """Returns the counts since the process began, or since `reset_stats`.

    `traces` counts graphs taken in, `builds` kernels that went through NVRTC or the C compiler,
    `cache_hits` kernels loaded from disk, `launches` kernels run and `replays` the times that
    several were one launch. `library_calls` and `fallbacks` count graph nodes by operator: those
    handed to the host framework by design, and those handed to it for want of a lowering.
    """
    return {
        "traces": traces.total(),
        **_C.stats(),
        "library_calls": dict(library_calls),
        "fallbacks": dict(fallbacks),
    }


def reset_stats() -> None:
    """Sets every count to zero."""
    for counter in (traces, library_calls, fallbacks):
        counter.clear()
    _C.reset_stats()
