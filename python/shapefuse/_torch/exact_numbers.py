"""The operators on Python numbers that PyTorch's symbolic algebra gets wrong.

It takes `t % 1` for an integer, floors a rounded quotient for `t // s`, turns `a // b // c` into
`a // (b * c)` and `int(a / b)` into `a // b` whatever the signs, and refuses `t ** 2` below zero.
Each is recorded in a form that the algebra leaves alone.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, handle_sym_dispatch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv, IntTrueDiv
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from shapefuse._torch.sizes import expression

_SYMBOLIC = torch.SymInt | torch.SymFloat
_REAL = float | torch.SymFloat


class _Opaque(sympy.Function):  # type: ignore[misc]
    nargs = (2,)
    is_real = True
    sign: ClassVar[str]
    compute: ClassVar[Callable[[Any, Any], Any]]
    kind: ClassVar[type] = float

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> Any:
        if not (a.is_Number and b.is_Number):
            return None
        return sympy.sympify(cls.compute(cls.kind(a), cls.kind(b)))

    def _torch_sympystr(self, printer: Any) -> str:
        """As Python source, for guards."""
        a, b = (repr(float(x)) if x.is_Float else printer.doprint(x) for x in self.args)
        return f"(({a}) {self.sign} ({b}))"


class RealMod(_Opaque):
    sign, compute = "%", operator.mod


class RealFloorDiv(_Opaque):
    sign, compute = "//", operator.floordiv


class RealPow(_Opaque):
    sign, compute = "**", operator.pow


class SignedFloorDiv(_Opaque):
    sign, compute, kind, is_integer = "//", operator.floordiv, int, True


def _operator(opaque: type[_Opaque]) -> Callable[[Any, Any], Any]:
    """A function on numbers, symbols and proxies, which PyTorch's interpreters learn by name."""

    def apply(a: Any, b: Any) -> Any:
        for x in a, b:
            if isinstance(x, torch.fx.Proxy):
                return x.tracer.create_proxy("call_function", apply, (a, b), {})
        symbols = [x.node for x in (a, b) if isinstance(x, _SYMBOLIC)]
        if not symbols:
            return opaque.compute(opaque.kind(a), opaque.kind(b))
        if get_proxy_mode():
            return handle_sym_dispatch(apply, (a, b), {})
        hints = [x.node.hint if isinstance(x, _SYMBOLIC) else x for x in (a, b)]
        hint = None if None in hints else apply(*hints)
        e = opaque(*(expression(x if isinstance(x, _SYMBOLIC) else x * 1) for x in (a, b)))
        node = SymNode(e, symbols[0].shape_env, opaque.kind, hint)
        return torch.SymInt(node) if opaque.kind is int else torch.SymFloat(node)

    name = apply.__name__ = opaque._torch_handler_name = f"shapefuse_{opaque.__name__}"
    unknown = ValueRanges.unknown_int if opaque.kind is int else ValueRanges.unknown
    setattr(PythonReferenceAnalysis, name, staticmethod(apply))
    setattr(SymPyValueRangeAnalysis, name, staticmethod(lambda *_: unknown()))
    return apply


def _round_whole(x: Any, digits: int) -> int:
    """PyTorch 2.11 returns x whatever the digits. This fixes x's value in the trace."""
    return round(int(x), digits)


def _truncate(x: Any) -> Any:
    if isinstance(x, torch.SymFloat) and x.node.hint is None:
        return math.trunc(torch.sym_max(x, 0.0)) - math.trunc(torch.sym_max(x * -1, 0.0))
    return math.trunc(x) if x >= 0 else -math.trunc(-x)


_MOD, _FLOOR_DIV, _POW, _SIGNED = map(_operator, (RealMod, RealFloorDiv, RealPow, SignedFloorDiv))

ORIGINALS: dict[Any, Any] = {
    _MOD: operator.mod,
    _FLOOR_DIV: operator.floordiv,
    _POW: operator.pow,
    _SIGNED: operator.floordiv,
    _round_whole: round,
    _truncate: math.trunc,
}


def _may_merge_wrongly(a: Any, b: Any) -> bool:
    if not expression(a).has(FloorDiv):
        return False
    if not isinstance(b, torch.SymInt):
        return bool(b < 0)
    divisor = expression(b)
    if divisor.is_Symbol and b.node.hint is not None:
        return bool(b < 0)  # one guard, and the algebra can still reason about sizes
    parts = divisor, *divisor.free_symbols
    return any(b.node.shape_env.bound_sympy(each).lower < 0 for each in parts)


def _is_real_power_of_any_sign(a: Any, b: Any) -> bool:
    if isinstance(b, _SYMBOLIC):
        return isinstance(b, torch.SymInt) and isinstance(a, _REAL)
    return b % 1 == 0 and (b < 0 or isinstance(a, _REAL) or isinstance(b, _REAL))


def _unary(target: Any, x: Any) -> Callable[..., Any] | None:
    is_quotient = isinstance(x, torch.SymFloat) and expression(x).has(IntTrueDiv)
    truncates = target in (torch.sym_int, math.trunc, "__trunc__")
    return _truncate if truncates and is_quotient and not statically_known_true(x >= 0) else None


def _binary(target: Any, a: Any, b: Any) -> Callable[..., Any] | None:
    is_real = isinstance(a, _REAL) or isinstance(b, _REAL)
    if target in (operator.mod, operator.imod):
        return _MOD if is_real else None
    if target in (operator.floordiv, operator.ifloordiv):
        return _FLOOR_DIV if is_real else _SIGNED if _may_merge_wrongly(a, b) else None
    if target in (operator.pow, operator.ipow, pow):
        return _POW if _is_real_power_of_any_sign(a, b) else None
    return _round_whole if target in (round, "__round__") and not is_real and b < 0 else None


def exact_operator(target: Any, operands: Sequence[Any]) -> Callable[..., Any] | None:
    """What to record in place of a function or method of these traced values, if anything."""
    are_numbers = all(isinstance(x, int | float | _SYMBOLIC) for x in operands)
    if not are_numbers or not any(isinstance(x, _SYMBOLIC) for x in operands) or len(operands) > 2:
        return None
    return _unary(target, *operands) if len(operands) == 1 else _binary(target, *operands)
