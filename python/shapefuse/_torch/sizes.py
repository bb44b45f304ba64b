"""PyTorch's symbolic numbers, and what it knows about them, in our terms."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import is_nested_int

from shapefuse import _C
from shapefuse._builder import Builder, Number, Size, Value
from shapefuse._dtypes import FLOAT64, INT64

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)

_UNBOUNDED = 1 << 62  # PyTorch writes "no bound" as infinity, or as nearly the largest int64

# By the name of a SymPy class. Operands are folded from the left.
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}
_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    **_COMPARISONS,
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "SignedFloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": _C.sym_min,
    "Max": _C.sym_max,
    "And": lambda a, b: (a != 0) & (b != 0),
    "Or": lambda a, b: (a != 0) | (b != 0),
}
_ON_VALUES: dict[str, Callable[[Value, Value], Value]] = {
    **_COMPARISONS,
    "Equality": Value.eq,
    "Unequality": Value.ne,
    **dict.fromkeys(("Add", "RealAdd"), operator.add),
    **dict.fromkeys(("Mul", "RealMul"), operator.mul),
    "RealSub": operator.sub,
    "FloatTrueDiv": operator.truediv,
    "IntTrueDiv": operator.truediv,
    "Min": Value.minimum,
    "Max": Value.maximum,
    "RealMin": lambda a, b: (b < a).select(b, a),
    "RealMax": lambda a, b: (b > a).select(b, a),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural", "RealPow"), lambda a, b: a.apply("pow", b)),
    **dict.fromkeys(("Mod", "PythonMod", "RealMod"), lambda a, b: a.apply("mod", b)),
    "RealFloorDiv": lambda a, b: a.apply("floor_div", b),
}
_ROUNDINGS = {
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "TruncToInt": "trunc",
    "TruncToFloat": "trunc",
    "RoundToInt": "round",
}


class Untranslatable(Exception):
    """An expression with a function that we lack, or a symbol that nothing in the graph binds."""


def expression(x: Any) -> sympy.Expr:
    return x.node.expr if isinstance(x, SYMBOLIC) else sympy.sympify(x)


def is_ragged(x: Any) -> bool:
    """The size of a nested tensor's ragged axis is a token, with no number behind it."""
    return isinstance(x, torch.SymInt) and is_nested_int(x.node.hint)


def _is_whole(e: sympy.Basic) -> bool:
    return bool(getattr(e, "is_integer", False)) or not isinstance(e, sympy.Expr)


class Sizes:
    """Translates the expressions of one graph."""

    def __init__(self, builder: Builder, shape_env: Any) -> None:
        self.builder, self.shape_env = builder, shape_env
        # Symbols that no argument binds, but that can be had at some cost if they are needed.
        self.on_demand: dict[sympy.Basic, Callable[[], Size]] = {}
        # Evaluates what needs floats before the run, if it can. A kernel would make the host wait.
        self.from_arguments: Callable[[sympy.Basic], Size | None] = lambda _: None
        self.reasons: dict[sympy.Basic, str] = {}  # of the assertions that give their own
        self._known: dict[sympy.Basic, Size] = {}
        self._reals: dict[sympy.Basic, Value] = {}
        self._symbols: set[sympy.Basic] = set()

    def of(self, x: Any) -> Size:
        """An int, SymInt or SymBool as a size."""
        if isinstance(x, int):
            return x
        written = x.node._expr  # before replacements, which are slow to apply
        if written not in self._known:
            self._known[written] = self.translate(x.node.expr)
        return self._known[written]

    def of_each(self, xs: Iterable[Any]) -> list[Size]:
        return [self.of(x) for x in xs]

    def operand(self, x: Any) -> Any:
        """A symbolic number as an operator's argument."""
        e = expression(x)
        if isinstance(x, torch.SymFloat):
            return float(e) if e.is_number else Number.of(self._real(e))
        size = self.of(x)
        if isinstance(x, torch.SymInt):
            return size
        return bool(size) if isinstance(size, int) else Number.of(self._real(e).ne(0))

    def is_open(self, x: Any) -> bool:
        """Whether x has a symbol with no value so far."""
        if not isinstance(x, SYMBOLIC) or x.node._expr in self._known:
            return False
        return x.node.expr not in self._known and not x.node.expr.free_symbols <= self._symbols

    def declare(self, x: Any) -> None:
        """Makes a symbol for x, which an argument or a call's result is about to bind. A compound
        expression of unbound symbols is bound as a whole."""
        if not self.is_open(x):
            return
        e, env = expression(x), self.builder.env
        low, high = self._range(e) if isinstance(x, torch.SymInt) else (0, 1)
        hint = x.node.hint
        facts = low, high, None if hint is None else int(hint)
        try:
            self._known[e] = env.symbol(e.name if e.is_Symbol else None, *facts)
        except _C.ArgumentError:  # a symbol of our own has taken the name
            self._known[e] = env.symbol(None, *facts)
        if e.is_Symbol:
            self._symbols.add(e)
        typical = getattr(self.shape_env, "var_to_hint_override", {}).get(e)
        if typical is not None:
            env.suggest(self._known[e], typical)

    def equate(self, x: Any, ours: Size) -> None:
        """Says that a number that PyTorch traced is one that we computed."""
        if isinstance(x, torch.SymFloat):
            self._reals[expression(x)] = ours
        elif not self.is_open(x):
            theirs = self.of(x)
            if not self.builder.proves(ours == theirs):
                self.builder.check(ours == theirs, f"the program was traced with this size as {x}")
        else:
            e = expression(x)
            if isinstance(x, torch.SymBool):  # written as a comparison of a new symbol with 1
                (e,) = e.free_symbols
            self._known[e] = ours
            if e.is_Symbol:
                self._symbols.add(e)
                self._check_range(e, ours)
                self.assume_checks([e])

    def assume_guards(self) -> None:
        """PyTorch tests its guards before every call, so they are facts."""
        for guard in self.shape_env.guards if self.shape_env else ():
            if not isinstance(guard.expr, sympy.Ne):  # these prove nothing that we ask
                self._assume(guard.expr, "PyTorch traced the program under this guard", cheap=True)

    def assume_checks(self, symbols: Iterable[sympy.Basic] | None = None) -> None:
        """Takes over the deferred run-time assertions that can be tested by now."""
        deferred = self.shape_env.deferred_runtime_asserts if self.shape_env else {}
        for symbol in deferred if symbols is None else symbols:
            for check in deferred.get(symbol, ()):
                reason = self.reasons.get(check.expr, f"torch._check({check.expr})")
                self._assume(check.expr, reason, cheap=False)

    def _assume(self, condition: sympy.Basic, reason: str, cheap: bool) -> None:
        condition = self.shape_env.replace(condition)
        if not condition.free_symbols <= self._symbols:
            return
        if cheap and not all(map(_is_whole, sympy.preorder_traversal(condition))):
            return
        try:
            self.builder.check(self.translate(condition), reason)
        except (Untranslatable, _C.LimitError):
            return  # a guard has been tested already, and the graph repeats an assertion

    def _range(self, e: sympy.Basic) -> tuple[int | None, int | None]:
        bounds = self.shape_env.bound_sympy(e)
        low, high = (
            int(end) if end.is_Integer and abs(end) < _UNBOUNDED else None
            for end in (bounds.lower, bounds.upper)
        )
        return low, high

    def _check_range(self, symbol: sympy.Basic, ours: Size) -> None:
        low, high = self._range(symbol)
        reason = f"the program was traced with {symbol} in this range"
        if low is not None:
            self.builder.check(ours >= low, reason)
        if high is not None:
            self.builder.check(ours <= high, reason)

    def translate(self, e: sympy.Basic) -> Size:
        """An integer or a condition."""
        if e not in self._known:
            size = self._whole(e)
            literal = None if isinstance(size, int) else size.literal
            self._known[e] = size if literal is None else literal
        return self._known[e]

    def _whole(self, e: Any) -> Size:
        name = type(e).__name__
        if e.is_Integer or isinstance(e, sympy.logic.boolalg.BooleanAtom):
            return int(e) if e.is_Integer else bool(e)
        if e in self.on_demand:
            return self.on_demand[e]()
        if name in _ROUNDINGS:
            return self._rounded(_ROUNDINGS[name], e)
        if not all(map(_is_whole, e.args)):
            return self._from_fractions(e)
        if name == "Piecewise":
            pieces = [self.translate(part) for pair in e.args for part in pair]
            size = pieces[-2]
            for at in range(len(pieces) - 4, -1, -2):
                size = _C.sym_select(pieces[at + 1], pieces[at], size)
            return size
        try:
            return self._combine(name, [self.translate(each) for each in e.args], e)
        except Untranslatable:
            return self._from_known_parts(e)

    @staticmethod
    def _combine(name: str, parts: list[Size], e: sympy.Basic) -> Size:
        if name in _ON_SIZES:
            return reduce(_ON_SIZES[name], parts)
        if name in ("Pow", "PowByNatural") and isinstance(parts[1], int):
            return parts[0] ** parts[1]
        if name == "Where":
            return _C.sym_select(*parts)
        if name in ("Not", "Abs", "Identity"):
            return parts[0] == 0 if name == "Not" else abs(parts[0]) if name == "Abs" else parts[0]
        raise Untranslatable(e)

    def _from_known_parts(self, e: Any) -> Size:
        """A backward graph may be given 4*a*b and need a*b*c, without ever being given a or b."""
        if e.is_Mul:
            for known in [k for k in self._known if k.is_Mul and k.free_symbols - self._symbols]:
                ratio = sympy.fraction(e / known)
                if all(part.free_symbols <= self._symbols for part in ratio):
                    return self._known[known] * self.translate(ratio[0]) // self.translate(ratio[1])
        if e.is_Pow or type(e).__name__ == "PowByNatural":
            return self._computed_in_floats(e)
        raise Untranslatable(e)

    def _from_fractions(self, e: Any) -> Size:
        if e.is_Relational:
            top, bottom = (e.lhs - e.rhs).as_numer_denom()
            if bottom.is_Integer and top.is_integer:
                return _COMPARISONS[type(e).__name__](self.translate(top), 0)
        elif e.is_Add or e.is_Mul:  # such as a/2, where a is known to be even
            top, bottom = e.as_numer_denom()
            if top.is_integer and bottom.is_integer:
                return self.translate(top) // self.translate(bottom)
        return self._computed_in_floats(e)

    def _rounded(self, op: str, e: Any) -> Size:
        """In integers where float64 would be exact, so that the size is known before any kernel."""
        scale, rest = e.args[0].as_coeff_Mul()
        top, bottom = float(scale).as_integer_ratio()
        kind = type(rest).__name__
        exact = kind == "ToFloat" and max(abs(top), bottom) <= 1 << 16
        if op != "round" and (exact or (kind == "IntTrueDiv" and scale == 1)):
            parts = [self.translate(each) for each in rest.args]
            top, bottom = top * parts[0], bottom * math.prod(parts[1:])
            if op == "ceil":
                return _C.ceildiv(top, bottom)
            if op == "floor" or self.builder.proves((top >= 0) & (bottom > 0)):
                return top // bottom
        return self._computed_in_floats(e)

    def _computed_in_floats(self, e: sympy.Basic) -> Size:
        size = self.from_arguments(e)
        if size is None:
            size = self._real(e, whole=False).to(INT64).item()
        return size if isinstance(e, sympy.Expr) else size != 0

    def _real(self, e: Any, whole: bool = True) -> Value:
        """As a rank-0 value. With `whole`, integer expressions are left to the host."""
        if e in self._reals:
            return self._reals[e]
        name = type(e).__name__
        if e.is_Number:
            return self.builder.constant(float(e), FLOAT64)
        if whole and _is_whole(e) and (name not in _ROUNDINGS or e in self._known):
            return self.builder.constant(self.translate(e), FLOAT64)
        parts = [self._real(each) for each in e.args]
        function = _ROUNDINGS.get(name, name.removeprefix("OpaqueUnaryFn_").lower())
        if name in _ON_VALUES:
            x = reduce(_ON_VALUES[name], parts)
        elif name in ("ToFloat", "Identity"):
            x = parts[0]
        elif function in _C.OPS and len(parts) == 1:
            x = parts[0].apply(function)
        else:
            raise Untranslatable(e)
        return x.to(FLOAT64)
