"""What a function has read besides its arguments, as places that every call tests again.

An object is *captured* once a place holds it. Reading an attribute or entry of a captured object
adds a place, and so captures what is found there. All other objects were made by the function.

An object is *lent* if it is an argument other than `self`, or is reached from one, and nothing on
the way is a module or a function.
"""

import contextlib
import contextvars
import decimal
import enum
import functools
import gc
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._jit.core import kinds
from shapefuse._jit.core.code import is_immutable_class, is_users_class, is_users_namespace
from shapefuse._jit.core.foreign import is_foreign
from shapefuse._jit.core.kinds import CONTAINERS, is_code, is_plain_class, is_value, member_of
from shapefuse._jit.core.pattern import MISSING, Fetch, Pattern, Place, Test, is_array
from shapefuse._jit.core.writes import WHOLE, Change, Writes, is_same

_BOUND = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}
_C_ATTRIBUTES = (types.MemberDescriptorType, types.GetSetDescriptorType)


def cannot_guard(what: str) -> _C.Error:
    return _C.ArgumentError(
        f"sf.jit cannot trace {what}, since later calls would keep what this one got. Get it "
        "outside the function, and pass it as an argument."
    )


def _contents(x: Any) -> tuple[Any, ...]:
    array = np.asarray(x)
    if array.dtype.hasobject:
        return array.shape, tuple((id(each), each) for each in array.flat)
    return array.shape, array.dtype, array.tobytes(), np.ma.getmask(x).tobytes()


def _decimal_context() -> tuple[Any, ...]:
    context = decimal.getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax


def _parts_of_key(key: Any) -> Any:
    return key if type(key) is tuple else [key]


class HasEffects(BaseException):
    """No Exception, so that the function that is traced does not catch it."""


class State:
    def __init__(self, pattern: Pattern, refuses_effects: bool) -> None:
        self.pattern, self.refuses_effects = pattern, refuses_effects
        self.arrays: dict[int, Place] = {}  # by id
        self.objects: dict[int, Place] = {}  # by id, whatever else has an identity
        self.writes = Writes()
        self.notice: Callable[[Any], None] = lambda _: None  # sees each object that is captured
        self.lent: set[Place] = set()
        self.assigned_in_lent: list[tuple[dict[Any, Any], Any]] = []  # holders and keys
        self.counters: dict[str, Callable[[Place], Any]] = {}  # by name, what makes a stand-in
        self._read: set[tuple[int, Any]] = set()  # holders' ids and keys, as are the next two
        self._assigned: set[tuple[int, Any]] = set()  # before any read, so reads need no test
        self._looked_up: set[tuple[int, Any]] = set()  # in classes
        self._prefixes: dict[int, tuple[dict[str, Any], str]] = {}  # of the names in a namespace
        self._dicts: dict[int, dict[str, Any] | None] = {}  # by the id of the object
        self._cells: dict[int, tuple[Any, Place, int]] = {}  # with a function, and its position
        self._compared: list[tuple[Place, Place]] = []  # arrays, and their contents
        self._of_libraries: list[tuple[Any, str, str]] = []  # namespace or class, key and name
        self._pinned: set[int] = set()
        self._keys: list[Place] = []  # arguments that the function has hashed
        self._context = contextvars.copy_context()

    def note_effect(self) -> None:
        """Before the function does more than compute its results, as when it prints."""
        if self.refuses_effects:
            raise HasEffects

    @property
    def has_changed_context(self) -> bool:
        now, before = contextvars.copy_context(), self._context
        return any(before.get(variable, MISSING) is not x for variable, x in now.items())

    # Capturing

    def watch(self, place: Place) -> None:
        """Tests what a place holds, short of its contents."""
        x, kind, pattern = place.value, type(place.value), self.pattern
        self.notice(x)
        if x is MISSING:
            return place.require(Test.ABSENT)
        if is_value(x):
            return place.require(Test.EQUAL, x)
        if issubclass(kind, decimal.Decimal) or x is decimal.Decimal or x is decimal:
            pattern.setting(_decimal_context, "the decimal context")
        known = self.arrays if is_array(x) else self.objects
        if known.setdefault(id(x), place) is not place:
            if known[id(x)].slot > place.slot:  # a step can refer only to an earlier one
                place = pattern.again(place)
            return place.require(Test.SAME_AS, known[id(x)].slot)
        if place.parent in self.lent and not callable(x):
            self.lent.add(place)
        inner: list[Place] = []
        if kind is types.FunctionType:  # a lambda that is made again for each call will do
            place.require(Test.CODE, (x.__code__, x.__globals__))
        elif issubclass(kind, tuple):
            inner = pattern.unpack(place)
        elif kind in _BOUND:
            place.require(Test.TYPE, kind)
            inner = [pattern.attribute(place, key) for key in _BOUND[kind]]
        elif issubclass(kind, CONTAINERS) or is_plain_class(kind) or is_foreign(x):
            place.require(Test.TYPE, kind)  # so that objects alike share a trace
        elif known is self.objects:
            place.require(Test.IDENTICAL, x)
            self._capture_within(x, place.name)
        for each in inner:
            self.watch(each)
        if kind is functools.partial:
            self.read_entries(x.keywords)
        return None

    def _capture_within(self, x: Any, name: str) -> None:
        """What an object in C was made from, and keeps."""
        if isinstance(x, _C.Dispatcher):
            self.capture(x._function, name)  # type: ignore[attr-defined]
        elif isinstance(x, kinds.BOUND_C_METHODS):
            self.capture(kinds.bound_object(x), name.rpartition(".")[0] or name)
        elif isinstance(x, (*kinds.WINDOWS, frozenset, functools.partial, *weakref.ProxyTypes)):
            for inner in gc.get_referents(x):
                self.capture(inner, name)

    def capture(self, x: Any, name: str) -> None:
        """For an object that every call would reach."""
        if self.place_of(x) is not None:
            self.pin(x)
        elif not is_value(x):
            self._pinned.add(id(x))
            self.watch(self.pattern.root(x, name))

    def place_of(self, x: Any) -> Place | None:
        return self.objects.get(id(x)) or self.arrays.get(id(x))

    def is_lent(self, x: Any) -> bool:
        return self.place_of(x) in self.lent

    def pin(self, x: Any) -> None:
        """Requires this very object, where another like it would have done."""
        place = self.place_of(x)
        if place is not None and place.test is not Test.IDENTICAL and id(x) not in self._pinned:
            self._pinned.add(id(x))
            self.pattern.root(x, place.name).require(Test.SAME_AS, place.slot)

    def compare_identities(self, one: Place, other: Place) -> None:
        """Requires that the two places keep holding one object, or two."""
        first, second = one.slot, other.slot
        if self.is_first_read(one, ("is", second)):
            self.pattern.require_answer(lambda *slots: slots[first] is slots[second], one.name)

    def pin_argument(self, argument: Place) -> None:
        if self.is_first_read(argument, id):
            self.pattern.root(argument.value, argument.name).require(Test.SAME_AS, argument.slot)

    def use_as_key(self, argument: Place) -> None:
        """Each argument has a stand-in of its own, which a set or dict would tell apart."""
        if argument in self._keys:
            return
        if any(argument.value is other.value for other in self._keys):
            raise cannot_guard(f"a set or dict with '{argument.name}', which is also passed twice")
        self._keys.append(argument)
        self._refuse_older_keys()

    def _refuse_older_keys(self) -> frozenset[int]:
        """Gives the ids of the arrays that are keys outside the function."""
        holders = (x for x in self.pattern.slots() if issubclass(type(x), (dict, set, frozenset)))
        parts = (x for keys in holders for key in keys for x in _parts_of_key(key))
        older = frozenset(map(id, filter(is_array, parts)))
        for argument in self._keys:
            if id(argument.value) in older:
                raise cannot_guard(f"the entry for '{argument.name}' in a set or dict")
        return older

    def require_distinct_keys(self) -> None:
        if not self._keys:
            return
        older, keys = self._refuse_older_keys(), [place.slot for place in self._keys]
        self.pattern.require_answer(
            lambda *slots: len({id(slots[key]) for key in keys} - older), self._keys[0].name
        )

    def require_identities(self) -> None:
        """For when the function reached an array unseen. Which array it reaches may then turn on
        which objects it is given."""
        for place in list(self.objects.values()):
            if is_plain_class(type(place.value)):
                self.pin(place.value)

    def is_first_read(self, holder: Any, key: Any) -> bool:
        read = id(holder), key
        if read in self._read or read in self._assigned:
            return False
        self._read.add(read)
        return True

    def _add(self, x: Any, name: str, fetch: Fetch, parent: Place | None, key: Any) -> None:
        self.watch(self.pattern.add(x, name, fetch, parent, key))

    def ask_again(self, ask: Callable[[], Any], answer: Any, name: str) -> None:
        """Has every call ask for itself."""
        self._add(answer, name, Fetch.CALL, None, ask)

    # Containers

    def _entry_name(self, x: Any, key: Any) -> str:
        if id(x) in self._prefixes and key is not WHOLE:
            return f"{self._prefixes[id(x)][1]}{key}"
        return self.objects[id(x)].name + ("" if key is WHOLE else f"[{key!r}]")

    def _is_container(self, x: Any) -> bool:
        return id(x) in self.objects and issubclass(type(x), CONTAINERS)

    def read_entry(self, x: Any, key: Any, is_augmented: bool = False) -> None:
        """A counter's `+= 1` needs no test, unless the counter is also read."""
        if not self._is_container(x) or (id(x), WHOLE) in self._read:
            return
        if isinstance(x, dict) and (is_value(key) or self.place_of(key) or is_code(key)):
            self.pin(key)
            self._read_key(x, key, self.objects[id(x)], is_augmented)
        elif self.is_lent(x) or not (is_augmented and is_value(key) and all(map(is_value, x))):
            self.read_entries(x)

    def _read_key(self, x: Any, key: Any, parent: Place | None, is_augmented: bool) -> None:
        found = self.writes.first_entry(x, key)
        is_tally = is_augmented and (found is MISSING or is_value(found)) and not self.is_lent(x)
        if is_tally or (id(x), WHOLE) in self._read or not self.is_first_read(x, key):
            return
        if found is MISSING and parent is not None and type(key) is str:
            self.pattern.require_absent(parent, key)
            return
        name = self._entry_name(x, key)
        if parent is None:
            self._add(found, name, Fetch.GLOBAL, None, (x, key))
        elif name in self.counters and type(found) is int:
            place = self.pattern.add(found, name, Fetch.ITEM, parent, key)
            place.require(Test.TYPE, int)
            self.may_change(x)
            x[key] = self.counters[name](place)  # the function is about to store there anyway
        else:
            self._add(found, name, Fetch.ITEM, parent, key)

    def read_entries(self, x: Any) -> None:
        if not self._is_container(x) or not self.is_first_read(x, WHOLE):
            return
        place, found = self.objects[id(x)], self.may_change(x)
        for key in found if isinstance(x, dict | set) else ():
            self.capture(key, f"a key of {place.name}")
        if isinstance(x, set):
            place.require(Test.EQUAL, type(x)(found))
        elif isinstance(x, dict):
            place.require(Test.KEYS, (type(x), tuple(found)))
            for key, item in found.items():
                if (id(x), key) not in self._read:
                    self._add(item, self._entry_name(x, key), Fetch.ITEM, place, key)
        elif type(x) is list and all(map(is_value, found)):
            place.require(Test.EQUAL, found)
        else:
            place.require(Test.LENGTH, (type(x), len(found)))
            for key, item in enumerate(found):
                self._add(item, self._entry_name(x, key), Fetch.ELEMENT, place, key)

    def may_change(self, x: Any) -> Any:
        """Keeps a captured container's first entries, and gives them."""
        if self._is_container(x) or id(x) in self._prefixes:
            return self.writes.keep(x, functools.partial(self._entry_name, x))
        return None

    def rearrange(self, x: Any) -> None:
        """For a change that could depend on any entry. Only in what is lent is it made again."""
        if self.is_lent(x):
            self.read_entries(x)
        self.may_change(x)

    def write_entry(self, x: Any, key: Any, is_augmented: bool = False) -> None:
        if not (isinstance(x, dict) and is_value(key)):
            self.rearrange(x)
        elif self.is_lent(x):
            self.assigned_in_lent.append((x, key))
        elif self._is_container(x) or id(x) in self._prefixes:
            self.note_effect()
        if self.may_change(x) is not None and is_value(key) and not is_augmented:
            self._assigned.add((id(x), key))

    # Variables

    def read_global(
        self, namespace: dict[str, Any], key: str, prefix: str = "", is_augmented: bool = False
    ) -> None:
        """A library's private constants and tables are taken as fixed."""
        if is_users_namespace(namespace):
            self._prefixes.setdefault(id(namespace), (namespace, prefix))
            self._read_key(namespace, key, None, is_augmented)
        elif self.is_first_read(namespace, key) and key in namespace:
            self._of_libraries.append((namespace, key, prefix + key))
            self._capture_from_library(namespace[key], prefix, key)

    def _capture_from_library(self, x: Any, prefix: str, key: str) -> None:
        is_table = issubclass(type(x), (*CONTAINERS, tuple, frozenset, np.ndarray))
        is_private = key.startswith("_") and not key.endswith("_hooks")
        is_bound = type(x) in (types.MethodType, *kinds.BOUND_C_METHODS)
        has_state = is_bound or (is_plain_class(type(x)) and kinds.package_of(x) != "torch")
        if not (is_code(x) or (callable(x) and not has_state) or (is_table and is_private)):
            self.capture(x, prefix + key)

    def write_global(
        self, namespace: dict[str, Any], key: str, prefix: str = "", is_augmented: bool = False
    ) -> None:
        if is_users_namespace(namespace):
            self._prefixes.setdefault(id(namespace), (namespace, prefix))
            self.write_entry(namespace, key, is_augmented)

    def enter(self, function: types.FunctionType, is_users: bool) -> None:
        """For a function that is older than the trace, as it starts."""
        if is_users and id(function) not in self.objects:
            self.capture(function, function.__qualname__)
        place = self.objects.get(id(function))
        if place is None:
            return
        for position, cell in enumerate(function.__closure__ or ()):
            self._cells[id(cell)] = cell, place, position
        for key in ("__defaults__", "__kwdefaults__") if is_users else ():
            if (defaults := getattr(function, key)) and self.is_first_read(function, key):
                self.watch(self.pattern.attribute(place, key))
                self.read_entries(defaults)

    def read_cell(self, cell: Any, name: str, is_augmented: bool) -> None:
        if id(cell) not in self._cells or name == "__class__":
            return
        _, function, position = self._cells[id(cell)]
        found, read = (
            self.writes.first_attribute(cell, "cell_contents"),
            (id(cell), "cell_contents"),
        )
        if read in self._assigned or (is_augmented and is_value(found)):
            return
        self._read.add(read)
        if self.is_first_read(function.value, position):
            self._add(found, name, Fetch.CELL, function, position)

    def write_cell(self, cell: Any, name: str, is_augmented: bool) -> None:
        if id(cell) in self._cells:
            self._write_slot(cell, "cell_contents", name, is_augmented)

    def _write_slot(self, holder: Any, key: str, name: str, is_augmented: bool) -> None:
        self.note_effect()
        self.writes.keep_attribute(holder, key, name)
        if not is_augmented:
            self._assigned.add((id(holder), key))

    # Attributes

    def read_member(self, kind: type, key: str, is_augmented: bool = False) -> None:
        if (id(kind), key) in self._looked_up or (id(kind), key) in self._assigned:
            return
        found = MISSING
        for base in kind.__mro__:
            if (found := self.writes.first_attribute(base, key)) is not MISSING:
                break
        if is_augmented and is_value(found):
            return
        self._looked_up.add((id(kind), key))
        if any(map(is_users_class, kind.__mro__)):
            self._read.update((id(base), key) for base in kind.__mro__)
            self._add(found, f"{kind.__name__}.{key}", Fetch.MEMBER, None, (kind, key))
        elif found is not MISSING:
            if not is_immutable_class(kind):
                self._of_libraries.append((kind, key, f"{kind.__name__}.{key}"))
            if not hasattr(type(found), "__get__"):
                self._capture_from_library(found, f"{kind.__name__}.", key)

    def read_special_method(self, kind: type, function: Any) -> None:
        """For a function that the interpreter may have found in the class, as it does __len__."""
        for base in filter(is_users_class, kind.__mro__):
            for key in [key for key, member in vars(base).items() if member is function]:
                self.read_member(kind, key)

    def dict_of(self, place: Place) -> dict[str, Any] | None:
        x = place.value
        if id(x) not in self._dicts:
            own, fetch = None, Fetch.DICT
            if issubclass(type(x), threading.local):
                own, fetch = x.__dict__, Fetch.ATTRIBUTE
            elif type(x).__dictoffset__ and member_of(type(x), "__dict__") is not MISSING:
                own = object.__getattribute__(x, "__dict__")
            if own is not None:
                self._prefixes[id(own)] = own, f"{place.name}."
                self._add(own, place.name, fetch, place, "__dict__")
            self._dicts[id(x)] = own
        return self._dicts[id(x)]

    def read_attribute(self, x: Any, key: str, is_augmented: bool = False) -> None:
        """Python code that the lookup runs, such as a property's, is followed as any other."""
        kind, place = type(x), self.place_of(x)
        if issubclass(kind, types.ModuleType):
            self.notice(x)
            if key == "__dict__":
                self.capture(vars(x), x.__name__)
            self.read_global(vars(x), key, f"{x.__name__}.", is_augmented)
        elif issubclass(kind, type):
            for each in vars(x) if key == "__dict__" else (key,):
                self.read_member(x, each, is_augmented)
        elif kind is super and x.__self_class__:
            self.read_inherited(x.__self_class__, key)
        elif kind in weakref.ProxyTypes:
            self.read_attribute(self.referent(x), key, is_augmented)
        elif place is not None:
            return self._read_own(place, key, is_augmented)
        elif issubclass(kind, enum.Enum) and is_users_class(kind):
            own = "_value_" if key == "value" else key
            if own in vars(x) and self.is_first_read(x, (enum, own)):
                self._read_slot(self.pattern.root(x, repr(x)), own, is_augmented)
        return self.read_member(kind, key)

    def read_inherited(self, kind: type, key: str) -> None:
        for base in kind.__mro__:
            if key in vars(base):
                self.read_member(base, key)

    def _read_own(self, place: Place, key: str, is_augmented: bool) -> None:
        x, kind = place.value, type(place.value)
        member = member_of(kind, key)
        if key == "__dict__":
            self.dict_of(place)
        elif id(x) in self.arrays and member is not MISSING:
            if key == "requires_grad":
                self._read_slot(place, key, False)
        elif isinstance(member, _C_ATTRIBUTES):
            if key != "__class__":
                self._read_slot(place, key, is_augmented)
        elif hasattr(type(member), "__set__"):
            self.read_member(kind, key)
        elif (own := self.dict_of(place)) is None:
            self.read_member(kind, key)
            if member is MISSING and not is_plain_class(kind):
                self._read_slot(place, key, is_augmented)
        else:
            self._read_key(own, key, self.objects[id(own)], is_augmented)
            if key not in own:
                self.read_member(kind, key)

    def _read_slot(self, place: Place, key: str, is_augmented: bool) -> None:
        """An attribute that code in C looks after."""
        x, name = place.value, f"{place.name}.{key}"
        found = self.writes.first_attribute(x, key)
        if not is_same(found, self.writes.first_attribute(x, key)):
            if not kinds.is_inert(x):
                raise cannot_guard(f"'{name}', which is another object each time")
        elif not (is_augmented and is_value(found)) and self.is_first_read(x, key):
            self._add(found, name, Fetch.ATTRIBUTE, place, key)

    def input_attribute(self, place: Place, key: str) -> Any:
        """One that the caller has set on an array, or MISSING."""
        found = getattr(place.value, key, MISSING)
        if self.is_first_read(place, key):
            self._add(found, f"{place.name}.{key}", Fetch.ATTRIBUTE, place, key)
        return found

    def write_attribute(self, x: Any, key: str, is_augmented: bool = False) -> None:
        kind, place = type(x), self.place_of(x)
        if issubclass(kind, types.ModuleType):
            self.write_global(vars(x), key, f"{x.__name__}.", is_augmented)
        elif issubclass(kind, type):
            self._write_slot(x, key, f"{x.__name__}.{key}", is_augmented)
        elif place is not None:
            member, own = member_of(kind, key), self.dict_of(place)
            if hasattr(kind, "__exit__") and not is_users_class(kind) and not is_augmented:
                self._assigned.add((id(own), key))  # as torch.autocast notes what to restore
            elif isinstance(member, types.MemberDescriptorType):
                self._write_slot(x, key, f"{place.name}.{key}", is_augmented)
            elif not hasattr(type(member), "__set__") and own is not None:
                self.write_entry(own, key, is_augmented)

    # Objects in C that hold another

    def referent(self, reference: Any) -> Any:
        """Of a weak reference or proxy."""
        place = self.place_of(reference)
        if type(reference) in weakref.ProxyTypes:
            reference = weakref.ref(reference.__repr__.__self__)
        if place is not None and self.is_first_read(place.value, "()"):
            self.ask_again(reference, reference(), f"{place.name}()")
        return reference()

    def read_variable(self, variable: contextvars.ContextVar[Any]) -> None:
        """Tests what it holds outside the function, which may have set it since."""
        if (place := self.place_of(variable)) and self.is_first_read(variable, "get"):
            found = MISSING
            with contextlib.suppress(LookupError):
                found = self._context.run(variable.get)
            self._add(found, place.name, Fetch.CONTEXT, None, variable)

    def read_contents(self, place: Place) -> None:
        """Of an array or buffer that is not traced. Every call compares them."""
        if self.is_first_read(place.value, WHOLE):
            slot = place.slot
            if place.test is Test.ANY:
                place.require(Test.TYPE, type(place.value))
            self.pattern.require_answer(lambda *slots: _contents(slots[slot]), place.name)
            self._compared.append((place, self.pattern.places[-1]))

    # After the function has run

    def require_library_code(self) -> None:
        """Has every call notice a patch. The function itself may have made one for a while."""
        for holder, key, name in self._of_libraries:
            is_class = isinstance(holder, type)
            x = member_of(holder, key) if is_class else holder.get(key, MISSING)
            is_constant = is_value(x) and not key.startswith("_")
            if is_code(x) or callable(x) or is_constant or hasattr(type(x), "__get__"):
                fetch = Fetch.MEMBER if is_class else Fetch.GLOBAL
                place = self.pattern.add(x, name, fetch, None, (holder, key))
                place.require(Test.EQUAL if is_constant else Test.IDENTICAL, x)

    def release(self) -> None:
        """Lets go of all that was captured, since a program may keep its trace."""
        for place in self.pattern.places:
            place.value = None
        self.writes, self._context = Writes(), contextvars.Context()
        for held in (self._prefixes, self._dicts, self._cells, self._read, self.assigned_in_lent):
            held.clear()

    def read_and_changed(self, changes: list[Change]) -> Iterator[str]:
        """The names of such places."""
        for change in changes:
            if not self._read.isdisjoint((id(change.holder), key) for key in (change.key, WHOLE)):
                yield change.name
        for array, contents in self._compared:
            if _contents(array.value) != contents.value:
                yield array.name
