"""What a traced function finds in place of some modules and built-ins that it names."""

from __future__ import annotations

import builtins
import functools
import math
import random
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shapefuse._jit.core.numbers import MATH_FUNCTIONS, Scalar, combine, scalar_in
from shapefuse._jit.core.trace import untraceable

if TYPE_CHECKING:
    from shapefuse._jit.core.trace import Trace

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_METHODS = (types.MethodType, types.BuiltinMethodType)


class ModuleStandIn(types.ModuleType):
    """A module, with some of its names replaced."""

    def __init__(self, module: types.ModuleType, replaced: dict[str, Any]) -> None:
        super().__init__(module.__name__)
        self.__dict__.update(replaced, __getattr__=functools.partial(getattr, module))


class NoRandomness:
    """A number drawn while tracing would be the same in every call."""

    def __init__(self, trace: Trace, source: Any) -> None:
        self._trace, self._source = trace, source

    def __getattr__(self, name: str) -> Any:
        if self._trace.is_active:
            raise untraceable(f"the random generator's {name}", "it outside, and pass its numbers")
        return getattr(self._source, name)


def _draw(source: NoRandomness, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(source, name)(*args, **kwargs)


def _on_any_number(function: Callable[..., Any], x: Any, *more: Any, **options: Any) -> Any:
    number = scalar_in(x)
    if more or options or not isinstance(number, Scalar):
        return function(x, *more, **options)
    return number.trace.dialect.wrap_number(combine(function.__name__, number))


def number_functions(module: types.ModuleType) -> dict[str, Any]:
    """With these, math.sqrt(x.shape[-1]) stays a run-time number."""
    functions = (getattr(module, name, None) for name in MATH_FUNCTIONS)
    return {
        function.__name__: functools.partial(_on_any_number, function)
        for function in functions
        if function is not None and function.__name__ in MATH_FUNCTIONS
    }


_MATH_FUNCTIONS = number_functions(math)
_FOR_MATH = {id(getattr(math, name)): function for name, function in _MATH_FUNCTIONS.items()}
_FOR_MATH[id(math)] = ModuleStandIn(math, _MATH_FUNCTIONS)


def stand_in(trace: Trace, x: Any) -> Any:
    if x is random or x is np.random or isinstance(x, _GENERATORS):
        return NoRandomness(trace, x)
    if isinstance(x, _METHODS) and isinstance(x.__self__, _GENERATORS):
        return functools.partial(_draw, NoRandomness(trace, x.__self__), x.__name__)
    return _FOR_MATH.get(id(x)) or trace.dialect.stand_in(x)


def is_instance(x: Any, kinds: Any) -> bool:
    """An int or float argument is still an int or a float."""
    number = scalar_in(x)
    is_number = builtins.isinstance(number, Scalar)
    return builtins.isinstance(x, kinds) or (
        is_number and builtins.isinstance(number.kind(), kinds)
    )
