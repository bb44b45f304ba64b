"""What can be known of an object or a function without seeing inside it."""

import collections
import contextvars
import enum
import functools
import logging
import re
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from shapefuse._jit.core.pattern import MISSING

CONTAINERS = (dict, list, set, collections.deque)  # those that can change
CACHED_FUNCTION = type(functools.cache(int))
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
BOUND_C_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
# Each shows one container, which the collector can name.
WINDOWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_VALUES = (type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic, np.dtype)
_CODE = (type, types.ModuleType, types.FunctionType, types.CodeType, np.ufunc, *C_METHODS)
_INERT = (
    *(property, staticmethod, classmethod, BaseException, logging.Logger, types.EllipsisType),
    *(types.NotImplementedType, threading.local, types.SimpleNamespace, *WINDOWS),
)


@functools.lru_cache(maxsize=1024)
def _are_values(kind: type) -> bool | None:
    """None if that depends on their parts."""
    if issubclass(kind, _VALUES):
        return None if kind.__dictoffset__ and not issubclass(kind, enum.Enum) else True
    if issubclass(kind, tuple | frozenset | slice):
        return None
    return kind.__module__ == "torch" and kind.__name__ in ("dtype", "device")


def is_value(x: Any) -> bool:
    """Whether it is immutable, and compares by value."""
    if (answer := _are_values(type(x))) is not None:  # type: ignore[arg-type]
        return answer
    if issubclass(type(x), _VALUES):
        return not vars(x)  # a subclass's attributes can change
    return all(map(is_value, (x.start, x.stop, x.step) if type(x) is slice else x))


def bound_object(function: Any) -> Any:
    """The object of a method in C, or None for a plain function."""
    x = function.__self__
    is_method = not issubclass(type(x), type | types.ModuleType) and x is not None
    return x if is_method and hasattr(type(x), function.__name__) else None


def is_code(x: Any) -> bool:
    kind = type(x)
    return issubclass(kind, _CODE) or (kind in BOUND_C_METHODS and bound_object(x) is None)


def member_of(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return MISSING


def _is_plain_class(kind: type) -> bool:
    """Whether its objects hold nothing but their attributes."""
    return not any(
        isinstance(member, C_METHODS) and member.__objclass__ is base
        for base in kind.__mro__
        if base not in (object, types.SimpleNamespace) and base.__module__ != "typing"
        for member in vars(base).values()
    ) and bool(kind.__flags__ & (1 << 9) or kind is types.SimpleNamespace)  # on the heap


is_plain_class: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_plain_class)


def is_inert(x: Any) -> bool:
    """For an object written in C: whether it has no hidden state that a result could turn on."""
    kind = type(x)
    if kind is object or issubclass(kind, _INERT) or is_code(x):
        return True
    if package_of(kind) in ("torch", "shapefuse"):
        return True
    if issubclass(kind, contextvars.ContextVar | weakref.ref):
        return False
    return kind.__hash__ not in (None, object.__hash__) or callable(x)  # what has a value is fixed


def _defining_class(method: Any) -> type:
    """Of a class method in C."""
    kind = method.__self__
    bases = (base for base in kind.__mro__[-2::-1] if method.__name__ in vars(base))
    return next(bases, object)


def package_of(x: Any) -> str:
    """Of a module, class or function, or of an object's class."""
    kind = type(x)
    if issubclass(kind, types.ModuleType):
        name = vars(x).get("__name__")
    elif kind in BOUND_C_METHODS and isinstance(x.__self__, type):
        name = _defining_class(x).__module__
    elif issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        name = x.__module__
    else:
        name = kind.__module__ if "cython" not in kind.__name__ else x.__module__
    return name.partition(".")[0].lstrip("_") if isinstance(name, str) else "builtins"


def name_of(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or type(function).__name__
    if type(function) in BOUND_C_METHODS and isinstance(function.__self__, type):
        name = f"{_defining_class(function).__name__}.{function.__name__}"
    package = package_of(function)
    return name if package == "builtins" else f"{'os' if package == 'posix' else package}.{name}"


class Effect(enum.Enum):
    """What a function in C can depend on."""

    NOTHING = enum.auto()  # it passes its arguments on without a look inside
    REPORTS = enum.auto()  # nothing either, but it shows outside
    ENTRIES = enum.auto()  # the entries of the containers that it is given
    ARGUMENTS = enum.auto()  # all that its arguments hold
    SETTING = enum.auto()  # a setting of the process, which it is cheap and safe to ask for again
    CLOCK = enum.auto()
    UNKNOWN = enum.auto()


_EFFECTS = {
    Effect.NOTHING: """object type super method isinstance issubclass callable __build_class__
        sys._getframe sys.exc_info
        functools.partial weakref.ReferenceType weakref.proxy thread.allocate_lock thread.RLock
        sys.gettrace sys.settrace""",
    Effect.REPORTS: "print breakpoint warnings.warn time.sleep os.putenv os.unsetenv",
    Effect.ENTRIES: """len bool iter next reversed enumerate zip list tuple dict any all
        collections.OrderedDict collections.deque itertools.chain itertools.islice""",
    Effect.ARGUMENTS: """sys.intern os.fspath os._path_normpath os._path_splitroot_ex io.StringIO
        io.BytesIO io.text_encoding""",
    Effect.SETTING: """os.getpid os.getcwd os.cpu_count os.getuid os.sched_getaffinity
        thread.get_ident thread.get_native_id sys.getrecursionlimit""",
    Effect.CLOCK: "datetime.datetime.now datetime.datetime.utcnow datetime.datetime.today"
    " datetime.date.today",
    Effect.UNKNOWN: "input numpy.fromfile",
}
_BY_NAME = {name: effect for effect, names in _EFFECTS.items() for name in names.split()}
_PURE_PACKAGES = frozenset(
    """builtins math cmath operator itertools functools collections heapq bisect array struct types
    string sre re json codecs unicodedata binascii zlib hashlib blake2 md5 sha1 sha2 sha3 sha256
    sha512 decimal datetime statistics random weakref abc typing contextvars warnings
    numpy scipy torch shapefuse""".split()  # noqa: SIM905
)
_ASKS_FOR_SETTING = re.compile(r"\._?(get|is)_\w+$")


def effect_of(function: Any) -> Effect:
    """Of a function or class in C. One that is not known may depend on anything."""
    name, package = name_of(function), package_of(function)
    if name in _BY_NAME:
        return _BY_NAME[name]
    if package == "time":
        return Effect.CLOCK
    if package == "torch" and _ASKS_FOR_SETTING.search(name):
        return Effect.SETTING
    if package in _PURE_PACKAGES:
        return Effect.ARGUMENTS
    is_derived = isinstance(function, type) and not any(
        isinstance(member, (*C_METHODS, types.BuiltinFunctionType))
        for member in vars(function).values()
    )
    return effect_of(function.__base__) if is_derived else Effect.UNKNOWN
