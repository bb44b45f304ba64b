"""The operators on Python numbers that PyTorch's symbolic algebra gets wrong.

It takes `t % 1` for an integer, floors a rounded quotient for `t // s`, turns `a // b // c` into
`a // (b * c)` and `int(a / b)` into `a // b` whatever the signs, and refuses `t ** 2` below zero.
It also regroups floats, which moves `int(n * 0.7 * 10)` by one. Each is recorded in a form that
the algebra leaves alone.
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
from torch.utils._sympy.value_ranges import ValueRanges

from shapefuse._torch import patches
from shapefuse._torch.sizes import expression

_SYMBOLIC = torch.SymInt | torch.SymFloat
_REAL = float | torch.SymFloat


class _Opaque(sympy.Function):  # type: ignore[misc]
    nargs = (2,)
    is_real = True
    sign: ClassVar[str]
    compute: ClassVar[Callable[[Any, Any], Any]]
    kind: ClassVar[type] = float
    keeps_sign: ClassVar[bool] = True  # whether it is at least 0 when its operands are

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> Any:
        if not (a.is_Number and b.is_Number):
            return None
        return sympy.sympify(cls.compute(cls.kind(a), cls.kind(b)))

    def _torch_sympystr(self, printer: Any) -> str:
        """As Python source, for guards."""
        a, b = (_source(x, printer) for x in self.args)
        return f"{self.sign}({a}, {b})" if self.sign.isalpha() else f"(({a}) {self.sign} ({b}))"


def _source(x: sympy.Expr, printer: Any) -> str:
    if x is sympy.nan:
        return "math.nan"
    return repr(float(x)) if x.is_Float else str(printer.doprint(x))


class RealAdd(_Opaque):
    sign, compute = "+", operator.add


class RealSub(_Opaque):
    sign, compute, keeps_sign = "-", operator.sub, False


class RealMul(_Opaque):
    sign, compute = "*", operator.mul


class RealMod(_Opaque):
    sign, compute = "%", operator.mod


class RealFloorDiv(_Opaque):
    sign, compute = "//", operator.floordiv


class RealPow(_Opaque):
    sign, compute = "**", operator.pow


class RealMax(_Opaque):
    sign, compute = "max", max


class RealMin(_Opaque):
    sign, compute = "min", min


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

    def bounds(a: Any, b: Any) -> Any:
        unknown = ValueRanges.unknown_int() if opaque.kind is int else ValueRanges.unknown()
        if opaque.keeps_sign and a.lower >= 0 and b.lower >= 0:
            return ValueRanges(opaque.kind(0), unknown.upper)
        return unknown

    name = apply.__name__ = opaque._torch_handler_name = f"shapefuse_{opaque.__name__}"
    patches.add_method("torch.utils._sympy.reference:PythonReferenceAnalysis", name, apply)
    patches.add_method("torch.utils._sympy.value_ranges:SymPyValueRangeAnalysis", name, bounds)
    return apply


def _round_whole(x: Any, digits: int) -> int:
    """PyTorch 2.11 returns x whatever the digits. This fixes x's value in the trace."""
    return round(int(x), digits)


def _truncate(x: Any) -> Any:
    if hasattr(x, "node") and x.node.hint is None:
        return math.trunc(torch.sym_max(x, 0.0)) - math.trunc(torch.sym_max(-x, 0.0))
    return math.trunc(x) if x >= 0 else -math.trunc(-x)


def _shift_left(x: Any, count: Any) -> Any:
    """PyTorch fails on a count that it cannot see to be positive."""
    torch._check(count >= 0)
    return x * 2**count


def _shift_right(x: Any, count: Any) -> Any:
    torch._check(count >= 0)
    return x // 2**count


_SHIFTS = {operator.lshift: _shift_left, operator.rshift: _shift_right}
_ON_REALS = {
    each.compute: _operator(each) for each in (RealAdd, RealSub, RealMul, RealMod, RealFloorDiv)
}
_POW, _SIGNED = _operator(RealPow), _operator(SignedFloorDiv)
# Python keeps the first operand if either is NaN, which only a number from data can be.
_EXTREMES = {torch.sym_max: _operator(RealMax), torch.sym_min: _operator(RealMin)}
_PLAIN = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.imod: operator.mod,
    operator.ifloordiv: operator.floordiv,
    operator.ipow: operator.pow,
    operator.ilshift: operator.lshift,
    operator.irshift: operator.rshift,
    pow: operator.pow,
    "__round__": round,
}

ORIGINALS: dict[Any, Any] = {
    **{exact: original for original, exact in (_ON_REALS | _SHIFTS | _EXTREMES).items()},
    _POW: operator.pow,
    _SIGNED: operator.floordiv,
    _round_whole: round,
    _truncate: math.trunc,
}


def _is_share_of_a_size(a: Any, b: Any) -> bool:
    """One rounding, in a form whose bounds PyTorch knows and which we can compute in integers."""
    whole, share = (a, b) if isinstance(a, torch.SymInt) else (b, a)
    return isinstance(whole, torch.SymInt) and isinstance(share, float) and 0 < share < math.inf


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
    target = _PLAIN.get(target, target)
    if target is operator.pow:
        return _POW if _is_real_power_of_any_sign(a, b) else None
    if target in _EXTREMES:
        from_data = any(isinstance(x, torch.SymFloat) and x.node.hint is None for x in (a, b))
        return _EXTREMES[target] if from_data else None
    if isinstance(a, _REAL) or isinstance(b, _REAL):
        is_exact = target is operator.mul and _is_share_of_a_size(a, b)
        return None if is_exact else _ON_REALS.get(target)
    if target is operator.floordiv:
        return _SIGNED if _may_merge_wrongly(a, b) else None
    if target in _SHIFTS:
        return _SHIFTS[target] if isinstance(b, torch.SymInt) else None
    return _round_whole if target is round and b < 0 else None


def exact_operator(target: Any, operands: Sequence[Any]) -> Callable[..., Any] | None:
    """What to record in place of a function or method of these traced values, if anything."""
    are_numbers = all(isinstance(x, int | float | _SYMBOLIC) for x in operands)
    if not are_numbers or not any(isinstance(x, _SYMBOLIC) for x in operands) or len(operands) > 2:
        return None
    return _unary(target, *operands) if len(operands) == 1 else _binary(target, *operands)
