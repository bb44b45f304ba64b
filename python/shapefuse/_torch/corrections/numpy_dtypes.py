"""NumPy calls inside a compiled function, which PyTorch traces with its own rules of promotion.

Each call is tried on small arrays, in NumPy and as traced. If the dtypes differ, an elementwise
function has its operands converted first, and any other breaks the graph so that NumPy runs it.
"""

import functools
import operator
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.utils import (
    numpy_method_wrapper,
    numpy_operator_wrapper,
    numpy_to_tensor_wrapper,
)
from torch.utils._pytree import tree_map, tree_map_only

from shapefuse._torch.sizes import SYMBOLIC


def _in_numpy(target: Any) -> Any:
    if isinstance(target, numpy_operator_wrapper):
        return target.op
    if isinstance(target, numpy_method_wrapper):
        return lambda x, *args, **kwargs: getattr(x, target.method)(*args, **kwargs)
    family = target.f.__module__.rpartition(".")[2]
    if family == "random":  # a trial would draw from the user's generator
        return None
    module = pkgutil.resolve_name(f"numpy.{family}") if family in ("linalg", "fft") else np
    return getattr(module, target.f.__name__, None)


def _small(x: Any) -> Any:
    if isinstance(x, SYMBOLIC):
        return x.node.pytype(2)
    if not isinstance(x, torch.Tensor):
        return x
    shape = [min(size, 2) if isinstance(size, int) else 2 for size in x.shape]
    return torch.ones(shape, dtype=x.dtype, device="cpu")


def _wanted_dtype(traced: Any, original: Any, arguments: Any) -> torch.dtype | None:
    """NumPy's, if the traced call gives another."""
    args, kwargs = tree_map(_small, arguments)
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            got = traced(*args, **kwargs).dtype
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.numpy, (args, kwargs))
            want = torch.from_numpy(np.empty(0, original(*args, **kwargs).dtype)).dtype
    except Exception:  # it needs the real sizes, as `reshape` does, or gives no array
        return None
    return None if got is want else want


def _converting(traced: Any, dtype: torch.dtype) -> Callable[..., Any]:
    @functools.wraps(traced, updated=())
    def converted(*operands: Any) -> Any:
        return traced(*(x.to(dtype) if isinstance(x, torch.Tensor) else x for x in operands))

    return converted


def with_numpys_dtype(target: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """What to record in place of a call on these traced values, if anything."""
    kinds = numpy_method_wrapper | numpy_operator_wrapper | numpy_to_tensor_wrapper
    original = _in_numpy(target) if isinstance(target, kinds) else None
    dtype = original and _wanted_dtype(target, original, (args, kwargs))
    if dtype is None:
        return None
    if not kwargs and (isinstance(original, np.ufunc) or original is operator.truediv):
        converted = _converting(target, dtype)
        if not _wanted_dtype(converted, original, (args, kwargs)):
            return converted
    unimplemented(
        gb_type="NumPy call that PyTorch traces with another dtype",
        context=target.__name__,
        explanation=f"NumPy gives {dtype} here, and PyTorch's version of the function does not.",
        hints=["Convert the operands to that dtype first."],
    )
