"""Functions that both tracers call in place of PyTorch's own."""

from shapefuse._torch.stand_ins import (  # noqa: F401 (importing a family enters it in the table)
    any_size,
    autocast,
    destinations,
    layouts,
    transformers,
)
from shapefuse._torch.stand_ins.table import STAND_INS

__all__ = ["STAND_INS"]
