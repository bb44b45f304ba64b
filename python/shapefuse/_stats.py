"""Counts of what Shapefuse has done in this process."""

from collections import Counter
from typing import Any

from shapefuse import _C

traces: Counter[str] = Counter()
library_calls: Counter[str] = Counter()
fallbacks: Counter[str] = Counter()

_PRODUCT_NAMES = {
    "attention": "aten._scaled_dot_product_attention",
    "attention_backward": "aten._scaled_dot_product_attention_backward",
    "convolution": "aten.convolution.default",
    "convolution_backward": "aten.convolution_backward.default",
    "grouped_matmul": "aten._grouped_mm.default",
    "sort": "aten.sort.stable",
}


def _product_name(kind: str, rank: int, slots: int) -> str:
    if kind == "matmul":
        added, plain = ("addmm", "mm") if rank == 2 else ("baddbmm", "bmm")
        return f"aten.{added if slots & 4 else plain}.default"
    if kind == "scaled_matmul":
        return f"aten.{'_scaled_mm' if slots >> 2 else '_int_mm'}.default"
    return _PRODUCT_NAMES[kind]


def stats() -> dict[str, Any]:
    """Returns the counts since the process began, or since `reset_stats`.

    `traces` counts graphs taken in, `builds` kernels that went through NVRTC or the C compiler,
    `cache_hits` kernels loaded from disk, `launches` kernels run and `replays` the times that
    several were one launch. `library_calls` and `fallbacks` count graph nodes by operator: those
    handed to the host framework by design, and those handed to it for want of a lowering. A
    product counts when a call first leaves it to the library, and never while it is generated.
    """
    calls = library_calls.copy()
    for product, count in _C.library_products().items():
        calls[_product_name(*product)] += count
    return {
        "traces": traces.total(),
        **_C.stats(),
        "library_calls": dict(calls),
        "fallbacks": dict(fallbacks),
    }


def reset_stats() -> None:
    """Sets every count to zero."""
    for counter in (traces, library_calls, fallbacks):
        counter.clear()
    _C.reset_stats()
