"""The operators of `fd.ops`."""

from shapefuse.nvfuser._ops import (  # noqa: F401 (importing a family enters it in the table)
    factories,
    indexing,
    library,
    pointwise,
    reductions,
    shapes,
)
from shapefuse.nvfuser._ops.table import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
