"""Every operator of fd.ops, with what PyTorch makes of the same operands."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from shapefuse.nvfuser import DataType, FusionDefinition, ops

HALVES = (torch.float16, torch.bfloat16)
WIDE = (torch.float32, torch.float64)
FLOATS = (*HALVES, *WIDE)
INTS = (torch.int32, torch.int64)
COMPLEX = (torch.complex64, torch.complex128)
BOOL = (torch.bool,)
REALS = (*FLOATS, *INTS)
NUMBERS = (*REALS, *COMPLEX)
EVERY = (*NUMBERS, *BOOL)

SHAPE = (3, 5, 4)


class Index(NamedTuple):
    """An int64 operand whose elements lie below `limit`."""

    shape: tuple
    limit: int


class Given(NamedTuple):
    """An int32 operand with these elements."""

    elements: list


class Case(NamedTuple):
    name: str
    define: Callable
    reference: Callable
    dtypes: tuple
    shapes: tuple = (SHAPE,)
    low: float = -4
    high: float = 4


def contiguous(x):
    return x


def transposed(x):
    return x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim())))


def gapped(x):
    return torch.stack([x, x, x], -1)[..., 1]


def expanded(x):
    return x[:1].expand(x.shape) if x.dim() > 1 else x


LAYOUTS = (contiguous, transposed, gapped, expanded)


def operands(case, dtype, layout=contiguous, device="cpu"):
    generator = torch.Generator().manual_seed(len(case.name))

    def uniform(shape):
        return torch.rand(shape, generator=generator).double() * (case.high - case.low) + case.low

    def make(shape):
        if isinstance(shape, Given):
            return torch.tensor(shape.elements, dtype=torch.int32)
        if isinstance(shape, Index):
            # Distinct along the second axis, so that a scatter has one result.
            ranks = torch.rand(shape.shape, generator=generator).argsort(
                min(1, len(shape.shape) - 1)
            )
            return ranks % shape.limit
        if dtype.is_complex:
            return torch.complex(uniform(shape), uniform(shape)).to(dtype)
        return uniform(shape) > 1 if dtype is torch.bool else uniform(shape).to(dtype)

    return [layout(make(shape).to(device)) for shape in case.shapes]


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def define(function, *inputs):
    """A definition that returns what the function makes of these tensors and numbers."""
    with FusionDefinition() as fd:
        declared = [
            fd.from_pytorch(x)
            if isinstance(x, torch.Tensor)
            else fd.define_scalar(DataType.Int if type(x) is int else DataType.Double)
            for x in inputs
        ]
        for result in as_list(function(*declared)):
            fd.add_output(result)
    return fd


def run(function, *inputs):
    return define(function, *inputs).execute(inputs)


def _widening(function):
    """16-bit floats become float32, and stay so."""
    return lambda *xs: function(*(x.float() if x.dtype in HALVES else x for x in xs))


def _floating(function):
    return lambda *xs: function(*(x if x.dtype in (*WIDE, *COMPLEX) else x.float() for x in xs))


def _unchanged_if_integer(function):
    return lambda x: function(x) if x.is_floating_point() else x


def _same(name, dtypes, reference=None, arity=1, rule=lambda f: f, **bounds):
    reference = rule(reference or getattr(torch, name))
    return Case(name, getattr(ops, name), reference, dtypes, (SHAPE, SHAPE[1:])[:arity], **bounds)


def _logical_right_shift(x, count):
    bits = 8 * x.element_size()
    pairs = zip(
        *(each.flatten().tolist() for each in torch.broadcast_tensors(x, count)), strict=True
    )
    shifted = [(a % 2**bits) >> n if n > 0 else a * (n == 0) for a, n in pairs]
    return torch.tensor(shifted, dtype=x.dtype, device=x.device).view(x.shape)


def _divide(a, b):
    return torch.div(a, b, rounding_mode="trunc" if a.dtype in INTS else None)


def erfcinv(x):
    return (-torch.special.ndtri(x.double() / 2) / math.sqrt(2)).to(x.dtype)


COMPLEX_FUNCTIONS = """
    acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp exp2 expm1 log log10 log1p log2
    reciprocal rsqrt sqrt sigmoid
"""
POINTWISE = [
    *(_same(name, EVERY, rule=_floating, low=-1.5, high=2.5) for name in COMPLEX_FUNCTIONS.split()),
    *(_same(name, REALS, rule=_floating) for name in ("erf", "erfc", "lgamma")),
    _same("erfinv", REALS, rule=_floating, low=-1.1, high=1.1),
    _same("erfcinv", FLOATS, erfcinv, rule=_floating, low=0, high=2),
    _same("atan2", REALS, arity=2, rule=_floating),
    _same("truediv", NUMBERS, torch.true_divide, 2, _floating),
    *(
        _same(name, REALS, rule=_unchanged_if_integer)
        for name in ("ceil", "floor", "round", "trunc")
    ),
    _same("abs", NUMBERS),
    _same("frac", REALS, lambda x: x - x.trunc()),
    _same("relu", REALS),
    _same("silu", (*FLOATS, *COMPLEX), lambda x: x * x.sigmoid() if x.is_complex() else F.silu(x)),
    _same("sign", EVERY, torch.sgn),
    _same("set", EVERY, torch.clone),
    _same("segment_set", EVERY, torch.clone),
    _same("neg", NUMBERS, rule=_widening),
    _same("add", EVERY, arity=2, rule=_widening),
    _same("mul", EVERY, arity=2, rule=_widening),
    _same("sub", NUMBERS, arity=2, rule=_widening),
    _same("div", NUMBERS, _divide, 2, _widening, low=1, high=30),
    _same("pow", NUMBERS, arity=2, rule=_widening, low=-2, high=3),
    *(_same(name, (*REALS, *BOOL), arity=2, rule=_widening) for name in ("minimum", "maximum")),
    _same("mod", INTS, torch.fmod, 2, low=-30, high=-1),
    *(_same(name, REALS, None, 2, _widening, low=1, high=30) for name in ("fmod", "remainder")),
    _same("nextafter", WIDE, arity=2),
    *(_same(name, EVERY, arity=2, low=0, high=2) for name in ("eq", "ne")),
    *(_same(name, (*REALS, *BOOL), arity=2) for name in ("lt", "le", "gt", "ge")),
    *(_same(name, REALS) for name in ("signbit", "isneginf", "isposinf")),
    *(_same(name, EVERY) for name in ("isfinite", "isinf", "isnan", "isreal", "logical_not")),
    *(_same(f"logical_{name}", EVERY, arity=2) for name in ("and", "or")),
    _same("bitwise_not", (*INTS, *BOOL)),
    *(_same(f"bitwise_{name}", (*INTS, *BOOL), arity=2) for name in ("and", "or", "xor")),
    *(_same(f"bitwise_{name}_shift", INTS, arity=2, low=0, high=20) for name in ("left", "right")),
    _same("logical_right_shift", INTS, _logical_right_shift, 2, low=-20, high=70),
    _same("gcd", INTS, arity=2, low=-1e9, high=1e9),
    _same("real", NUMBERS),
    _same("imag", COMPLEX),
    _same("complex", WIDE, arity=2),
    Case("cast", lambda x: ops.cast(x, DataType.Int32), lambda x: x.real.int(), NUMBERS),
    Case("cast", lambda x: ops.cast(x, DataType.Bool), torch.Tensor.bool, EVERY),
    Case("cast", lambda x: ops.cast(x, DataType.ComplexDouble), torch.Tensor.cdouble, EVERY),
    Case(
        "where",
        lambda a, b: ops.where(ops.gt(ops.real(a), 0), a, b),
        lambda a, b: torch.where(a.real > 0, a, b),
        EVERY,
        (SHAPE, SHAPE[2:]),
    ),
    Case("lerp", ops.lerp, _widening(torch.lerp), (*FLOATS, *COMPLEX), (SHAPE, SHAPE[1:], SHAPE)),
    Case(
        "addcmul",
        lambda a, b, c: ops.addcmul(a, b, c, 3),
        _widening(lambda a, b, c: a + b * c * 3),
        NUMBERS,
        (SHAPE, SHAPE[1:], SHAPE),
    ),
    *(
        Case(name, define, _widening(reference), NUMBERS, (SHAPE, SHAPE))
        for name, define, reference in (
            ("add_alpha", lambda a, b: ops.add_alpha(a, b, 3), lambda a, b: a + b * 3),
            ("sub_alpha", lambda a, b: ops.sub_alpha(a, b, 3), lambda a, b: a - b * 3),
        )
    ),
    Case("clamp", lambda x: ops.clamp(x, -1, 2), lambda x: x.clamp(-1, 2), REALS),
    Case("clamp", lambda x: ops.clamp(x, None, 2**40), lambda x: x, INTS),
    Case("clamp", lambda x: ops.clamp(x, -math.inf, 2.0), lambda x: x.clamp(max=2), REALS),
    Case("threshold", lambda x: ops.threshold(x, 1, 7), lambda x: F.threshold(x, 1, 7), REALS),
]


def _welford(x):
    variance, mean = torch.var_mean(x, [0, 2], correction=0)
    return mean, variance * 12, torch.full([5], 12, device=x.device)


def _scan(name, dtypes, reference):
    return Case(name, lambda x: getattr(ops, name)(x, 1), reference, dtypes, low=-2, high=2.5)


def _batch_norm(x, weight, bias):
    return torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)


REDUCTIONS = [
    Case("sum", lambda x: ops.sum(x, [0, -1]), lambda x: x.sum([0, -1]), EVERY),
    Case("sum", lambda x: ops.sum(x, 1, True), lambda x: x.sum(1, True), EVERY),
    Case("sum", lambda x: ops.sum(x, DataType.Double), lambda x: x.double().sum(), REALS),
    Case("prod", lambda x: ops.prod(x, dim=2), lambda x: x.prod(2), EVERY),
    Case("max", lambda x: ops.max(x, [1], keepdim=True), lambda x: x.amax(1, True), REALS),
    Case("min", ops.min, torch.min, (*REALS, *BOOL)),
    Case("var", lambda x: ops.var(x, [1]), lambda x: x.var(1), (*FLOATS, *COMPLEX)),
    Case(
        "var_mean",
        lambda x: ops.var_mean(x, [1, 2], 0, True),
        lambda x: torch.var_mean(x, [1, 2], correction=0, keepdim=True),
        (*WIDE, *COMPLEX),
    ),
    Case("welford", lambda x: ops.welford(x, [0, 2]), _welford, WIDE),
    _scan("cumsum", NUMBERS, lambda x: x.cumsum(1, dtype=x.dtype)),
    _scan("cumprod", NUMBERS, lambda x: x.cumprod(1, dtype=x.dtype)),
    _scan("cummax", REALS, lambda x: x.cummax(1).values),
    _scan("cummin", REALS, lambda x: x.cummin(1).values),
    Case("cumsum", lambda x: ops.cumsum(x, -1, 2), lambda x: x.cumsum(-1) + 2, WIDE),
    Case(
        "batch_norm",
        lambda x, w, b: ops.batch_norm(x, w, b, None, None, 0.1, 1e-5, True),
        _batch_norm,
        WIDE,
        (SHAPE, (5,), (5,)),
    ),
]


def _cat_by_hand(a, b):
    zero = ops.cast(7, a.dtype())
    return ops.cat([ops.pad(a, [0, 2], zero), ops.pad(b, [4, 0], zero)], -1, manual_padding=True)


MOVES = [
    Case("size", lambda x: ops.mul(x, ops.size(x, -2)), lambda x: x * 5, (*WIDE, *INTS)),
    Case("shape", lambda x: ops.add(x, ops.at(ops.shape(x), -1)), lambda x: x + 4, WIDE),
    Case("tensor_sizes", lambda x: ops.add(x, ops.tensor_sizes(x)[0]), lambda x: x + 3, WIDE),
    Case(
        "broadcast",
        lambda x: ops.broadcast(x, [True, False, False, True, False]),
        lambda x: x[None, :, :, None],
        EVERY,
    ),
    Case(
        "broadcast_in_dim",
        lambda x: ops.broadcast_in_dim(x, [3, 2, 6, 4], [0, 2, 3]),
        lambda x: x[:, None].expand(3, 2, 6, 4),
        EVERY,
        ((3, 1, 4),),
    ),
    Case(
        "expand",
        lambda x: ops.expand(x, [2, -1, 6, 4]),
        lambda x: x.expand(2, -1, 6, 4),
        EVERY,
        ((3, 1, 4),),
    ),
    Case("reshape", lambda x: ops.reshape(x, [2, -1, 3]), lambda x: x.reshape(2, -1, 3), EVERY),
    Case("permute", lambda x: ops.permute(x, [-1, 0, 1]), lambda x: x.permute(2, 0, 1), EVERY),
    Case("squeeze", lambda x: ops.squeeze(x, [1, -1]), torch.squeeze, EVERY, ((3, 1, 4, 1),)),
    Case("stride_order", lambda x: ops.stride_order(x, [0, 2, 1]), torch.clone, EVERY),
    Case(
        "slice",
        lambda x: ops.slice(x, [1, 0, 1], [9, 5, 3], [1, 2, 1]),
        lambda x: x[1:, ::2, 1:3],
        EVERY,
    ),
    Case("pad", lambda x: ops.pad(x, [1, 2, -1, 3]), lambda x: F.pad(x, [1, 2, -1, 3]), EVERY),
    Case("pad", lambda x: ops.pad(x, [0, 1], 2.5), lambda x: F.pad(x, [0, 1], value=2.5), FLOATS),
    Case(
        "cat",
        lambda a, b: ops.cat([a, b, a], 1),
        lambda a, b: torch.cat([a, b, a], 1),
        EVERY,
        (SHAPE, (3, 2, 4)),
    ),
    Case("cat", _cat_by_hand, lambda a, b: torch.cat([a, b], -1), EVERY, (SHAPE, (3, 5, 2))),
    Case("triu", lambda x: ops.triu(x, -1), lambda x: x.triu(-1), EVERY),
    Case(
        "index_select",
        lambda x, i: ops.index_select(x, i, 1),
        lambda x, i: x.index_select(1, i),
        EVERY,
        (SHAPE, Index((7,), 5)),
    ),
    Case("select", lambda x: ops.select(x, -2, 1), lambda x: x.select(1, -2), EVERY),
    Case(
        "gather",
        lambda x, i: ops.gather(x, i, 1),
        lambda x, i: x.gather(1, i),
        EVERY,
        (SHAPE, Index((2, 7, 4), 5)),
    ),
    Case(
        "take_along_axis",
        lambda x, i: ops.take_along_axis(x, i, 1),
        lambda x, i: x.take_along_dim(i, 1),
        EVERY,
        ((3, 5, 1), Index((1, 7, 4), 5)),
    ),
    Case(
        "scatter",
        lambda x, i, new: ops.scatter(x, i, new, 1),
        lambda x, i, new: x.scatter(1, i, new),
        EVERY,
        (SHAPE, Index((2, 3, 4), 5), SHAPE),
    ),
    Case(
        "scatter",
        lambda x, i: ops.scatter(x, i, 1, 1),
        lambda x, i: x.scatter(1, i, 1),
        EVERY,
        (SHAPE, Index((3, 3, 4), 5)),
    ),
    Case(
        "index_put_accumulate",
        ops.index_put_accumulate,
        lambda x, i, new: x.contiguous().index_put([i], new, accumulate=True),
        (*WIDE, *INTS),
        ((5, 4), Index((7,), 5), (7, 4)),
    ),
    Case("embedding_fwd", ops.embedding_fwd, F.embedding, FLOATS, (Index((2, 3), 5), (5, 4))),
    Case(
        "embedding_fwd",
        lambda ids, table: ops.embedding_fwd(ids, ops.set(table), max_norm=6.0, norm_type=1.0),
        lambda ids, table: F.embedding(ids, table.contiguous().clone(), max_norm=6, norm_type=1),
        WIDE,
        (Index((2, 3), 5), (5, 4)),
    ),
    Case(
        "full",
        lambda x: ops.full(x.shape(), 2.5, x.dtype()),
        lambda x: torch.full_like(x, 2.5),
        EVERY,
    ),
    Case(
        "iota",
        lambda x: ops.iota(x.size(1), ops.cast(3, x.dtype()), ops.cast(-2, x.dtype()), x.dtype()),
        lambda x: torch.arange(3, -7, -2, dtype=x.dtype, device=x.device),
        REALS,
    ),
]

_HEADS = ((2, 2, 5, 8),) * 3


def _attention_gradients(q, k, v):
    output, logsumexp, *state = ops.sdpfa_fwd(q, k, v, is_causal=True)
    return ops.sdpfa_bwd(q, q, k, v, output, logsumexp, None, True, None, *state)


def _attention_gradients_in_pytorch(*operands):
    leaves = [x.double().requires_grad_() for x in operands]
    output = F.scaled_dot_product_attention(*leaves, is_causal=True)
    return [x.to(operands[0].dtype) for x in torch.autograd.grad(output, leaves, leaves[0])]


LIBRARY = [
    *(
        Case("matmul", ops.matmul, torch.matmul, (*FLOATS, *COMPLEX), shapes)
        for shapes in (((2, 1, 5, 4), (3, 4, 6)), ((4,), (4,)), (SHAPE, (4,)), ((5,), SHAPE))
    ),
    Case(
        "grouped_mm",
        ops.grouped_mm,
        lambda a, b, ends: torch.cat(
            [x @ w for x, w in zip(a.tensor_split(ends[:-1].tolist()), b, strict=True)]
        ),
        (torch.float32,),
        ((7, 8), (3, 8, 16), Given([2, 2, 7])),
    ),
    Case("linear", ops.linear, F.linear, FLOATS, (SHAPE, (6, 4), (6,))),
    Case(
        "argsort",
        lambda x: ops.argsort(x, 1, True, True),
        lambda x: x.argsort(dim=1, descending=True, stable=True),
        REALS,
    ),
    Case("topk", lambda x: ops.topk(x, 2, 1, False, True), lambda x: x.topk(2, 1, False), WIDE),
    Case(
        "sdpfa_fwd",
        lambda q, k, v: ops.sdpfa_fwd(q, k, v, 0.0, True, 0.3)[0],
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.3),
        FLOATS,
        _HEADS,
        -1,
        1,
    ),
    Case(
        "sdpfa_fwd",
        lambda q, k, v, bias: ops.sdpfa_fwd(q, k, v, bias, ops.lt(bias, 0.5))[0],
        lambda *xs: F.scaled_dot_product_attention(*xs[:3], xs[3].where(xs[3] < 0.5, -math.inf)),
        WIDE,
        (*_HEADS, (5, 5)),
        -1,
        1,
    ),
    Case("sdpfa_bwd", _attention_gradients, _attention_gradients_in_pytorch, FLOATS, _HEADS, -1, 1),
]

CASES = POINTWISE + REDUCTIONS + MOVES + LIBRARY
