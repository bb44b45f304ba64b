"""Shapefuse: compile once, run every shape at memory speed."""

from shapefuse._C import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    GuardError,
    LimitError,
    OutOfMemoryError,
    OutOfRangeError,
    ScheduleError,
    ShapeError,
    ToolchainError,
)

__all__ = [
    "ArgumentError",
    "DTypeError",
    "DeviceError",
    "Error",
    "GuardError",
    "LimitError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "ScheduleError",
    "ShapeError",
    "ToolchainError",
]
