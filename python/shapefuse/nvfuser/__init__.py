"""nvFuser's Python API: programs written for `nvfuser_direct` or `nvfuser` run on this module."""

from shapefuse.nvfuser import _active, ops, pytorch_utils
from shapefuse.nvfuser._caches import FusionCache, LRUCache, LruFusionCache
from shapefuse.nvfuser._definition import FusionDefinition
from shapefuse.nvfuser._enums import (
    CacheOp,
    DataType,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    SchedulerType,
)
from shapefuse.nvfuser._executors import FusionExecutorCache
from shapefuse.nvfuser._fusion import Fusion
from shapefuse.nvfuser._handles import IterDomain, Scalar, TensorView, Val, Vector
from shapefuse.nvfuser._layout import compute_tensor_descriptor
from shapefuse.nvfuser._scheduler import HeuristicParams, Scheduler
from shapefuse.nvfuser._version import version

Tensor = TensorView
schedule = Scheduler(_active.fusion)

__all__ = [
    "CacheOp",
    "DataType",
    "Fusion",
    "FusionCache",
    "FusionDefinition",
    "FusionExecutorCache",
    "HeuristicParams",
    "IterDomain",
    "LRUCache",
    "LoadStoreOpType",
    "LruFusionCache",
    "MemoryType",
    "ParallelType",
    "Scalar",
    "SchedulerType",
    "Tensor",
    "TensorView",
    "Val",
    "Vector",
    "compute_tensor_descriptor",
    "ops",
    "pytorch_utils",
    "schedule",
    "version",
]
