"""Telling the traced function that PyTorch is compiling, so that it skips its branches on data.

PyTorch's own flag is the process's. This stand-in is seen by the tracing thread alone.
"""

import contextvars
import sys
from types import FrameType
from typing import Any

from shapefuse import _C
from shapefuse._jit.core.kinds import is_plain_class


def _wraps_a_context_variable(frame: FrameType | None) -> bool:
    """Dynamo cannot trace one. Told that it compiles, such a wrapper would keep a thread's value
    where all threads see it."""
    x = _C.frame_variable(frame, 0) if frame and frame.f_code.co_argcount else None
    if callable(x) or not is_plain_class(type(x)) or not type(x).__dictoffset__:
        return False
    return contextvars.ContextVar in map(type, object.__getattribute__(x, "__dict__").values())


def is_compiling() -> bool:
    asker = sys._getframe(1)  # which may be a helper
    return not any(map(_wraps_a_context_variable, (asker, asker.f_back)))


def is_said_to_be_causal(_mask: Any, is_causal: bool | None = None, _size: Any = None) -> bool:
    """`nn.Transformer` would read its mask for a hint that changes no result."""
    return is_causal is True
