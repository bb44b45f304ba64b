"""Sharing compiled programs between equal definitions."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

from shapefuse import _C
from shapefuse.nvfuser._executors import FusionExecutorCache
from shapefuse.nvfuser._fusion import Fusion

_DEFAULT_CAPACITY = 16384


class LRUCache:
    """One `FusionExecutorCache` for each distinct definition. The least recently used leaves."""

    def __init__(self, max_fusions: int = _DEFAULT_CAPACITY) -> None:
        if max_fusions < 1:
            raise _C.ArgumentError(f"max_fusions is {max_fusions}. Allow at least one.")
        self._capacity = max_fusions
        self._entries: OrderedDict[str, FusionExecutorCache] = OrderedDict()
        self._lookups = self._hits = 0
        self._lock = threading.Lock()

    def _find(self, fusion: Fusion) -> FusionExecutorCache | None:
        with self._lock:
            self._lookups += 1
            found = self._entries.get(fusion.text())
            if found:
                self._hits += 1
                self._entries.move_to_end(fusion.text())
            return found

    def _keep(self, fec: FusionExecutorCache) -> FusionExecutorCache:
        with self._lock:
            kept = self._entries.setdefault(fec.fusion().text(), fec)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
            return kept

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        fusion.require_outputs()
        return self._find(fusion) or self._keep(FusionExecutorCache(fusion))

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        rate = self._hits / self._lookups if self._lookups else 0
        return (
            f"Fusions: {self.num_fusions()} of at most {self._capacity}\n"
            f"Lookups: {self._lookups}\nHits: {self._hits} ({rate:.0%})\n"
        )


class LruFusionCache:
    """Decorates a function that returns a `FusionDefinition`, and gives it a cache of its own."""

    def __init__(self, max_fusions: int = _DEFAULT_CAPACITY) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(define)
        def cached(*args: Any, **kwargs: Any) -> Any:
            fd = define(*args, **kwargs)
            if not hasattr(fd, "fec"):
                fd.fec = self.cache.cache_compile(fd.fusion)
                del fd._fusion
            return fd

        vars(cached).update(stats=self.stats, num_fusions=self.num_fusions)
        return cached

    def stats(self) -> str:
        return self.cache.stats()

    def num_fusions(self) -> int:
        return self.cache.num_fusions()


class FusionCache(LRUCache):
    """The cache that `execute` uses. A definition enters it once it has run."""

    _shared: ClassVar[FusionCache | None] = None

    @classmethod
    def get(cls, max_fusions: int = _DEFAULT_CAPACITY) -> FusionCache:
        """`max_fusions` counts only in the first call, and in the first after `reset`."""
        if cls._shared is None:
            cls._shared = cls(max_fusions)
        return cls._shared

    @classmethod
    def reset(cls) -> None:
        cls._shared = None
