"""Entering operators in the table and finding them."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]  # (builder, *args, **kwargs)
Function = TypeVar("Function", bound=Callable[..., Any])

_TABLE: dict[str, Lowering] = {}

# The operators that the host framework computes by design, by the start of their names.
LIBRARY_CALLS = tuple(
    "aten." + name
    for name in """
    mm. bmm. addmm. addbmm. baddbmm. addmv. mv. _addmm_activation. _int_mm. _scaled_mm _grouped_mm.
    convolution. _convolution. convolution_backward.
    _scaled_dot_product_ _flash_attention_ _efficient_attention_ _cudnn_attention_
    sort. argsort. topk. kthvalue. median.
    _embedding_bag
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    _fft_
    linalg_cholesky cholesky linalg_lu linalg_ldl linalg_qr. geqrf. _linalg_svd. _linalg_eigh.
    linalg_eig. linalg_inv_ex. _linalg_solve_ex. linalg_solve_triangular. triangular_solve.
    linalg_lstsq. _linalg_det. _linalg_slogdet.
    """.split()  # noqa: SIM905 (a line for each family)
)


class Unsupported(Exception):
    """Raised by a lowering that cannot express its operator with these arguments."""


def _enter(names: tuple[str, ...], lowering: Lowering) -> None:
    for name in names:
        _TABLE[name if name.startswith("prims.") else "aten." + name] = lowering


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


def find_lowering(name: str) -> Lowering | None:
    """The lowering of an overload such as "aten.add.Tensor"."""
    return _TABLE.get(name) or _TABLE.get(name.rpartition(".")[0])
