"""What a function stores in the objects that it is lent, such as a cache of keys and values.

The trace's own stores are undone. Every call makes them after its run, from that run's results.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from shapefuse._jit.core.kinds import CONTAINERS
from shapefuse._jit.core.pattern import MISSING, Fetch, Place
from shapefuse._jit.core.results import Recipe
from shapefuse._jit.core.state import State
from shapefuse._jit.core.writes import WHOLE, Change


def is_made_again(state: State, change: Change) -> bool:
    """An object's attributes are the entries of its dict, unless it has slots."""
    return state.is_lent(change.holder) and isinstance(change.holder, CONTAINERS)


def _refill(x: Any, *items: Any) -> None:
    x.clear()
    (x.update if isinstance(x, set) else x.extend)(items)


def _store(holder: Any, key: Any, now: Any) -> Recipe:
    if key is WHOLE:
        return Recipe(_refill, [holder, *now])
    kind: Any = OrderedDict if isinstance(holder, OrderedDict) else dict  # and not a subclass
    if now is MISSING:
        return Recipe(kind.pop, [holder, key, None])
    return Recipe(kind.__setitem__, [holder, key, now])


def recipes(state: State, changes: list[Change]) -> list[Recipe]:
    """Also for what was assigned the value that it had anyway, since another call may differ."""
    stores = {(id(each.holder), each.key): (each.holder, each.key, each.now) for each in changes}
    for holder, key in state.assigned_in_lent:
        stores.setdefault((id(holder), key), (holder, key, dict.get(holder, key, MISSING)))
    _require_distinct(state, [state.objects[held] for held, _ in stores])
    return [_store(*each) for each in stores.values()]


def _require_distinct(state: State, holders: list[Place]) -> None:
    """A store would show through another place that came to hold the same object."""
    kinds = {type((each.parent if each.fetch is Fetch.DICT else each).value) for each in holders}  # type: ignore[union-attr]
    alike = [place.slot for place in state.objects.values() if type(place.value) in kinds]
    if len(alike) > 1:
        state.pattern.require_answer(
            lambda *slots: len({id(slots[slot]) for slot in alike}), "which objects are the same"
        )


def counters(state: State, changes: list[Change]) -> Iterator[str]:
    """The names of the integers that were read and then changed, such as a cache's length."""
    for change in changes:
        is_number = change.key is not WHOLE and (
            type(state.writes.first_entry(change.holder, change.key)) is int
        )
        if is_number:
            yield from state.read_and_changed([change])
