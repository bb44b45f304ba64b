"""Shapefuse: compile once, run every shape at memory speed."""

from shapefuse._bundle import export, load
from shapefuse._C import VERSION as __version__
from shapefuse._C import (
    ArgumentError,
    DeviceError,
    DomainError,
    DTypeError,
    Error,
    Expr,
    GuardError,
    LimitError,
    OutOfMemoryError,
    OutOfRangeError,
    ScheduleError,
    ShapeEnv,
    ShapeError,
    ToolchainError,
    ceildiv,
    release_records,
    sym_max,
    sym_min,
    sym_select,
)
from shapefuse._compile import compile
from shapefuse._front_ends import explain
from shapefuse._jit import jit
from shapefuse._marks import check, mark_dynamic, mark_static, mark_unbacked
from shapefuse._padding import padded_strides
from shapefuse._stats import reset_stats, stats

__all__ = [
    "ArgumentError",
    "DTypeError",
    "DeviceError",
    "DomainError",
    "Error",
    "Expr",
    "GuardError",
    "LimitError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "ScheduleError",
    "ShapeEnv",
    "ShapeError",
    "ToolchainError",
    "__version__",
    "ceildiv",
    "check",
    "compile",
    "explain",
    "export",
    "jit",
    "load",
    "mark_dynamic",
    "mark_static",
    "mark_unbacked",
    "padded_strides",
    "release_records",
    "reset_stats",
    "stats",
    "sym_max",
    "sym_min",
    "sym_select",
]
