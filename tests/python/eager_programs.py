"""Runs a printed .sf program on PyTorch's own operators, one statement at a time.

Where PyTorch raises or traps and Shapefuse defines a result (an integer divided by zero, the
maximum of nothing), the operands are adjusted so that PyTorch gives that result.
"""

import builtins
import functools
import math
import re

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = {
    "b8": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f8e5m2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
SAME_NAME = """neg abs floor ceil trunc round reciprocal exp exp2 expm1 log log2 log10
    log1p sigmoid sin cos tan asin acos atan tanh asinh acosh atanh erfc erfinv lgamma
    add sub mul pow maximum minimum atan2 copysign eq ne lt le reshape permute"""


def cast(dtype, x):
    return x.to(dtype) if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=dtype)


def in_float32(function):
    """On the CPU, some of PyTorch's 16-bit operators round between steps, and its erf is coarse."""

    def widened(*arguments, **keywords):
        dtype = arguments[0].dtype
        if dtype not in (torch.float16, torch.bfloat16):
            return function(*arguments, **keywords)
        wide = [x.float() if isinstance(x, torch.Tensor) else x for x in arguments]
        return function(*wide, **keywords).to(dtype)

    return widened


def without_float8(function):
    """PyTorch only moves and casts 8-bit floats, so other work on them is done in float32."""

    def is_float8(x):
        return isinstance(x, torch.Tensor) and x.dtype == torch.float8_e5m2

    def widened(*arguments, **keywords):
        if not any(map(is_float8, tree_leaves((arguments, keywords)))):
            return function(*arguments, **keywords)
        arguments, keywords = tree_map_only(is_float8, torch.Tensor.float, (arguments, keywords))
        result = function(*arguments, **keywords)
        return result.to(torch.float8_e5m2) if result.is_floating_point() else result

    return widened


def in_float64(function):
    """Its vector fmod gives NaN for a quotient past float32's range, and cosh overflows early."""
    return lambda *operands: function(*(x.double() for x in operands)).to(operands[0].dtype)


def sqrt(x):
    """PyTorch's comes from MKL, and is not always correctly rounded."""
    with np.errstate(invalid="ignore"):
        return torch.as_tensor(np.sqrt(x.double().numpy())).to(x.dtype)


def division(of_floats, of_integers, is_quotient):
    def divide(a, b):
        if a.is_floating_point():
            return of_floats(a, b)
        negates = (b < 0) & (~b == 0)
        result = of_integers(a, torch.where((b == 0) | negates, torch.ones_like(b), b))
        result = torch.where(negates, -result, result) if is_quotient else result
        return torch.where(b == 0, torch.zeros_like(result), result)

    return divide


def merged(x, axes):
    """x with the axes moved to the end and made one."""
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    sizes = [x.shape[axis] for axis in kept]
    return x.permute(kept + axes).reshape([*sizes, math.prod(x.shape[axis] for axis in axes)])


def identity(dtype, is_lowest):
    if dtype.is_floating_point:
        return -math.inf if is_lowest else math.inf
    if dtype == torch.bool:
        return not is_lowest
    return torch.iinfo(dtype).min if is_lowest else torch.iinfo(dtype).max


def extreme(is_maximum, x, axes):
    if not isinstance(x, torch.Tensor):
        return (builtins.max if is_maximum else builtins.min)(x, axes)
    rows = merged(x, axes)
    if rows.shape[-1] == 0:
        return rows.new_full(rows.shape[:-1], identity(x.dtype, is_maximum))
    return rows.amax(-1) if is_maximum else rows.amin(-1)


def extreme_position(function, x, axes):
    rows = merged(x.to(torch.uint8) if x.dtype == torch.bool else x, axes)
    if rows.shape[-1] == 0:
        return rows.new_zeros(rows.shape[:-1], dtype=torch.int64)
    return function(rows, -1)


def narrow(x, axis, start, length, step=1):
    if length == 0:
        return x.narrow(axis, 0, 0)
    if step < 0:
        return narrow(x.flip(axis), axis, x.shape[axis] - 1 - start, length, -step)
    return x[(slice(None),) * axis + (slice(start, start + (length - 1) * step + 1, step),)]


def pad(x, before, after, fill):
    """Pads and then crops, since PyTorch cannot crop more than there was."""
    for axis, (left, right) in enumerate(zip(before, after, strict=True)):
        size = x.shape[axis] + left + right
        sides = [(*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]) for width in (left, right)]
        x = torch.cat([fill.expand(sides[0]), x, fill.expand(sides[1])], axis)
        x = narrow(x, axis, max(-left, 0), size)
    return x


def subscripts(at, sizes):
    def positions(axis):
        return torch.arange(sizes[axis]).reshape([-1] + [1] * (len(sizes) - 1 - axis))

    return [(positions(s) if isinstance(s, int) else s.long()).expand(sizes) for s in at]


def gather(x, at, sizes, wrap=False):
    return x[tuple(subscripts(at, sizes))] if math.prod(sizes) else x.new_empty(sizes)


def scatter(x, at, updates, combine, wrap=False):
    if updates.numel() == 0:
        return x
    places = torch.zeros(updates.shape, dtype=torch.int64)
    for size, index in zip(x.shape, subscripts(at, updates.shape), strict=True):
        places = places * size + index % size
    flat, operands = x.flatten(), (0, places.flatten(), updates.flatten())
    if combine is torch.clone:
        return flat.scatter(*operands).reshape(x.shape)
    how = {NAMES[name]: reduction for name, reduction in COMBINERS.items()}
    return flat.scatter_reduce(*operands, how[combine]).reshape(x.shape)


def select(condition, a, b):
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, a, b)
    return a if condition else b


def strided(x, sizes, strides, offset):
    if math.prod(sizes) == 0:
        return x.new_empty(sizes)
    return x.as_strided(sizes, strides, x.storage_offset() + offset)


NAMES = {
    **{name: getattr(torch, name) for name in SAME_NAME.split()},
    **{name: functools.partial(cast, dtype) for name, dtype in DTYPES.items()},
    "uint8": functools.partial(cast, torch.uint8),
    "inf": math.inf,
    "nan": math.nan,
    "true": True,
    "copy": torch.clone,
    "bitwise_not": torch.bitwise_not,
    "bitwise_and": torch.bitwise_and,
    "bitwise_or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "div": division(torch.div, functools.partial(torch.div, rounding_mode="trunc"), True),
    "floor_div": division(in_float32(torch.floor_divide), torch.floor_divide, True),
    "mod": division(in_float64(torch.remainder), torch.remainder, False),
    "rem": division(in_float64(torch.fmod), torch.fmod, False),
    "sqrt": sqrt,
    "rsqrt": in_float32(torch.rsqrt),
    "erf": in_float32(torch.erf),
    "sinh": in_float64(torch.sinh),
    "cosh": in_float64(torch.cosh),
    "select": select,
    "bitcast": lambda x, to: x.view(to.args[0]),
    "size": torch.tensor,
    "iota": torch.arange,
    "ceildiv": lambda a, b: -(-a // b),
    "sum": lambda x, axes: x.sum(axes, dtype=x.dtype),
    "prod": in_float32(lambda x, axes: merged(x, axes).prod(-1, dtype=x.dtype)),
    "max": functools.partial(extreme, True),
    "min": functools.partial(extreme, False),
    "argmax": functools.partial(extreme_position, torch.argmax),
    "argmin": functools.partial(extreme_position, torch.argmin),
    "cumsum": lambda x, axis: x.cumsum(axis).to(x.dtype),
    "cumprod": lambda x, axis: x.cumprod(axis).to(x.dtype),
    "cummax": lambda x, axis: x.cummax(axis).values,
    "cummin": lambda x, axis: x.cummin(axis).values,
    "expand": torch.broadcast_to,
    "narrow": narrow,
    "pad": pad,
    "cat": lambda parts, axis: torch.cat(parts, axis),
    "layout": lambda x, strides: torch.empty_strided(x.shape, strides, dtype=x.dtype).copy_(x),
    "strided": strided,
    "gather": gather,
    "scatter": scatter,
}
COMBINERS = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}
MOVES = {*DTYPES, "uint8", "bitcast", "copy", "layout", "strided", "reshape", "permute", "expand"}
NAMES |= {name: without_float8(f) for name, f in NAMES.items() if callable(f) and name not in MOVES}


def run(text, symbols, arguments, updated):
    """The tensor outputs, and then the new values of the arguments at the places `updated`."""
    names, arguments, results = {**NAMES, **symbols}, iter(arguments), []
    inputs, updates = [], {}

    def value(expression):
        expression = re.sub(r"^(and|or|not)\(", r"bitwise_\1(", expression).replace("@", "")
        # A symbol that depends on data may be called u8 as well.
        expression = re.sub(r"\bu8(?=\()|^(bitcast\(.*)u8(?=\)$)", r"\1uint8", expression)
        return eval(expression, names)

    for line in text.splitlines():
        if found := re.match(r"input (\w+): (\w+)", line):
            inputs.append(found[1])
            argument = next(arguments)
            names[found[1]] = cast(DTYPES[found[2]], argument) if found[2] in DTYPES else argument
        elif found := re.fullmatch(r"(\w+) = (.*)", line):
            names[found[1]] = value(found[2])
        elif found := re.fullmatch(r"item (\w+) = (.*)", line):
            names[found[1]] = value(found[2]).item()
        elif found := re.fullmatch(
            r'call "copy"\((.*), token.* -> (\w+):.*?(?: strides (.*))?', line
        ):
            names[found[2]] = value(f"layout({found[1]}, {found[3] or []})")
        elif found := re.fullmatch(r"output \w+ = (.*?)( strides .*)?", line):
            results.append(value(found[1]))
        elif found := re.fullmatch(r"update (\w+) = (.*)", line):
            updates[found[1]] = value(found[2])
    return results + [updates[inputs[place]] for place in updated]
