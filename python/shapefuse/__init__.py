"""Shapefuse: compile once, run every shape at memory speed."""

from shapefuse._C import (
    ArgumentError,
    DeviceError,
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
    sym_max,
    sym_min,
    sym_select,
)
from shapefuse._padding import padded_strides

__all__ = [
    "ArgumentError",
    "DTypeError",
    "DeviceError",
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
    "ceildiv",
    "padded_strides",
    "sym_max",
    "sym_min",
    "sym_select",
]
