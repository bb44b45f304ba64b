"""`sf.jit`: tracing a function once, with symbols for its sizes, and calling it from C after."""

from shapefuse._jit.function import jit

__all__ = ["jit"]
