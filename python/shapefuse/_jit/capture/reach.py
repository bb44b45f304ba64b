"""All that code in C could read through an operand, since what it does read cannot be seen."""

import collections
import contextlib
import functools
import gc
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from shapefuse._jit.core import kinds
from shapefuse._jit.core.code import is_users_class
from shapefuse._jit.core.kinds import CONTAINERS, Effect, is_code, is_plain_class, is_value
from shapefuse._jit.core.pattern import is_array
from shapefuse._jit.core.state import State, cannot_guard

_HOLDERS = (*CONTAINERS, tuple, frozenset)
# What these hold is read by Python code, which is followed.
_FOLLOWED = (
    *(types.GeneratorType, types.CoroutineType, types.FrameType, types.TracebackType),
    types.MethodType,
)


def is_buffer(x: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError), memoryview(x):
        return True
    return False


def read_within(state: State, operand: Any, depth: Effect, refuses: bool = True) -> None:
    """Has every call test it. With `refuses`, what cannot be tested is an error, unless it is only
    an attribute of something: few functions in C look at those."""
    if is_value(operand) or (is_array(operand) and not isinstance(operand, np.ndarray)):
        return
    pending, seen = collections.deque([(operand, refuses)]), set()
    while pending:
        x, refuses = pending.popleft()
        if id(x) in seen or is_value(x):
            continue
        seen.add(id(x))
        if id(x) in state.objects and not state.is_first_read(x, (depth, refuses)):
            continue
        is_holder = issubclass(type(x), (*_HOLDERS, *kinds.WINDOWS))
        if is_holder or x is operand or depth is Effect.ARGUMENTS:
            refuses_inside = refuses and not is_plain_class(type(x))
            pending += ((each, refuses_inside) for each in _inside(state, x, depth, refuses))


def _inside(state: State, x: Any, depth: Effect, refuses: bool) -> Iterator[Any]:
    kind, place = type(x), state.place_of(x)
    if issubclass(kind, _HOLDERS):
        state.read_entries(x)
        yield from dict.values(x) if issubclass(kind, dict) else gc.get_referents(x)
    elif is_array(x):
        if place is not None and isinstance(x, np.ndarray):
            state.read_contents(place)
    elif is_plain_class(kind):
        if depth is Effect.ARGUMENTS and kinds.package_of(kind) not in ("shapefuse", "logging"):
            yield from gc.get_referents(x) if place is None else _attributes(state, x)
    elif is_code(x) or kind is kinds.CACHED_FUNCTION:
        is_in_c = kind is types.BuiltinFunctionType or kind is kinds.CACHED_FUNCTION
        if refuses and is_in_c and kinds.effect_of(x) in (Effect.CLOCK, Effect.UNKNOWN):
            raise cannot_guard(f"a call of {kinds.name_of(x)} from code in C")
    elif place is None or kind in (types.MethodType, functools.partial, *kinds.WINDOWS):
        yield from () if issubclass(kind, _FOLLOWED) else gc.get_referents(x)
    elif kind in kinds.BOUND_C_METHODS:
        yield x.__self__
    elif is_buffer(x):
        state.read_contents(place)
    elif refuses and not kinds.is_inert(x):
        is_random = "random" in kind.__module__
        what = "random generator" if is_random else kind.__name__
        raise cannot_guard(f"a use of the {what} '{place.name}'")


def _attributes(state: State, x: Any) -> Iterator[Any]:
    state.pin(x)
    for base in filter(is_users_class, type(x).__mro__):
        for key, member in list(vars(base).items()):
            is_data = not (key.startswith("__") or hasattr(type(member), "__get__"))
            if is_data or isinstance(member, types.MemberDescriptorType):
                state.read_attribute(x, key)
                yield state.writes.first_attribute(x, key)
    yield state.dict_of(state.objects[id(x)])
