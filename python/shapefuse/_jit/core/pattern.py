"""The places from which a call takes its objects, and what a trace assumes of each."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse._marks import MARKED

# These two are in step with python/ext/jit_pattern.c.
Fetch = enum.IntEnum(
    "Fetch",
    "ARGUMENT ROOT ITEM ELEMENT ATTRIBUTE CALL GLOBAL MEMBER DICT CELL CONTEXT ANY_ITEM",
    start=0,
)
Test = enum.IntEnum(
    "Test", "ANY IDENTICAL EQUAL TYPE LENGTH KEYS SAME_AS ARRAY CODE ABSENT TRUE", start=0
)

MISSING = object()


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or is_tensor(x)


def is_record(x: Any) -> bool:
    """A dataclass that is only its fields, unlike a module that happens to be declared as one."""
    return dataclasses.is_dataclass(x) and not callable(x)


def parts_of(x: Any) -> dict[Any, Any] | None:
    """The entries of a tuple, list, dict or dataclass, by key."""
    if isinstance(x, dict):
        # The methods of a subclass may do anything, such as load its values.
        kind: Any = collections.OrderedDict if isinstance(x, collections.OrderedDict) else dict
        return {key: dict.__getitem__(x, key) for key in kind.__iter__(x)}
    if isinstance(x, tuple | list):
        return dict(enumerate(x))
    if is_record(x):
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    return None


def rebuilder(like: Any) -> Callable[[list[Any]], Any]:
    """A function that makes a container like this one from new entries."""
    kind, keys = type(like), list(parts_of(like) or ())

    def record(items: list[Any]) -> Any:
        made = object.__new__(kind)
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(made, key, item)
        return made

    def mapping(items: list[Any]) -> Any:
        made = kind()
        for key, item in zip(keys, items, strict=True):
            made[key] = item
        return made

    if isinstance(like, dict):
        if is_record(like):
            return lambda items: kind(**dict(zip(keys, items, strict=True)))
        return mapping
    return getattr(kind, "_make", kind) if isinstance(like, tuple | list) else record


@dataclasses.dataclass(eq=False, slots=True)
class Place:
    """One step of a pattern, with the object that it holds in the call being traced."""

    slot: int
    value: Any
    name: str
    fetch: Fetch
    parent: Place | None
    key: Any
    test: Test = Test.ANY
    expected: Any = None
    children: list[Place] = dataclasses.field(default_factory=list)

    def require(self, test: Test, expected: Any = None) -> None:
        self.test, self.expected = test, expected


def _subject(place: Place) -> str:
    if place.test is Test.ARRAY:
        return f"the type, rank, dtype, device, layout, marks or fixed sizes of '{place.name}'"
    if place.fetch is Fetch.ANY_ITEM:
        return f"'{' or '.join(place.key)}' in '{place.name}'"
    return f"'{place.name}'"


class Pattern:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.positional_count, self.keywords = len(args), tuple(kwargs)
        self.places: list[Place] = []
        self.batch_test: Callable[..., bool] | None = None  # see python/ext/jit.h
        self.batched: list[Place] = []
        self._derived: set[int] = set()
        self._settings: set[Any] = set()
        self._absent_keys: dict[Place, list[str]] = {}

    def add(self, value: Any, name: str, fetch: Fetch, parent: Place | None, key: Any) -> Place:
        place = Place(len(self.places), value, name, fetch, parent, key)
        self.places.append(place)
        if parent is not None:
            parent.children.append(place)
        return place

    def root(self, value: Any, name: str) -> Place:
        return self.add(value, name, Fetch.ROOT, None, value)

    def attribute(self, parent: Place, key: str, name: str | None = None) -> Place:
        name = f"{parent.name}.{key}" if name is None else name
        return self.add(getattr(parent.value, key), name, Fetch.ATTRIBUTE, parent, key)

    def again(self, place: Place) -> Place:
        """Another place with the same object, for a second test."""
        return self.add(place.value, place.name, place.fetch, place.parent, place.key)

    def require_absent(self, holder: Place, key: str) -> None:
        """One step serves all the keys that a dict must lack, of which a module has several."""
        if holder not in self._absent_keys:
            keys = self._absent_keys[holder] = []
            self.add(MISSING, holder.name, Fetch.ANY_ITEM, holder, keys).require(Test.ABSENT)
        self._absent_keys[holder].append(key)

    def setting(self, read: Callable[[], Any], name: str) -> None:
        """Requires that a function keeps giving the answer that it gives now."""
        if read not in self._settings:
            self._settings.add(read)
            place = self.add(read(), name, Fetch.CALL, None, read)
            place.require(Test.EQUAL, place.value)

    def require_answer(self, compute: Callable[..., Any], name: str) -> None:
        """The same for a function of the slots."""
        place = self.derive(compute, name)
        place.require(Test.EQUAL, place.value)

    def derive(self, compute: Callable[..., Any], name: str = "derived") -> Place:
        """A place for `compute(*earlier slots)`."""
        self._derived.add(len(self.places))
        return self.add(compute(*self.slots()), name, Fetch.CALL, None, compute)

    def unpack(self, place: Place) -> list[Place]:
        """Requires a container's type and keys, and adds a place for each entry."""
        x = place.value
        parts = parts_of(x) or {}
        if isinstance(x, dict):
            place.require(Test.KEYS, (type(x), tuple(dict.keys(x))))
            entries = [(f"[{key!r}]", Fetch.ITEM, key, item) for key, item in parts.items()]
        elif is_record(x):
            place.require(Test.TYPE, type(x))
            entries = [(f".{key}", Fetch.ATTRIBUTE, key, item) for key, item in parts.items()]
        else:
            place.require(Test.LENGTH, (type(x), len(x)))
            entries = [(f"[{key}]", Fetch.ELEMENT, key, item) for key, item in enumerate(x)]
        return [
            self.add(item, place.name + suffix, fetch, place, key)
            for suffix, fetch, key, item in entries
        ]

    def slots(self) -> list[Any]:
        return [place.value for place in self.places]

    def subjects(self) -> list[str]:
        """For each step, what has changed if it fails."""
        return list(map(_subject, self.places))

    def compile(self, run: Callable[..., Any]) -> _C.Pattern:
        """Keeps no argument alive, other than those that it compares by identity."""
        steps = []
        for place in self.places:
            parent = place.parent.slot if place.parent else 0
            if place.slot in self._derived:
                parent = place.slot
            steps.append((place.fetch, parent, place.key, place.test, place.expected))
        batched = tuple(place.slot for place in self.batched)
        return _C.Pattern(
            self.positional_count,
            self.keywords,
            tuple(steps),
            MARKED,
            run,
            self.batch_test,
            batched,
        )
