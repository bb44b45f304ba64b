"""Every name of PyTorch's that Shapefuse replaces, and the only code that replaces one.

A replacement acts as the original for whatever is not ours: another back end's trace, or another
library's numbers. Importing this module imports nothing of PyTorch's tracer.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from shapefuse import _C

Wrap = Callable[[Any], Any]  # from PyTorch's object to its replacement


class Patch(NamedTuple):
    corrects: str
    versions: str = "2.11 and later"  # of PyTorch
    changes_results: bool = True  # otherwise its loss costs only traces


_NUMBER_METHODS = {
    f"torch:{kind}.__{method}__": Patch(corrects, versions)
    for kind in ("SymInt", "SymFloat")
    for method, corrects, versions in [
        ("floordiv", "under sf.jit, // floors a rounded quotient", "2.11 and later"),
        ("rfloordiv", "under sf.jit, // floors a rounded quotient", "2.11 and later"),
        ("pow", "under sf.jit, ** refuses a negative base", "2.11 and later"),
        ("rpow", "under sf.jit, ** refuses a negative base", "2.11 and later"),
        ("round", "under sf.jit, round ignores the digits of an int", "2.11"),
    ]
}

APPLY = "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable"
DICT_ITEM = (
    "torch._dynamo.variables.dicts:ConstDictVariable.getitem_const_raise_exception_if_absent"
)

PATCHES: dict[str, Patch] = {
    **_NUMBER_METHODS,
    "torch._dynamo.output_graph:SubgraphTracer.create_proxy": Patch(
        "arithmetic on numbers, NumPy's promotion and some functions are traced wrongly"
    ),
    "torch.utils._sympy.reference:PythonReferenceAnalysis": Patch(
        "it cannot evaluate the exact arithmetic that is traced instead"
    ),
    "torch.utils._sympy.value_ranges:SymPyValueRangeAnalysis": Patch(
        "it cannot bound the exact arithmetic that is traced instead"
    ),
    "torch._dynamo.variables:TensorVariable.call_method": Patch(
        "add_(y, alpha=a) and its like multiply in the dtype of y, and size() may be stale"
    ),
    "torch._dynamo.variables:TensorVariable.var_getattr": Patch(
        "shape and requires_grad are stale after a write under another name"
    ),
    "torch._dynamo.variables:TorchInGraphFunctionVariable.call_function": Patch(
        "addcdiv, full and two _foreach functions are spelt out in the wrong dtype"
    ),
    "torch._dynamo.variables:BuiltinVariable._call_min_max_binary": Patch(
        "Python's min and max promote their operands"
    ),
    "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply": Patch(
        "a custom backward is ignored under torch.func.grad, and a tensor that is passed twice "
        "gets one of its two gradients"
    ),
    "torch._dynamo.variables.misc:AutogradFunctionContextVariable.call_method": Patch(
        "mark_non_differentiable is ignored after a graph break"
    ),
    f"{APPLY}.trace_backward_graph": Patch("mark_dirty and set_materialize_grads are ignored"),
    f"{APPLY}.handle_saved_tensors_wiring": Patch(
        "a result that the forward wrote in place, or converted idly, gets a gradient of 0"
    ),
    "torch._dynamo.variables.builder:wrap_to_fake_tensor_and_record": Patch(
        "the bounds of a marked axis are unknown to the tracer"
    ),
    "torch._dynamo.guards:CheckFunctionManager.__init__": Patch(
        "after the first call, a new hook is not run and an unfrozen weight gets no gradient"
    ),
    DICT_ITEM: Patch(
        "a key that was absent, as from the front of a ChainMap, is taken to stay so", "before 2.16"
    ),
    "torch._dynamo.variables.functions:bind_args_cached": Patch(
        "a change to a function's defaults is missed", "before 2.16"
    ),
    "torch._subclasses:FakeTensorMode.dispatch": Patch(
        "some results are traced with other strides than eager's, or as views where it copies"
    ),
    "torch._ops:OpOverload.py_impl": Patch(
        "the Python kernels that it gives dropout, hardshrink, interpolation and the margin "
        "losses differ from eager"
    ),
    "torch._subclasses.fake_impls:_unique": Patch(
        "the inverse and the counts of unique are traced with the dtype of the values", "2.11"
    ),
    "torch._functorch._aot_autograd.runtime_wrappers:compute_overlapping_inputs": Patch(
        "inputs are taken to overlap on every call as they did on the first"
    ),
    "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile": Patch(
        "the backward of an unused result runs on zeros, and may give NaN"
    ),
    "torch.fx.node:_side_effectful_functions": Patch(
        "a check, or a custom operator that returns nothing, is dropped as dead code"
    ),
    "torch._functorch.compile_utils:rand_ops": Patch(
        "in training, two draws of randn_like and its like are merged into one"
    ),
    "torch._functorch.partitioners:choose_saved_values_set": Patch(
        "under a memory budget, the backward draws other random numbers than the forward"
    ),
    "torch._functorch.partitioners:reordering_to_mimic_autograd_engine": Patch(
        "the effects at the start of a backward are dropped"
    ),
    "torch._dynamo.aot_compile:aot_compile_fullgraph": Patch(
        "it traces without these corrections, and saves only Inductor's results",
        changes_results=False,
    ),
    "torch.compiler._cache:CacheArtifactManager.serialize": Patch(
        "it cannot save the kernels that were built after a trace", changes_results=False
    ),
    "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat": Patch(
        "every float attribute becomes an input", changes_results=False
    ),
    "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars": Patch(
        "most uses of a float argument fix its value", changes_results=False
    ),
    "torch._dynamo.output_graph:ShapeEnv": Patch(
        "under sf.compile, sizes of 0 and 1 are traced again", changes_results=False
    ),
    "torch._refs:_maybe_broadcast": Patch(
        "under sf.compile, a broadcast guards on sizes of 1", changes_results=False
    ),
    "torch._C:_select_conv_backend": Patch(
        "under sf.compile, a convolution guards on its batch", changes_results=False
    ),
    "torch._subclasses.fake_impls:_view_has_unbacked_input": Patch(
        "under sf.compile, a view guards on sizes of 1", changes_results=False
    ),
}


def no_longer_applies(name: str) -> _C.Error:
    return _C.Error(
        f"Shapefuse corrects {name.replace(':', '.')}, because {PATCHES[name].corrects}. "
        f"The correction does not apply to PyTorch {torch.__version__}, so results could be "
        "wrong. Upgrade Shapefuse, or install an earlier PyTorch."
    )


def _find(name: str) -> Any:
    """PyTorch's object, or None if it has gone and no result depends on it."""
    patch = PATCHES[name]
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as missing:
        if patch.changes_results:
            raise no_longer_applies(name) from missing
        return None


def _assign(name: str, held: Any) -> None:
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), attribute, held)


def install(name: str, wrap: Wrap) -> None:
    """For the rest of the process."""
    if (usual := _find(name)) is not None:
        _assign(name, wrap(usual))


@contextlib.contextmanager
def applied(name: str, wrap: Wrap) -> Iterator[None]:
    """For one of our compilations, under PyTorch's compile lock."""
    usual = _find(name)
    install(name, wrap)
    try:
        yield
    finally:
        install(name, lambda _: usual)


def install_kernels(op: Any, wrap: Wrap) -> None:
    """Wraps the Python kernels by which PyTorch takes an operator apart above autograd."""
    _find("torch._ops:OpOverload.py_impl")
    for key in (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd):
        if key in op.py_kernels:
            op.py_impl(key)(wrap(op.py_kernels.pop(key)))


def add_method(name: str, method: str, function: Callable[..., Any]) -> None:
    """Gives a class a static method, under a name of our own."""
    setattr(_find(name), method, staticmethod(function))
