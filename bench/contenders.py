"""How a contender's name becomes a compiled function, and how several runs share one GPU.

eager               no compiler
BACKEND             torch.compile, once, with dynamic=True and default settings
BACKEND-static      compiled anew for every shape
BACKEND-graphs      compiled once, with mode="reduce-overhead": a CUDA graph for every shape
BACKEND-tuned       compiled and autotuned for every shape
BACKEND-best        the same, with CUDA graphs
module:name         a decorator that compiles by itself, such as shapefuse:jit
"""

import fcntl
import importlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

FLAVOURS: dict[str, dict[str, Any]] = {
    "": {"dynamic": True},
    "static": {"dynamic": False},
    "graphs": {"dynamic": True, "mode": "reduce-overhead"},
    "tuned": {"dynamic": False, "mode": "max-autotune-no-cudagraphs"},
    "best": {"dynamic": False, "mode": "max-autotune"},
}


def compile_for(
    contender: str, fn: Callable[..., Any], *, reset: bool = True, fullgraph: bool = False
) -> Callable[..., Any]:
    if reset:
        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = 64
    if contender == "eager":
        return fn
    if ":" in contender:
        module, name = contender.split(":")
        return getattr(importlib.import_module(module), name)(fn)
    backend, _, flavour = contender.partition("-")
    return torch.compile(fn, backend=backend, fullgraph=fullgraph, **FLAVOURS[flavour])


@contextmanager
def turn(*, alone: bool) -> Iterator[None]:
    """Runs started side by side compile together, and are timed one at a time."""
    with (Path(tempfile.gettempdir()) / "shapefuse-bench.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
