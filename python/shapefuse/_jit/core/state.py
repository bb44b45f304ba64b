"""What a function can read besides its arguments: globals, closures and attributes.

Starting from the function, this follows every name that reachable code mentions. Each call fetches
what it finds again, so that nothing captured is ever stale.
"""

import abc
import argparse
import collections
import contextlib
import enum
import functools
import logging
import types
import typing
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._jit.core.code import file_of, is_foundation, is_library, reads
from shapefuse._jit.core.pattern import (
    MISSING,
    Fetch,
    Pattern,
    Place,
    Test,
    is_array,
    parts_of,
    rebuilder,
)

_MOST_ENTRIES_ONE_BY_ONE = 8
_VALUES = (type(None), int, float, complex, str, bytes, range, slice, frozenset, enum.Enum)
_PLAIN_BASES = (object, types.SimpleNamespace, argparse.Namespace, abc.ABC, typing.Generic)
_BY_ANY_NAME = frozenset(("getattr", "hasattr", "vars", "__dict__"))
# Special methods that a computation does not call on an object that exists already.
_UNCALLED = frozenset(
    f"__{name}__"
    for name in (
        *("init", "post_init", "new", "init_subclass", "repr", "str", "dir", "setattr", "delattr"),
        *("getstate", "setstate", "reduce", "reduce_ex", "copy", "deepcopy"),
    )
)


def _is_value(x: Any) -> bool:
    """Whether it is immutable, and compares by value."""
    is_setting = type(x).__module__ == "torch" and type(x).__name__ in ("dtype", "device")
    return is_setting or isinstance(x, (*_VALUES, np.generic, np.dtype))


def _is_python_class(kind: type) -> bool:
    is_defined_in_c = not kind.__flags__ & (1 << 9) or kind.__flags__ & (1 << 8)  # heap, immutable
    return not is_defined_in_c and not is_foundation(file_of(kind.__module__))


def _functions_in(member: Any) -> list[Any]:
    """The functions behind a member of a class."""
    if isinstance(member, property):
        return [member.fget]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, functools.cached_property | functools.partialmethod):
        return [member.func]
    return [member] if isinstance(member, types.FunctionType | _C.Dispatcher) else []


def _snapshot(x: Any) -> Any:
    return parts_of(x) if isinstance(x, dict) else set(x) if isinstance(x, set) else list(x)


def _same_entries(x: Any, before: Any) -> bool:
    if isinstance(x, dict):
        return list(_snapshot(x)) == list(before)
    return x == before if isinstance(x, set) else len(x) == len(before)


class State:
    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.arrays: dict[int, Place] = {}  # by id
        self.objects: dict[int, Place] = {}  # by id, whatever else has an identity
        self._watched: list[Place] = []
        self._snapshots: list[tuple[Place, Any]] = []
        self._names: set[str] = set()
        self._follows_every_name = False
        # Each has the names that it offers and that no code has mentioned so far.
        self._offers: list[tuple[set[str], Callable[[str], None]]] = []
        self._scanned: set[int] = set()
        self._namespaces: dict[int, Place] = {}
        self._globals: set[tuple[int, str]] = set()
        self._pending: collections.deque[Place] = collections.deque()  # in the order of slots
        self.builtin_users: list[tuple[dict[str, Any], str]] = []  # globals, and the built-in

    def watch(self, place: Place) -> None:
        self._pending.append(place)

    def watch_function(self, function: Any, name: str) -> None:
        """For a function that is fixed, such as the decorated one."""
        if isinstance(function, types.FunctionType):
            self._scan(function, None)
        elif id(function) not in self._scanned:
            self._scanned.add(id(function))
            self.watch(self.pattern.root(function, name))

    def explore(self) -> None:
        while True:
            while self._pending:
                self._visit(self._pending.popleft())
            mentioned = [
                (offered, follow, name)
                for offered, follow in self._offers
                for name in sorted(offered if self._follows_every_name else offered & self._names)
            ]
            if not mentioned:
                return
            for offered, follow, name in mentioned:
                offered.remove(name)
                follow(name)

    def _visit(self, place: Place) -> None:
        x = place.value
        self._watched.append(place)
        known = self.arrays if is_array(x) else self.objects
        if _is_value(x):
            place.require(Test.EQUAL, x)
        elif isinstance(x, tuple):
            self._container(place)
        elif known.setdefault(id(x), place) is not place:
            place.require(Test.SAME_AS, known[id(x)].slot)
        elif isinstance(x, dict | list | set | collections.deque):
            self._container(place)
        elif not is_array(x):
            self._object(place)

    def _container(self, place: Place) -> None:
        x = place.value
        if not isinstance(x, tuple):
            self._snapshots.append((place, _snapshot(x)))
        is_long = type(x) in (dict, list, tuple) and len(x) > _MOST_ENTRIES_ONE_BY_ONE
        if isinstance(x, set) or (is_long and all(map(_is_value, (parts_of(x) or {}).values()))):
            place.require(Test.EQUAL, x if isinstance(x, tuple) else x.copy())
        else:
            self._pending += self.pattern.unpack(place)

    def _object(self, place: Place) -> None:
        x, pattern = place.value, self.pattern
        place.require(Test.IDENTICAL, x)
        if isinstance(x, types.FunctionType):
            self._scan(x, place)
        elif isinstance(x, _C.Dispatcher):
            self.watch(pattern.attribute(place, "_function", place.name))
        elif isinstance(x, types.MethodType):
            place.require(Test.TYPE, type(x))
            self._pending += [pattern.attribute(place, key) for key in ("__self__", "__func__")]
        elif isinstance(x, functools.partial):
            place.require(Test.TYPE, type(x))
            self._pending += [pattern.attribute(place, k) for k in ("func", "args", "keywords")]
        elif isinstance(x, types.ModuleType):
            if not is_library(file_of(x.__name__)):
                self._offer_namespace(vars(x), f"{place.name}.")
        elif isinstance(x, type):
            self._class(x)
            self._method(x, "__init__")
        elif not isinstance(x, logging.Logger):  # which changes whenever it is used
            self._instance(place)

    def _instance(self, place: Place) -> None:
        x, kind = place.value, type(place.value)
        if all(base in _PLAIN_BASES or _is_python_class(base) for base in kind.__mro__):
            place.require(Test.TYPE, kind)  # so that objects alike share a trace
        self._class(kind)
        slots = {
            name
            for base in filter(_is_python_class, kind.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType) and hasattr(x, name)
        }
        self._offers.append((slots, lambda name: self.watch(self.pattern.attribute(place, name))))
        if type(getattr(x, "__dict__", None)) is dict:
            own = self.pattern.attribute(place, "__dict__", place.name)
            own.require(Test.LENGTH, (dict, len(own.value)))
            self._snapshots.append((own, own.value.copy()))
            self._offers.append((set(own.value), functools.partial(self._entry, own, ".")))
            self._names.add("__wrapped__")

    def _entry(self, holder: Place, joiner: str, key: str) -> None:
        name = holder.name + joiner + key
        self.watch(self.pattern.add(holder.value[key], name, Fetch.ITEM, holder, key))

    def _global(self, namespace: dict[str, Any], prefix: str, key: str) -> None:
        if (id(namespace), key) in self._globals:
            return
        self._globals.add((id(namespace), key))
        if key not in namespace:
            self.builtin_users.append((namespace, key))
            return
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = self.pattern.root(namespace, "")
        self._entry(self._namespaces[id(namespace)], prefix, key)

    def _offer_namespace(self, namespace: dict[str, Any], prefix: str) -> None:
        names = {name for name in namespace if not name.startswith("__")}
        self._offers.append((names, functools.partial(self._global, namespace, prefix)))

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if id(base) in self._scanned or not _is_python_class(base):
                continue
            self._scanned.add(id(base))
            special = {name for name in vars(base) if name.startswith("__") and name.endswith("__")}
            for name in sorted(special - _UNCALLED):
                self._method(base, name)
            self._offers.append(
                (vars(base).keys() - special, functools.partial(self._member, base))
            )

    def _method(self, kind: type, name: str) -> None:
        for function in _functions_in(vars(kind).get(name)):
            self.watch_function(function, f"{kind.__name__}.{name}")

    def _member(self, kind: type, name: str) -> None:
        self._method(kind, name)
        if not hasattr(type(vars(kind)[name]), "__get__") and not is_library(
            file_of(kind.__module__)
        ):
            self.watch(self.pattern.attribute(self.pattern.root(kind, kind.__name__), name))

    def _scan(self, function: types.FunctionType, place: Place | None) -> None:
        """With a place, any function of the same code and captures will do, such as a lambda that
        is made again for each call."""
        if place is None and id(function) in self._scanned:
            return
        self._scanned.add(id(function))
        code, pattern = function.__code__, self.pattern
        is_users = not is_library(code.co_filename)
        found = reads(code, is_users)
        self._names |= found.attributes
        self._follows_every_name |= is_users and not _BY_ANY_NAME.isdisjoint(found.attributes)
        for name in found.globals:
            self._global(function.__globals__, "", name)
        if not is_users and not hasattr(function, "__wrapped__"):
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = [key for key in ("__defaults__", "__kwdefaults__") if getattr(function, key)]
        if place is not None and "<" in function.__qualname__:
            place.require(Test.TYPE, types.FunctionType)
            for key in ("__code__", "__globals__"):
                pattern.attribute(place, key).require(Test.IDENTICAL, getattr(function, key))
        elif place is None and defaults:
            place = pattern.root(function, function.__name__)
        for key in defaults if place is not None else ():
            self.watch(pattern.attribute(typing.cast(Place, place), key))
        closure = pattern.attribute(place, "__closure__") if place is not None and cells else None
        for position, (name, cell) in enumerate(cells.items()):
            if name == "__class__" or cell == types.CellType():
                continue
            if closure is None:
                holder = pattern.root(cell, name)
            else:
                holder = pattern.add(cell, name, Fetch.ELEMENT, closure, position)
            self.watch(pattern.attribute(holder, "cell_contents", name))

    def require_identities(self) -> None:
        """For when the function reached an array that was not found here. Which array it reaches
        may then turn on which objects it is given."""
        for place in self.objects.values():
            if place.test is Test.TYPE and not isinstance(place.value, types.MethodType):
                place.require(Test.IDENTICAL, place.value)

    def holds(self, wanted: Callable[[Any], bool]) -> bool:
        return any(wanted(place.value) for place in self._watched)

    # While the function runs

    def _stand_ins(self, stand_in: Callable[[Any], Any]) -> dict[Place, Any]:
        """What to put in each place. A tuple is replaced whole."""
        replaced: dict[Place, Any] = {}
        for place in sorted(self._watched, key=lambda each: -each.slot):
            if isinstance(place.value, tuple) and any(each in replaced for each in place.children):
                items = [replaced.pop(each, each.value) for each in place.children]
                replaced[place] = rebuilder(place.value)(items)
            elif place.parent and (other := stand_in(place.value)) is not place.value:
                replaced[place] = other
        return {place: x for place, x in replaced.items() if place.parent is not None}

    @contextlib.contextmanager
    def substituted(
        self, stand_in: Callable[[Any], Any], is_traced: Callable[[Any], bool]
    ) -> Iterator[None]:
        """Puts stand-ins where the function will find them, and afterwards deals with what it has
        changed."""
        placed: dict[Place, Any] = {}
        try:
            for place, other in self._stand_ins(stand_in).items():
                with contextlib.suppress(AttributeError):  # read-only
                    place.put(other)
                    placed[place] = other
            yield
        finally:
            for place, other in placed.items():
                if place.current() is other:
                    place.put(place.value)
            changed, stored = self._undo_stores(is_traced)
            self._snapshots.clear()
        if stored:
            raise _C.ArgumentError(
                f"the function stores a traced value in '{stored[0]}', which only the call that "
                "is traced would do. Return the value, update an array in place, or use sf.compile."
            )
        for place in changed:
            warnings.warn(
                f"the function changed '{place.name}' while sf.jit traced it. Later calls do not "
                "run its Python code, so they neither change that nor see changes to it.",
                stacklevel=2,
            )
            self._ignore(place)

    def _undo_stores(self, is_traced: Callable[[Any], bool]) -> tuple[list[Place], list[str]]:
        """The places that changed, and the names of those that had to be put back."""

        def holds_traced(x: Any, depth: int = 4) -> bool:
            parts = parts_of(list(x) if isinstance(x, collections.deque) else x) or {}
            inside = depth > 0 and any(holds_traced(each, depth - 1) for each in parts.values())
            return inside or is_traced(x)

        changed, stored = [], []
        for place in self._watched:
            now, before = place.current(), place.value
            if now is before or (_is_value(before) and type(now) is type(before) and now == before):
                continue
            changed.append(place)
            if now is not MISSING and holds_traced(now):
                stored.append(place.name)
                place.put(before)
        for place, before in self._snapshots:
            x = place.value
            if not _same_entries(x, before):
                changed.append(place)
                if holds_traced(x):
                    stored.append(place.name)
                    x.clear()
                    (x.update if isinstance(x, dict) else x.extend)(before)
        return changed, stored

    def _ignore(self, place: Place) -> None:
        if is_array(place.value):
            return
        place.require(Test.ANY)
        for child in place.children if isinstance(place.value, list | collections.deque) else ():
            if _is_value(child.value):
                child.fetch, child.parent, child.key = Fetch.ROOT, None, None
                child.require(Test.ANY)
