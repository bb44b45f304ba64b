"""Arrays of other libraries, such as CuPy and JAX, which are shared through DLPack."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shapefuse import _C
from shapefuse._jit.core.pattern import is_array

_ON_CPU = (1, 3)  # DLPack's codes for plain and pinned memory
_DEFAULT_STREAM = 1  # DLPack's name for it
_LOAN = "_shapefuse_loan"


class Loan(NamedTuple):
    """How a tensor differs from the array that it stands for."""

    is_read_only: bool
    memory: Any  # the array as a tensor, with `reversed_axes` the other way round
    reversed_axes: list[int]


def is_foreign(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__") and not (is_array(x) or isinstance(x, np.generic))


def is_immutable(x: Any) -> bool:
    """Whether `x += 1` makes a new array, as in JAX."""
    return hasattr(type(x), "__add__") and not hasattr(type(x), "__iadd__")


def is_on_cpu(x: Any) -> bool:
    return x.__dlpack_device__()[0] in _ON_CPU


def _cannot_share(x: Any, error: BufferError) -> _C.Error:
    return _C.ArgumentError(f"a {type(x).__name__} cannot be shared: {error}. Pass a plain copy.")


def as_ndarray(x: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.from_dlpack(x)
    except BufferError as error:
        raise _cannot_share(x, error) from error
    if is_immutable(x):
        array.flags.writeable = False
    return array


def _torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError as missing:
        raise _C.DeviceError(
            "arrays on a GPU need PyTorch for their results' memory. Run "
            "`pip install shapefuse[torch]`."
        ) from missing


def _stream_of(x: Any) -> Any:
    """The one that calls run on."""
    return _torch().cuda.current_stream(x.__dlpack_device__()[1])


def as_tensor(x: Any) -> Any:
    """PyTorch's own importer drops the read-only flag, and aborts on a negative stride."""
    options = {} if is_on_cpu(x) else {"stream": _stream_of(x).cuda_stream or _DEFAULT_STREAM}
    try:
        try:
            capsule = x.__dlpack__(**options, max_version=(1, 0))
        except TypeError:  # from before DLPack 1.0
            capsule = x.__dlpack__(**options)
    except BufferError as error:
        raise _cannot_share(x, error) from error
    capsule, axes, is_read_only = _C.plain_capsule(capsule)
    tensor = memory = _torch().from_dlpack(capsule)
    if axes or is_read_only or is_immutable(x):
        tensor = memory.flip(axes) if axes else memory.detach()
        setattr(tensor, _LOAN, Loan(is_read_only or is_immutable(x), memory, axes))
    return tensor


def loan_of(x: Any) -> Loan | None:
    return getattr(x, _LOAN, None)


def with_loans(
    run: Callable[..., Any], names: Mapping[int, str], written: Sequence[int]
) -> Callable[..., Any]:
    """Sees to a call's writes to tensors from `as_tensor`. `names` has each input, by slot."""

    def lending(*slots: Any) -> Any:
        loans = {slot: loan for slot in names if (loan := loan_of(slots[slot]))}
        copied = {slot: loan.memory for slot, loan in loans.items() if loan.reversed_axes}
        for slot in written:
            if slot in loans and loans[slot].is_read_only:
                raise _C.ArgumentError(
                    f"'{names[slot]}' is updated in place, but is read-only. Pass a copy of it."
                )
        memory = tuple(copied.get(slot, x) for slot, x in enumerate(slots))
        for pair in _C.overlaps(memory, tuple(names)) if copied else ():
            if not (copied.keys().isdisjoint(pair) or set(written).isdisjoint(pair)):
                raise _C.ArgumentError(
                    f"'{names[pair[0]]}' and '{names[pair[1]]}' share memory, one is written, and "
                    "one has a negative stride. Pass a copy."
                )
        result = run(*slots)
        for slot in copied.keys() & written:
            copied[slot].copy_(slots[slot].flip(loans[slot].reversed_axes))
        return result

    return lending if written else run


def exporter(x: Any) -> Callable[[Any], Any] | None:
    """The from_dlpack of x's library, if it has one."""
    if hasattr(x, "__array_namespace__"):
        library = x.__array_namespace__()
    else:
        library = sys.modules.get(type(x).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", None)


def order_after_call(x: Any, tensor: Any) -> None:
    """Has what x's library does next on the GPU, such as to read or free x, wait for the call.

    A library that imports a tensor names its current stream, which PyTorch then makes wait. One
    with immutable arrays orders only the uses of that tensor, so the host waits instead.
    """
    export = None if is_immutable(x) else exporter(x)
    if export is None:
        _stream_of(x).synchronize()
    else:
        export(tensor)
