"""The operators that PyTorch computes: matmuls, sorting and attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from shapefuse import _C
from shapefuse._builder import Shape, Value, dense_strides
from shapefuse._dtypes import INT32
from shapefuse._operators import products
from shapefuse._operators.axes import replaced
from shapefuse._operators.products import Kernel, Request
from shapefuse._torch import attention
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item, Lowering
from shapefuse.nvfuser._ops.table import (
    Arguments,
    Extent,
    Flag,
    Int,
    MaybeScalar,
    MaybeTensor,
    Tensor,
    operator,
    require_category,
    require_ordered,
    wrap_along,
)
from shapefuse.nvfuser._storage import (
    from_stored,
    is_native,
    packed,
    stored_shape,
    to_stored,
    unpacked,
)
from shapefuse.nvfuser._types import Category


def _call(
    lowering: Lowering,
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    results: Sequence[tuple[DataType, Shape]],
    has_effects: bool = False,
) -> tuple[Item, ...]:
    """Has each run call a function of PyTorch tensors and Python numbers."""
    operands: list[Value] = []
    sizes: list[Any] = []

    def reader(x: Any) -> Callable[[Sequence[Any]], Any]:
        if isinstance(x, Item) and x.is_on_host:
            x = x.real
        if isinstance(x, _C.Expr):
            sizes.append(x)
            among_sizes = len(sizes) - 1
            return lambda given: given[len(operands) + among_sizes]
        if not isinstance(x, Item):
            return lambda _: x
        operands.append(packed(x))
        place, dtype = len(operands) - 1, x.dtype
        if x.is_tensor:
            return lambda given: from_stored(given[place].detach(), dtype)
        return lambda given: given[place].item()

    readers = [reader(x) for x in arguments]

    def callback(*given: Any) -> list[torch.Tensor]:
        returned = function(*(read(given) for read in readers))
        return [to_stored(x) for x in (returned if isinstance(returned, tuple) else [returned])]

    shapes = [stored_shape(dtype, shape) for dtype, shape in results]
    kinds = [
        (types.storage(dtype), shape, dense_strides(shape))
        for (dtype, _), shape in zip(results, shapes, strict=True)
    ]
    lowering.library_calls.append(name)
    made = lowering.call(name, callback, operands, sizes, kinds, has_effects)
    return tuple(unpacked(x, dtype) for x, (dtype, _) in zip(made, results, strict=True))


def _check_alike(*tensors: Item | None) -> None:
    first, *others = (x for x in tensors if x)
    for x in others:
        if x.dtype is not first.dtype:
            raise _C.DTypeError(f"the tensors are {first.dtype} and {x.dtype}. Cast them alike.")


def _check_ranks(least: int, *tensors: Item) -> None:
    for x in tensors:
        if x.rank < least:
            raise _C.ShapeError(f"a tensor has rank {x.rank}. Give it at least rank {least}.")


def _contract(lowering: Lowering, a: Any, b: Any) -> None:
    lowering.check(a == b, "the axes that a product sums over must have equal sizes")
    lowering.summed_counts.append(a)


def _join_rows(lowering: Lowering, x: Item) -> None:
    """Where the inputs show that a stack is one tall matrix, assuming so saves a copy. Inputs
    that fail the check get a graph of their own."""
    if not x.window or x.real is not lowering.inputs[x.window.position]:
        return
    sizes, strides = lowering.example_layouts.get(x.window.position, ((), ()))
    for axis in range(len(sizes) - 2):
        if min(sizes) > 1 and strides[axis] == strides[axis + 1] * sizes[axis + 1]:
            outer, inner = x.window.strides[axis : axis + 2]
            lowering.check(outer == inner * x.shape[axis + 1], "a stack's rows were evenly spaced")


@operator()
def matmul(lowering: Lowering, arg1: Tensor, arg2: Tensor) -> Item:
    _check_alike(arg1, arg2)
    _check_ranks(1, arg1, arg2)
    _contract(lowering, arg1.shape[-1], arg2.shape[-min(arg2.rank, 2)])
    batch = lowering.common_shape([arg1.shape[:-2], arg2.shape[:-2]])
    for x in (arg1, arg2):
        for own, size in zip(x.shape[-3::-1], batch[::-1], strict=False):
            if not lowering.may_be_one(own):
                lowering.check(own == size, "the batch axes of a matmul must have equal sizes")
    shape = [*batch, *arg1.shape[-2:-1], *(arg2.shape[-1:] if arg2.rank > 1 else ())]
    if not is_native(arg1.dtype):
        return _call(lowering, "aten.matmul", torch.matmul, [arg1, arg2], [(arg1.dtype, shape)])[0]
    a, b = arg1.real, arg2.real
    if b.rank > 2:
        a, b = (lowering.fit(x, [*batch, *x.shape[-2:]]) for x in (a, b))
    else:
        _join_rows(lowering, arg1)
    return Item(arg1.dtype, (products.matmul(Request("aten.matmul"), a, b),))


@operator()
def grouped_mm(lowering: Lowering, mat1: Tensor, mat2: Tensor, offsets: Tensor) -> Item:
    _check_alike(mat1, mat2)
    _check_ranks(2, mat1, mat2)
    require_category(mat1.dtype, Category.FLOAT)
    _contract(lowering, mat1.shape[-1], mat2.shape[-2])
    for x in (mat1, mat2):
        if x.rank == 3 and offsets.rank:
            lowering.check(x.shape[0] == offsets.shape[0], "each matrix needs one offset")
    require_category(offsets.dtype, Category.INTEGER)
    operands = mat1.real, mat2.real, offsets.real.to(INT32)
    return Item(mat1.dtype, (products.grouped_matmul(Request("aten._grouped_mm"), *operands),))


@operator()
def linear(lowering: Lowering, arg1: Tensor, arg2: Tensor, bias: MaybeTensor = None) -> Item:
    _check_alike(arg1, arg2, bias)
    _check_ranks(1, arg1, arg2)
    if arg2.rank > 2 or (bias and bias.rank >= arg2.rank):
        raise _C.ShapeError("the weight must have rank 1 or 2, and the bias a lower rank than it.")
    _contract(lowering, arg1.shape[-1], arg2.shape[-1])
    if bias and bias.rank and not lowering.may_be_one(bias.shape[0]):
        lowering.check(bias.shape[0] == arg2.shape[0], "the bias must match the weight's rows")
    shape = [*arg1.shape[:-1], *arg2.shape[:-1]]
    if not is_native(arg1.dtype):
        function = torch.nn.functional.linear
        return _call(lowering, "aten.linear", function, [arg1, arg2, bias], [(arg1.dtype, shape)])[
            0
        ]
    _join_rows(lowering, arg1)
    added = lowering.fit(bias.real, shape) if bias else None
    return Item(arg1.dtype, (products.linear(Request("aten.linear"), arg1.real, arg2.real, added),))


@operator()
def argsort(
    lowering: Lowering, arg: Tensor, dim: Int, descending: Flag = False, stable: Flag = False
) -> Item:
    """It is always stable, so that every device gives the same result."""
    require_ordered(arg.dtype)
    function = partial(
        torch.argsort, dim=wrap_along(dim, arg.rank), descending=descending, stable=True
    )
    return _call(lowering, "aten.argsort", function, [arg], [(DataType.Int, arg.shape)])[0]


@operator()
def topk(
    lowering: Lowering,
    arg: Tensor,
    k: Extent,
    dim: Int = -1,
    largest: Flag = True,
    sorted: Flag = False,
) -> tuple[Item, ...]:
    """The values and their indices, which are always sorted."""
    require_ordered(arg.dtype)
    axis = wrap_along(dim, arg.rank)
    size, shape = (arg.shape[axis], replaced(arg.shape, axis, k)) if arg.rank else (1, ())
    lowering.check(k >= 0, "topk: k must not be negative")
    lowering.check(k <= size, f"topk: k must not exceed the size of axis {axis}")
    function = partial(torch.topk, dim=axis, largest=largest, sorted=True)
    results = [(arg.dtype, shape), (DataType.Int, shape)]
    return _call(lowering, "aten.topk", function, [arg, k], results)


def _check_attention(lowering: Lowering, query: Item, key: Item, value: Item) -> None:
    _check_alike(query, key, value)
    require_category(query.dtype, Category.FLOAT)
    _check_ranks(2, query, key, value)
    _contract(lowering, query.shape[-1], key.shape[-1])
    _contract(lowering, key.shape[-2], value.shape[-2])


def _attention_node(
    name: str, results: int, operands: Sequence[Value | None], *scalars: Item | None
) -> list[Value | None] | None:
    """None for what a node cannot say: a number that comes with the inputs, dropout whose state is
    handed out, and a batch that may or may not broadcast."""
    if not all(x is None or x.is_constant for x in scalars):
        return None
    dropout, is_causal, scale = (x and x.real for x in scalars)
    query, key, value = cast(Sequence[Value], operands[:3])
    builder = cast(Lowering, query.builder)
    if dropout or not query.rank == key.rank == value.rank:
        return None
    batches = zip(query.shape[:-2], key.shape[:-2], value.shape[:-2], strict=True)
    if not all(builder.ask(a == b) and builder.ask(a == c) for a, b, c in batches):
        return None
    request = Request(name, dict.fromkeys(range(results)))
    return products.attention(request, Kernel.ANY, operands, 0.0, is_causal, scale)


def _one_mask(
    lowering: Lowering, query: Item, key: Item, bias: Item | None, mask: Item | None
) -> Item | None:
    scores, wide = [*query.shape[:-1], key.shape[-2]], types.widened(query.dtype)
    seen = lowering.fit(mask.real, scores) if mask else None
    if not bias:
        return Item(DataType.Bool, (seen,)) if seen else None
    dtype = query.dtype if bias.dtype is query.dtype else wide
    added = lowering.fit(lowering.value(bias, dtype), scores)
    return Item(dtype, (seen.select(added, -math.inf) if seen else added,))


def _older_order(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    """The older module has no bias and no mask, so there the scalars come fourth."""
    if any(x is not None and not (hasattr(x, "is_tensor") and x.is_tensor()) for x in args[3:5]):
        return [*args[:3], None, None, *args[3:]], kwargs
    return args, kwargs


@operator(adapt=_older_order)
def sdpfa_fwd(
    lowering: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: MaybeTensor = None,
    mask: MaybeTensor = None,
    dropout_p: MaybeScalar = None,
    is_causal: MaybeScalar = None,
    scale: MaybeScalar = None,
) -> tuple[Item, ...]:
    """The output, the log of each row's sum of exponentials, and the dropout's seed and offset."""
    _check_attention(lowering, query, key, value)
    if mask:
        require_category(mask.dtype, Category.BOOL)
    results = [
        (query.dtype, [*query.shape[:-1], value.shape[-1]]),
        (types.widened(query.dtype), list(query.shape[:-1])),
        (DataType.UInt64, [2]),
        (DataType.UInt64, []),
    ]
    name, scalars = "aten.scaled_dot_product_attention", [dropout_p, is_causal, scale]
    tensors = [query, key, value, _one_mask(lowering, query, key, bias, mask)]
    made = _attention_node(name, 2, [x.real if x else None for x in tensors], *scalars)
    if made is None:
        arguments = [*tensors, *scalars]
        return _call(lowering, name, attention.forward, arguments, results, dropout_p is not None)
    made[2:] = (lowering.full(shape, 0, types.storage(dtype)) for dtype, shape in results[2:])
    return tuple(Item(dtype, (x,)) for x, (dtype, _) in zip(made, results, strict=True))


@operator()
def sdpfa_bwd(
    lowering: Lowering,
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout_p: MaybeScalar,
    is_causal: MaybeScalar,
    scale: MaybeScalar,
    philox_seed: Tensor,
    philox_offset: Tensor,
) -> tuple[Item, ...]:
    """The gradients of the query, the key and the value."""
    _check_attention(lowering, query, key, value)
    arguments = [grad_output, query, key, value, output, logsumexp]
    options = [dropout_p, is_causal, scale, philox_seed, philox_offset]
    results = [(x.dtype, x.shape) for x in (query, key, value)]
    name = "aten.scaled_dot_product_attention_backward"
    like_output, rows = [*query.shape[:-1], value.shape[-1]], query.shape[:-1]
    saved = [
        lowering.stretch(lowering.value(x, query.dtype), like_output) for x in (grad_output, output)
    ]
    saved.append(lowering.stretch(lowering.value(logsumexp, types.widened(query.dtype)), rows))
    made = _attention_node(name, 3, [query.real, key.real, value.real, None, *saved], *options[:3])
    if made is None:
        return _call(lowering, name, attention.backward, [*arguments, *options], results)
    return tuple(Item(query.dtype, (x,)) for x in made[:3])
