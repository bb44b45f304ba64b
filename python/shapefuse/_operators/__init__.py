"""The one table from PyTorch's operators to primitives.

It knows operators by name, and imports neither PyTorch nor a tracer. A lowering takes the
operator's own arguments, with tensors as `Value`, dtypes as `DType`, symbolic ints as size
expressions and other symbolic numbers as `Number`. It is also an ordinary function, for other
front ends to call.
"""

from shapefuse._operators import (  # noqa: F401 (importing a family enters it in the table)
    activations,
    bessel,
    bits,
    creation,
    domains,
    float_bits,
    foreach,
    incomplete_gamma,
    indexing,
    norms,
    pointwise,
    polynomials,
    pooling,
    reductions,
    sampling,
    scalar_ranges,
    sorting,
    special,
    views,
)
from shapefuse._operators.table import LIBRARY_CALLS, Lowering, Unsupported, find_lowering

__all__ = ["LIBRARY_CALLS", "Lowering", "Unsupported", "find_lowering"]
