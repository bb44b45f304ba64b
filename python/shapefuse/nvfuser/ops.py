"""The operators, as functions that add to the definition whose `with` block is open.

docs/nvfuser.md lists them.
"""

from collections.abc import Callable as _Callable
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from shapefuse.nvfuser import _active
from shapefuse.nvfuser._ops import OPERATORS as _OPERATORS
from shapefuse.nvfuser._ops.table import wrap as _wrap
from shapefuse.nvfuser._types import out_of_scope as _out_of_scope

_QUANTISED = "scaled_mm", "nv_block_quantize", "nv_grouped_block_quantize"
_GROUPED = "cutlass_nvfp4_grouped_mm", "preprocess_grouped_matmul_input_sf"


def _recording(name: str) -> _Callable[..., _Any]:
    def call(*args: _Any, **kwargs: _Any) -> _Any:
        return _active.fusion().call(name, args, kwargs)

    operator = _OPERATORS[name]
    call.__name__ = call.__qualname__ = name
    call.__doc__ = operator.function.__doc__
    vars(call)["__signature__"] = operator.signature
    return call


def _refusing(name: str, family: str) -> _Callable[..., _Any]:
    def refuse(*_args: _Any, **_kwargs: _Any) -> None:
        raise _out_of_scope(f"{name}, like {family},", "Compute it outside the definition.")

    return refuse


def at(arg: _Sequence[_Any], index: int) -> _Any:
    """One scalar of a vector."""
    return arg[_wrap(index, len(arg))]


globals().update({name: _recording(name) for name in _OPERATORS})
globals().update({name: _refusing(name, "every quantised operator") for name in _QUANTISED})
globals().update({name: _refusing(name, "every block-scaled grouped matmul") for name in _GROUPED})
