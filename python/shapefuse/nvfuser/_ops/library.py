"""The operators that PyTorch computes: matmuls, sorting and attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from shapefuse import _C
from shapefuse._builder import Shape, Value, dense_strides
from shapefuse._operators.axes import replaced
from shapefuse.nvfuser import _attention as attention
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
from shapefuse.nvfuser._storage import from_stored, packed, stored_shape, to_stored, unpacked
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
    return _call(lowering, "aten.matmul", torch.matmul, [arg1, arg2], [(arg1.dtype, shape)])[0]


@operator()
def linear(lowering: Lowering, arg1: Tensor, arg2: Tensor, bias: MaybeTensor = None) -> Item:
    _check_alike(arg1, arg2, bias)
    _check_ranks(1, arg1, arg2)
    if arg2.rank > 2 or (bias and bias.rank >= arg2.rank):
        raise _C.ShapeError("the weight must have rank 1 or 2, and the bias a lower rank than it.")
    _contract(lowering, arg1.shape[-1], arg2.shape[-1])
    if bias and bias.rank and not lowering.may_be_one(bias.shape[0]):
        lowering.check(bias.shape[0] == arg2.shape[0], "the bias must match the weight's rows")
    result = (arg1.dtype, [*arg1.shape[:-1], *arg2.shape[:-1]])
    function = torch.nn.functional.linear
    return _call(lowering, "aten.linear", function, [arg1, arg2, bias], [result])[0]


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
    arguments = [query, key, value, bias, mask, dropout_p, is_causal, scale]
    name = "aten.scaled_dot_product_attention"
    return _call(lowering, name, attention.forward, arguments, results, dropout_p is not None)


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
    return _call(lowering, name, attention.backward, [*arguments, *options], results)
