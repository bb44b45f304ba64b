"""What a traced function changes in the state that it captured."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shapefuse._jit.core.kinds import is_value
from shapefuse._jit.core.pattern import MISSING, parts_of

WHOLE = object()  # the key for all of a container


class Change(NamedTuple):
    holder: Any
    key: Any
    name: str
    now: Any
    undo: Callable[[], None]


def entries(x: Any) -> Any:
    """A plain copy of a container, made without the methods of a subclass."""
    if isinstance(x, dict):
        return parts_of(x)
    base: Any = next(kind for kind in (list, set, collections.deque) if isinstance(x, kind))
    return (set if base is set else list)(base.__iter__(x))


def _own_attribute(holder: Any, key: str) -> Any:
    if isinstance(holder, type):
        return vars(holder).get(key, MISSING)
    with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
        return object.__getattribute__(holder, key)
    return MISSING


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and is_value(a) and is_value(b) and bool(a == b))


def _put(x: Any, key: Any, before: Any) -> Callable[[], None]:
    def undo() -> None:
        if key is WHOLE:
            x.clear()
            (x.update if isinstance(x, set) else x.extend)(before)
        elif before is MISSING:
            del x[key]
        else:
            x[key] = before

    return undo


def _put_attribute(x: Any, key: str, before: Any) -> Callable[[], None]:
    base: Any = type if isinstance(x, type) else object
    if before is MISSING:
        return lambda: base.__delattr__(x, key)
    return lambda: base.__setattr__(x, key, before)


class Writes:
    """Keeps what each holder had before the function could change it."""

    def __init__(self) -> None:
        self._containers: dict[int, tuple[Any, Any, Callable[[Any], str]]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, Any, str]] = {}

    def keep(self, x: Any, name_entry: Callable[[Any], str]) -> Any:
        """The entries that a container had at first."""
        if id(x) not in self._containers:
            self._containers[id(x)] = x, entries(x), name_entry
        return self._containers[id(x)][1]

    def keep_attribute(self, holder: Any, key: str, name: str) -> None:
        """For a class, a slot or a cell."""
        self._attributes.setdefault((id(holder), key), (holder, _own_attribute(holder, key), name))

    def first_entry(self, x: dict[Any, Any], key: Any) -> Any:
        kept = self._containers.get(id(x))
        return dict.get(x if kept is None else kept[1], key, MISSING)

    def first_attribute(self, holder: Any, key: str) -> Any:
        kept = self._attributes.get((id(holder), key))
        return _own_attribute(holder, key) if kept is None else kept[1]

    def changes(self) -> Iterator[Change]:
        for x, before, name_entry in self._containers.values():
            now = entries(x)
            if isinstance(x, dict):
                for key in before | now:
                    old, new = before.get(key, MISSING), now.get(key, MISSING)
                    if not is_same(old, new):
                        yield Change(x, key, name_entry(key), new, _put(x, key, old))
            elif len(now) != len(before) or not (
                now == before if isinstance(x, set) else all(map(is_same, now, before))
            ):
                yield Change(x, WHOLE, name_entry(WHOLE), list(now), _put(x, WHOLE, before))
        for (_, key), (x, before, name) in self._attributes.items():
            if not is_same(before, now := _own_attribute(x, key)):
                yield Change(x, key, name, now, _put_attribute(x, key, before))
