"""Entering operators in the table and finding them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from shapefuse._builder import Builder, Number, Value
from shapefuse._dtypes import BOOL, FLOAT64, INT64

Lowering = Callable[..., Any]  # (builder, *args, **kwargs)
Function = TypeVar("Function", bound=Callable[..., Any])

_TABLE: dict[str, Lowering] = {}
_CHECKS: dict[str, list[Callable[..., Any]]] = {}
_ON_NUMBERS = {f"aten.{name}" for name in ("add", "sub", "mul", "div", "floor_divide")}

# The operators that the host framework computes by design, by the start of their names.
LIBRARY_CALLS = tuple(
    "aten." + name
    for name in """
    mm. bmm. addmm. addbmm. baddbmm. addmv. mv. _addmm_activation. _int_mm. _scaled_mm _grouped_mm.
    convolution. _convolution. convolution_backward.
    _scaled_dot_product_ _flash_attention_ _efficient_attention_ _cudnn_attention_
    kthvalue. median.
    _embedding_bag
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    _fft_
    linalg_cholesky cholesky linalg_lu linalg_ldl linalg_qr. geqrf. _linalg_svd. _linalg_eigh.
    linalg_eig. linalg_inv_ex. _linalg_solve_ex. linalg_solve_triangular. triangular_solve.
    linalg_lstsq. _linalg_det. _linalg_slogdet. _linalg_check_errors.
    """.split()  # noqa: SIM905 (a line for each family)
)


class Unsupported(Exception):
    """Raised by a lowering that cannot express its operator with these arguments."""


def _in_full(name: str) -> str:
    return name if name.startswith("prims.") else "aten." + name


def _enter(names: tuple[str, ...], lowering: Lowering) -> None:
    _TABLE.update(dict.fromkeys(map(_in_full, names), lowering))


def lowers(*names: str) -> Callable[[Function], Function]:
    """Enters a function for operators such as "add" (every overload) or "max.dim"."""

    def decorate(function: Function) -> Function:
        _enter(names, lambda _builder, *args, **kwargs: function(*args, **kwargs))
        return function

    return decorate


def creates(*names: str) -> Callable[[Function], Function]:
    """The same for a function that may have no tensor operand, and so takes the builder first."""

    def decorate(function: Function) -> Function:
        _enter(names, function)
        return function

    return decorate


def checks(*names: str) -> Callable[[Function], Function]:
    """Enters a function that stands before a lowering, to refuse what PyTorch refuses. It takes
    the lowering, the builder and the operator's arguments."""

    def decorate(function: Function) -> Function:
        for name in names:
            _CHECKS.setdefault(_in_full(name), []).append(function)
        return function

    return decorate


def _behind(check: Callable[..., Any], lowering: Lowering) -> Lowering:
    return lambda builder, *args, **kwargs: check(
        functools.partial(lowering, builder), builder, *args, **kwargs
    )


def _with_a_value(lowering: Lowering) -> Lowering:
    """PyTorch's arithmetic also takes two numbers, and then no operand would know the builder."""

    def lower(builder: Builder, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, Value) for x in args):
            kind = type(args[0])
            dtype = FLOAT64 if kind is float else BOOL if kind is bool else INT64
            args = Number.of(builder.constant(args[0], dtype)), *args[1:]
        return lowering(builder, *args, **kwargs)

    return lower


def find_lowering(name: str, checked: bool = True) -> Lowering | None:
    """The lowering of an overload such as "aten.add.Tensor". Unless it is `checked`, it computes
    with values that PyTorch refuses."""
    operator = name.rpartition(".")[0]
    lowering = _TABLE.get(name) or _TABLE.get(operator)
    if lowering is None or not checked:
        return lowering
    for check in (*_CHECKS.get(name, ()), *_CHECKS.get(operator, ())):
        lowering = _behind(check, lowering)
    return _with_a_value(lowering) if operator in _ON_NUMBERS else lowering
