"""ATen operators that PyTorch takes apart wrongly, before a back end's decompositions are asked.

Both tracers call these in their place, however the program spelt the operator.
"""

from shapefuse._torch.composites import (  # noqa: F401 (importing a family enters it in the table)
    dropout,
    margin_losses,
    resampling,
    shrinking,
)
from shapefuse._torch.composites.table import COMPOSITES

__all__ = ["COMPOSITES"]
