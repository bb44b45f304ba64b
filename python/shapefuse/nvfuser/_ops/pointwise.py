"""Operators on tensors and scalars, element by element."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shapefuse import _C
from shapefuse._builder import Value, dense_strides
from shapefuse._dtypes import BOOL, INT32
from shapefuse._operators import activations, complex_math, float_bits
from shapefuse._operators import pointwise as real
from shapefuse._operators.complex_math import Complex
from shapefuse._operators.promotion import is_literal
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item, Lowering, common_type, host_scalar
from shapefuse.nvfuser._ops import real_math
from shapefuse.nvfuser._ops.host_scalars import fold, fold_cast
from shapefuse.nvfuser._ops.table import (
    MaybeScalar,
    Operand,
    Scalar,
    Tensor,
    Type,
    operator,
    require_category,
    require_ordered,
)
from shapefuse.nvfuser._types import Category

Function = Callable[..., Any]
TypeRule = Callable[[DataType], DataType]

# These give the same bits whether they read 64 of them as signed or as unsigned.
_SIGN_BLIND = {"add", "sub", "mul", "neg", "eq", "ne", "logical_right_shift"} | {
    f"bitwise_{name}" for name in ("not", "and", "or", "xor", "left_shift")
}


def _still_expanded(operands: Sequence[Item], rank: int) -> frozenset[int]:
    """The axes along which some operand is expanded and none varies."""

    def repeats(x: Item, axis: int) -> bool:
        return axis < 0 or axis in x.expanded or is_literal(x.shape[axis], 1)

    some = {axis + rank - x.rank for x in operands for axis in x.expanded}
    return frozenset(a for a in some if all(repeats(x, a - rank + x.rank) for x in operands))


def elementwise(
    lowering: Lowering,
    function: Function,
    operands: Sequence[Item],
    dtypes: Sequence[DataType],
    result_type: DataType,
) -> Item:
    """Calls a function on operands of the given types. A complex one is passed as a `Complex`."""
    shape = lowering.common_shape([x.shape for x in operands])
    arguments: list[Any] = []
    for x, dtype in zip(operands, dtypes, strict=True):
        parts = [lowering.fit(part, shape) for part in lowering.values(x, dtype)]
        arguments.append(Complex(*parts) if len(parts) == 2 else parts[0])
    result = function(*arguments)
    stored = types.storage(result_type)
    results = result if isinstance(result, Complex) else [result]
    return Item(
        result_type,
        tuple(part.to(stored).expand(shape) for part in results),
        any(x.is_tensor for x in operands),
        _still_expanded(operands, len(shape)),
    )


def _kept(dtype: DataType) -> DataType:
    return dtype


def _boolean(_: DataType) -> DataType:
    return DataType.Bool


def _only(*allowed: Category) -> TypeRule:
    def rule(dtype: DataType) -> DataType:
        require_category(dtype, *allowed)
        return dtype

    return rule


def _wide_float(dtype: DataType) -> DataType:
    if dtype not in (DataType.Float, DataType.Double):
        raise _C.DTypeError(f"the operands promote to {dtype}. Cast them to Float or Double.")
    return dtype


def _define(
    name: str,
    arity: int,
    computes_in: TypeRule,
    on_reals: Function,
    on_complex: Function | None = None,
    gives: TypeRule = _kept,
) -> None:
    def lower(lowering: Lowering, *operands: Item) -> Item:
        dtype = computes_in(common_type(*operands))
        folded = fold(lowering, name, dtype, *operands)
        if folded is not None:
            return host_scalar(gives(dtype), folded)
        function = on_complex if types.is_complex(dtype) else on_reals
        if function is None or (dtype is DataType.UInt64 and name not in _SIGN_BLIND):
            require_ordered(dtype)
        assert function is not None
        return elementwise(lowering, function, operands, [dtype] * arity, gives(dtype))

    def unary(lowering: Lowering, arg: Operand) -> Item:
        return lower(lowering, arg)

    def binary(lowering: Lowering, lhs: Operand, rhs: Operand) -> Item:
        return lower(lowering, lhs, rhs)

    operator(name, arg1="lhs", arg2="rhs")(unary if arity == 1 else binary)


def _primitive(op: str) -> Function:
    """Arithmetic on bools is done as in C: on integers, whose result becomes a bool again."""

    def apply(*operands: Value) -> Value:
        x, *others = (each.to(INT32) if each.dtype is BOOL else each for each in operands)
        return x.apply(op, *others)

    return apply


def _in_double(function: Function) -> Function:
    """Complex formulas cancel and overflow where real functions do not."""
    return lambda *operands: function(*map(complex_math.widened, operands))


def _complex_function(name: str) -> Function | None:
    return _in_double(complex_math.FUNCTIONS[name]) if name in complex_math.FUNCTIONS else None


def _frac(x: Value) -> Value:
    return x - x.apply("trunc") if x.dtype.is_float else x.builder.constant(0, x.dtype)


def _isfinite(x: Value) -> Value:
    return x.apply("abs") < math.inf if x.dtype.is_float else x.eq(x)


def _is_infinity(infinity: float, x: Value) -> Value:
    return x.eq(infinity) if x.dtype.is_float else x.ne(x)


_FLOAT_FUNCTIONS = """
    acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp exp2 expm1 log log10 log1p log2
    erf erfc erfinv lgamma reciprocal rsqrt sqrt sigmoid
"""
for _name in _FLOAT_FUNCTIONS.split():
    _define(_name, 1, types.floating, _primitive(_name), _complex_function(_name))
_define("erfcinv", 1, types.floating, real_math.erfcinv)
_define("atan2", 2, types.floating, _primitive("atan2"))
_define("truediv", 2, types.floating, _primitive("div"), complex_math.div)

for _name in ("ceil", "floor", "round", "trunc"):
    _define(_name, 1, _kept, partial(real.rounding, _name))
_define("abs", 1, _kept, real.absolute, complex_math.magnitude, gives=types.real_type)
_define("frac", 1, _kept, _frac)
_define("relu", 1, _kept, activations.relu)
_define("silu", 1, _kept, activations.silu, _complex_function("silu"))
_define("sign", 1, _kept, real.sign, _complex_function("sign"))

_define("neg", 1, types.widened, _primitive("neg"), complex_math.neg)
_define("add", 2, types.widened, Value.__add__, complex_math.add)
_define("sub", 2, types.widened, _primitive("sub"), complex_math.sub)
_define("mul", 2, types.widened, Value.__mul__, complex_math.mul)
_define("div", 2, types.widened, _primitive("div"), complex_math.div)
_define("minimum", 2, types.widened, Value.minimum)
_define("maximum", 2, types.widened, Value.maximum)
_define("mod", 2, _only(Category.BOOL, Category.INTEGER), _primitive("rem"))
_define("fmod", 2, types.widened, _primitive("rem"))
_define("remainder", 2, types.widened, _primitive("mod"))
_define("nextafter", 2, _wide_float, float_bits.nextafter)

for _name, _test, _complex_test in (
    ("eq", Value.eq, lambda a, b: a.re.eq(b.re) & a.im.eq(b.im)),
    ("ne", Value.ne, lambda a, b: a.re.ne(b.re) | a.im.ne(b.im)),
    ("lt", Value.__lt__, None),
    ("le", Value.__le__, None),
    ("gt", Value.__gt__, None),
    ("ge", Value.__ge__, None),
):
    _define(_name, 2, _kept, _test, _complex_test, gives=_boolean)
_define("signbit", 1, _kept, real.signbit, gives=_boolean)
_define("isfinite", 1, _kept, _isfinite, lambda z: _isfinite(z.re) & _isfinite(z.im), _boolean)
_define("isinf", 1, _kept, real.isinf, lambda z: real.isinf(z.re) | real.isinf(z.im), _boolean)
_define("isnan", 1, _kept, real.isnan, lambda z: real.isnan(z.re) | real.isnan(z.im), _boolean)
_define("isneginf", 1, _kept, partial(_is_infinity, -math.inf), gives=_boolean)
_define("isposinf", 1, _kept, partial(_is_infinity, math.inf), gives=_boolean)
_define("isreal", 1, _kept, lambda x: x.builder.constant(1, BOOL), lambda z: z.im.eq(0), _boolean)

_BITS, _INTEGERS = _only(Category.BOOL, Category.INTEGER), _only(Category.INTEGER)
for _kind, _rule in (("logical", _boolean), ("bitwise", _BITS)):
    _define(f"{_kind}_not", 1, _rule, Value.__invert__)
    _define(f"{_kind}_and", 2, _rule, Value.__and__)
    _define(f"{_kind}_or", 2, _rule, Value.__or__)
_define("bitwise_xor", 2, _BITS, lambda a, b: a.apply("xor", b))
_define("bitwise_left_shift", 2, _INTEGERS, _primitive("shift_left"))
_define("bitwise_right_shift", 2, _INTEGERS, _primitive("shift_right"))
_define("logical_right_shift", 2, _INTEGERS, real_math.logical_right_shift)
_define("gcd", 2, _INTEGERS, real_math.gcd)


@operator("pow", arg1="lhs", arg2="rhs")
def power(lowering: Lowering, lhs: Operand, rhs: Operand) -> Item:
    dtype = types.widened(common_type(lhs, rhs))
    function: Function = real.power
    if dtype is DataType.UInt64:
        require_ordered(dtype)
    if types.is_complex(dtype):
        function = _in_double(complex_math.power)
    elif rhs.is_constant and rhs.dtype not in types.NARROW_FLOATS and lhs.is_tensor:
        return elementwise(lowering, lambda x: real.power(x, rhs.real), [lhs], [dtype], dtype)
    return elementwise(lowering, function, [lhs, rhs], [dtype] * 2, dtype)


@operator()
def cast(lowering: Lowering, arg: Operand, dtype: Type) -> Item:
    return fold_cast(arg, types.supported(dtype)) or lowering.cast(arg, dtype)


@operator("set")
def copy(_: Lowering, arg: Operand) -> Item:
    return Item(arg.dtype, arg.parts, arg.is_tensor, arg.expanded)


@operator()
def segment_set(_: Lowering, arg: Tensor) -> Item:
    """A copy that is written to memory, so that a kernel ends here."""
    return arg.map(lambda x: x.layout(dense_strides(x.shape)))


@operator("real")
def real_part(_: Lowering, arg: Operand) -> Item:
    return Item(types.real_type(arg.dtype), arg.parts[:1], arg.is_tensor, arg.expanded)


@operator()
def imag(_: Lowering, arg: Operand) -> Item:
    require_category(arg.dtype, Category.COMPLEX)
    return Item(types.real_type(arg.dtype), arg.parts[1:], arg.is_tensor, arg.expanded)


@operator("complex", arg1="lhs", arg2="rhs")
def from_parts(lowering: Lowering, lhs: Operand, rhs: Operand) -> Item:
    if lhs.dtype is not rhs.dtype:
        raise _C.DTypeError(f"the parts are {lhs.dtype} and {rhs.dtype}. Cast one to the other.")
    require_category(lhs.dtype, Category.FLOAT)
    dtype = types.complex_type(lhs.dtype)
    return elementwise(lowering, Complex, [lhs, rhs], [lhs.dtype] * 2, dtype)


@operator(arg1="condition", arg2="x", arg3="y")
def where(lowering: Lowering, condition: Operand, x: Operand, y: Operand) -> Item:
    if condition.dtype is not DataType.Bool:
        raise _C.DTypeError(f"the condition is {condition.dtype}, not Bool. Compare it with zero.")
    dtype, operands = common_type(x, y), [condition, x, y]
    if types.category(dtype) <= Category.INTEGER and all(each.is_on_host for each in operands):
        return host_scalar(dtype, _C.sym_select(condition.real != 0, x.real, y.real))
    choose = complex_math.select if types.is_complex(dtype) else Value.select
    return elementwise(lowering, choose, operands, [DataType.Bool, dtype, dtype], dtype)


def _promoting(lowering: Lowering, on_reals: Function, on_complex: Function, *xs: Item) -> Item:
    dtype = types.widened(common_type(*xs))
    function = on_complex if types.is_complex(dtype) else on_reals
    return elementwise(lowering, function, xs, [dtype] * len(xs), dtype)


@operator(arg1="start", arg2="end", arg3="weight")
def lerp(lowering: Lowering, start: Operand, end: Operand, weight: Operand) -> Item:
    def on_reals(a: Value, b: Value, w: Value) -> Value:
        return real.lerp(a, b, w) if a.dtype.is_float else a + w * (b - a)

    def on_complex(a: Complex, b: Complex, w: Complex) -> Complex:
        return complex_math.add(a, complex_math.mul(w, complex_math.sub(b, a)))

    return _promoting(lowering, on_reals, on_complex, start, end, weight)


@operator()
def addcmul(lowering: Lowering, arg1: Operand, arg2: Operand, arg3: Operand, arg4: Scalar) -> Item:
    """arg1 + arg2 * arg3 * arg4."""

    def on_complex(a: Complex, b: Complex, c: Complex, scale: Complex) -> Complex:
        return complex_math.add(a, complex_math.mul(complex_math.mul(b, c), scale))

    return _promoting(
        lowering, lambda a, b, c, s: a + b * c * s, on_complex, arg1, arg2, arg3, arg4
    )


@operator()
def add_alpha(lowering: Lowering, arg1: Operand, arg2: Operand, alpha: Scalar) -> Item:
    def on_complex(a: Complex, b: Complex, scale: Complex) -> Complex:
        return complex_math.add(a, complex_math.mul(b, scale))

    return _promoting(lowering, lambda a, b, s: a + b * s, on_complex, arg1, arg2, alpha)


@operator()
def sub_alpha(lowering: Lowering, arg1: Operand, arg2: Operand, alpha: Scalar) -> Item:
    def on_complex(a: Complex, b: Complex, scale: Complex) -> Complex:
        return complex_math.sub(a, complex_math.mul(b, scale))

    return _promoting(lowering, lambda a, b, s: a - b * s, on_complex, arg1, arg2, alpha)


@operator(min="min_val", max="max_val")
def clamp(
    lowering: Lowering, arg: Operand, min_val: MaybeScalar = None, max_val: MaybeScalar = None
) -> Item:
    require_ordered(arg.dtype)

    def clamped(x: Value) -> Value:
        for op, bound in (("maximum", min_val), ("minimum", max_val)):
            if bound is not None and x.dtype.is_float:
                x = x.apply(op, lowering.value(bound, arg.dtype))
            elif bound is not None:  # a distant bound must not wrap round
                wide = DataType.Double if bound.category is Category.FLOAT else DataType.Int
                limit = lowering.value(bound, wide)
                own = x.to(limit.dtype)
                x = (own < limit if op == "maximum" else own > limit).select(limit.to(x.dtype), x)
        return x

    return elementwise(lowering, clamped, [arg], [arg.dtype], arg.dtype)


@operator()
def threshold(lowering: Lowering, arg: Operand, threshold: Scalar, value: Scalar) -> Item:
    """`value` where arg <= threshold."""
    compared = common_type(arg, threshold)
    require_ordered(compared)
    return elementwise(
        lowering,
        lambda x, limit, fill: (x.to(limit.dtype) <= limit).select(fill, x),
        [arg, threshold, value],
        [arg.dtype, compared, arg.dtype],
        arg.dtype,
    )
