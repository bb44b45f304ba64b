"""Arrays of other libraries, such as CuPy and JAX, which are shared through DLPack."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse._jit.core.pattern import Pattern, Place, Test, is_array, parts_of, rebuilder
from shapefuse._jit.core.state import State

if TYPE_CHECKING:
    from shapefuse._jit.call import Call

_ON_CPU = (1, 3)  # DLPack's codes for plain and pinned memory


def is_foreign(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__") and not is_array(x)


def has_foreign(call: Call) -> bool:
    return any(is_foreign(place.value) for place in call.leaves)


def is_torch(x: Any) -> bool:
    """Whether it is PyTorch, or a module, function or object of it."""
    name = x.__name__ if isinstance(x, type(sys)) else getattr(x, "__module__", None)
    return is_tensor(x) or (isinstance(name, str) and name.partition(".")[0] == "torch")


def speaks_torch(call: Call) -> bool:
    """Whether the function is written with PyTorch's operators rather than NumPy's."""
    state = State(Pattern((), {}))
    state.watch_function(call.function, "")
    state.explore()
    return state.holds(is_torch) or any(is_tensor(place.value) for place in call.leaves)


def _importer(call: Call) -> Callable[[Any], Any]:
    foreign = [place.value for place in call.leaves if is_foreign(place.value)]
    if not speaks_torch(call) and all(x.__dlpack_device__()[0] in _ON_CPU for x in foreign):
        return np.from_dlpack
    try:
        return importlib.import_module("torch").from_dlpack
    except ModuleNotFoundError as missing:
        raise _C.DeviceError(
            "arrays on a GPU need PyTorch for their results' memory. Run "
            "`pip install shapefuse[torch]`."
        ) from missing


def _exporter(x: Any) -> Callable[[Any], Any] | None:
    """The from_dlpack of x's library, if it has one."""
    if hasattr(x, "__array_namespace__"):
        library = x.__array_namespace__()
    else:
        library = sys.modules.get(type(x).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", None)


def delegate(call: Call, function: Callable[..., Any]) -> Any:
    convert = _importer(call)
    return call.invoke(function, lambda at: convert(at.value) if is_foreign(at.value) else at.value)


def adapter(call: Call, function: Callable[..., Any]) -> _C.Pattern:
    """Serves calls with arrays of these types by converting them for `function`, and converting
    its results back."""
    convert, count, keywords = _importer(call), call.pattern.positional_count, call.pattern.keywords
    foreign = [place for place in call.leaves if is_foreign(place.value)]
    export = _exporter(foreign[0].value)
    for place in foreign:
        kind = call.pattern.derive(lambda *slots, at=place.slot: slots[at].__dlpack_device__()[0])
        kind.require(Test.EQUAL, kind.value)

    def converter(place: Place) -> Callable[[tuple[Any, ...]], Any]:
        slot = place.slot
        if place in call.containers:
            make, inner = rebuilder(place.value), list(map(converter, place.children))
            return lambda slots: make([each(slots) for each in inner])
        return (
            (lambda slots: convert(slots[slot])) if place in foreign else lambda slots: slots[slot]
        )

    def exported(x: Any) -> Any:
        if export is not None and (is_array(x) or isinstance(x, np.generic)):
            return export(np.asarray(x) if isinstance(x, np.generic) else x)
        parts = parts_of(x)
        return x if parts is None else rebuilder(x)(list(map(exported, parts.values())))

    converters = list(map(converter, call.arguments))

    def run(*slots: Any) -> Any:
        given = [each(slots) for each in converters]
        return exported(function(*given[:count], **dict(zip(keywords, given[count:], strict=True))))

    return call.pattern.compile(run)
