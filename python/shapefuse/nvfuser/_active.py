"""The definitions whose `with` blocks are open in this thread."""

import threading

from shapefuse import _C
from shapefuse.nvfuser._fusion import Fusion


class _Open(threading.local):
    def __init__(self) -> None:
        self.fusions: list[Fusion] = []


opened = _Open()


def fusion() -> Fusion:
    if not opened.fusions:
        raise _C.Error("no definition is open. Call this inside `with FusionDefinition() as fd:`.")
    return opened.fusions[-1]
