"""Matrix products, which the host library computes."""

import math
import operator
from collections.abc import Callable
from typing import Any, cast

from shapefuse import _C
from shapefuse._builder import Value, dense_strides
from shapefuse._jit.core.builder import GuardingBuilder
from shapefuse._operators.views import transpose

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]  # sets a callback's surroundings


def _add_product(a: Any, b: Any, bias: Any) -> Any:
    return bias.addmm(a, b)


def _product(wrap: Wrapper, a: Value, b: Value, *bias: Value) -> Value:
    """Of two matrices, or of two stacks of one shape."""
    builder, shape = cast(GuardingBuilder, a.builder), [*a.shape[:-1], b.shape[-1]]

    def rule(given: list[Any], wanted: list[bool]) -> list[Value | None]:
        (g,) = given
        return [
            _product(wrap, g, transpose(b, -2, -1)) if wanted[0] else None,
            _product(wrap, transpose(a, -2, -1), g) if wanted[1] else None,
            *(g.reduce("add", [0]) for _ in bias),
        ]

    name = f"aten.{'addmm' if bias else 'mm' if a.rank == 2 else 'bmm'}.default"
    function = wrap(_add_product if bias else operator.matmul)
    result = (a.dtype, shape, dense_strides(shape))
    return builder.library_call(name, function, [a, b, *bias], [result], rule)[0]


def matmul(wrap: Wrapper, a: Value, b: Value, *bias: Value) -> Value:
    """With NumPy's and PyTorch's rules for vectors and stacks. A bias is a PyTorch vector, and
    needs b to be a matrix."""
    builder = cast(GuardingBuilder, a.builder)
    if not (a.rank and b.rank):
        raise _C.ShapeError("a matrix product needs operands with axes. Use * for a scalar.")
    if any(x.dtype is not a.dtype for x in (b, *bias)):
        dtypes = " and ".join(str(x.dtype) for x in (a, b, *bias))
        raise _C.DTypeError(f"a matrix product needs one dtype, not {dtypes}. Convert an operand.")
    inner, columns = (b.shape[0], []) if b.rank == 1 else (b.shape[-2], [b.shape[-1]])
    builder.check(a.shape[-1] == inner, "the inner sizes of a matrix product must be equal")
    if b.rank <= 2:
        rows = a.reshape([math.prod(a.shape[:-1]), a.shape[-1]])
        product = _product(wrap, rows, b.reshape([inner, *(columns or [1])]), *bias)
        return product.reshape([*a.shape[:-1], *columns])
    matrix = a if a.rank > 1 else a.reshape([1, *a.shape])
    stack = builder.broadcast_shape([matrix.shape[:-2], b.shape[:-2]])
    product = _product(wrap, *(x.expand([*stack, *x.shape[-2:]]) for x in (matrix, b)))
    return product.reshape([*stack, *a.shape[-2:-1], *columns])
