"""`sf.jit`: tracing a function once, with symbols for its sizes, and calling it from C after."""

from shapefuse._jit.function import Function, jit

__all__ = ["Function", "jit"]
