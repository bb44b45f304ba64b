"""Telling the traced function that PyTorch is compiling, so that it skips its branches on data.

PyTorch's own flag is the process's. This stand-in is seen by the tracing thread alone.
"""

import sys

# Told yes, this class of transformers would keep a thread's results where all threads see them.
_NEEDS_NO = "CompileableContextVar.set"


def is_compiling() -> bool:
    asker = sys._getframe(1).f_back  # which asks through a helper
    return asker is None or asker.f_code.co_qualname != _NEEDS_NO
