"""What a traced function calls in place of some built-in functions."""

import builtins
import contextlib
import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from shapefuse._jit.core.kinds import package_of
from shapefuse._jit.core.numbers import MATH_FUNCTIONS, Scalar, combine, scalar_in
from shapefuse._jit.core.results import is_traced
from shapefuse._jit.core.trace import Trace


def _on_any_number(function: Callable[..., Any], x: Any, *more: Any, **options: Any) -> Any:
    number = scalar_in(x)
    if more or options or not isinstance(number, Scalar):
        return function(x, *more, **options)
    return number.trace.dialect.wrap_number(combine(function.__name__, number))


def _rounded(function: Any, x: Any, *more: Any, **options: Any) -> Any:
    """NumPy's roundings keep a float a float."""
    number = scalar_in(x)
    if more or options or not (isinstance(number, Scalar) and number.kind is float):
        return function(x, *more, **options)
    op = "round" if function is np.rint else function.__name__
    return number.trace.dialect.wrap_number(combine("float", combine(op, number)))


def number_functions(module: types.ModuleType) -> dict[int, Any]:
    """By the id of the original. With these, math.sqrt(x.shape[-1]) stays a run-time number."""
    functions = (getattr(module, name, None) for name in MATH_FUNCTIONS)
    roundings = (np.ceil, np.floor, np.trunc, np.rint, np.round) if module is np else ()
    return {id(function): functools.partial(_rounded, function) for function in roundings} | {
        id(function): functools.partial(_on_any_number, function)
        for function in functions
        if function is not None and function.__name__ in MATH_FUNCTIONS
    }


def _type(x: Any, *more: Any, **options: Any) -> type:
    """An int argument is still an int, and a traced array an array."""
    if more:
        return builtins.type(x, *more, **options)
    if builtins.isinstance(number := scalar_in(x), Scalar):
        return number.kind
    return x.eager_type() if hasattr(builtins.type(x), "eager_type") else builtins.type(x)


def _has_eager_type(x: Any) -> bool:
    return isinstance(scalar_in(x), Scalar) or hasattr(type(x), "eager_type")


def with_eager_class(x: Any) -> Any:
    """What to ask for the `__class__` of x."""
    return type("StandIn", (), {"__class__": _type(x)})() if _has_eager_type(x) else x


def _isinstance(x: Any, kinds: Any) -> bool:
    return builtins.isinstance(x, kinds) or issubclass(_type(x), kinds)


def with_values(x: Any) -> Any:
    """With the run-time numbers in it as they are in this call, which adds guards."""
    if isinstance(number := scalar_in(x), Scalar):
        return number.kind(number)
    if type(x) in (tuple, list) or type(x).__name__ == "Size":
        parts = list(map(with_values, x))
        return x if all(map(operator.is_, parts, x)) else type(x)(parts)
    return x


def _as_text(function: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    return function(*with_values(args), **kwargs)


def _is_condition(x: Any) -> bool:
    return isinstance(number := scalar_in(x), Scalar) and number.kind is bool


def _with_flags(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a function in C that may want a plain bool, as in `is_causal=length > 1`."""
    with contextlib.suppress(TypeError):
        return function(*args, **kwargs)
    flags = {key: bool(x) for key, x in kwargs.items() if _is_condition(x)}
    return function(*[bool(x) if _is_condition(x) else x for x in args], **kwargs | flags)


def _without_a_guard(trace: Trace, function: Any, x: Any) -> Any:
    """A bundle could not trace again for each value."""
    if function is len:
        return x.shape[0] if getattr(x, "ndim", 0) else len(x)
    if not isinstance(number := scalar_in(x), Scalar) or number.kind is bool:
        return function(x)
    return trace.dialect.wrap_number(combine("trunc" if function is int else "float", number))


def stand_in(trace: Trace, function: Any, arguments: list[Any], makes_text: bool) -> Any:
    if makes_text and id(function) in map(id, (str, repr, format, str.format)):
        return functools.partial(_as_text, function)
    if trace.is_shipped and id(function) in map(id, (len, int, float)) and len(arguments) == 1:
        is_needed = is_traced(trace, arguments[0])
        return functools.partial(_without_a_guard, trace, function) if is_needed else function
    if function is type or function is isinstance:
        is_needed = len(arguments) < 3 and any(map(_has_eager_type, arguments[:1]))
        return (_type if function is type else _isinstance) if is_needed else function
    is_in_c = type(function) in (types.BuiltinFunctionType, types.MethodDescriptorType)
    if is_in_c and any(map(_is_condition, arguments)):
        owner = getattr(function, "__objclass__", function)
        if package_of(owner) == "torch":
            return functools.partial(_with_flags, function)
    return _FOR_MATH.get(id(function), function)


_FOR_MATH = number_functions(math)
