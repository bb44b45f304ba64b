"""Tracing PyTorch's operators, at __torch_dispatch__.

Autograd is switched off meanwhile, so composite operators arrive whole. Each is a view, a library
call, an entry of the operator table, or something that PyTorch decomposes into those. Where eager
would run a kernel, that kernel is asked what its results are like.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse._dtypes import BOOL, DType
from shapefuse._jit.core.builder import hint
from shapefuse._jit.core.results import Recipe
from shapefuse._jit.core.trace import layout_of, untraceable
from shapefuse._jit.core.views import Storage, View, order_like
from shapefuse._jit.torch import eager
from shapefuse._jit.torch import numbers as torch_numbers
from shapefuse._jit.torch.checks import CHECKS
from shapefuse._jit.torch.library import LIBRARY
from shapefuse._jit.torch.modes import Modes
from shapefuse._jit.torch.rewrites import REWRITES
from shapefuse._jit.torch.subgradients import SUBGRADIENTS, WITHIN
from shapefuse._jit.torch.tensors import (
    Tensors,
    TracedTensor,
    each,
    leaves_in,
    order_of,
    plain,
    tensors_in,
)
from shapefuse._jit.torch.views import VIEWS
from shapefuse._operators import Unsupported, find_lowering
from shapefuse._overlap import share_an_element
from shapefuse._torch.composites import COMPOSITES
from shapefuse._torch.host import OUR_DTYPES

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FUNCTIONAL_NAMES = {"normal_.default": "normal_functional"}
_STATISTICS = ("running_mean", "running_var")  # which are written to, and have no gradient


def _look_up(table: dict[str, Any], op: Any) -> Any:
    name = op.__name__ if op.namespace == "aten" else ""
    return table.get(name) or table.get(name.partition(".")[0])


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_float else dtype is not BOOL


class Dispatch(TorchDispatchMode):
    def __init__(self, tensors: Tensors, modes: Modes) -> None:
        super().__init__()
        self._tensors, self._modes, self._view = tensors, modes, tensors.view
        self._trace, self._builder = tensors.trace, tensors.trace.builder
        self._kernel: Any = None  # that of eager's which the operators at hand stand for
        self._borrowed: set[Storage] = set()  # the memory of captured NumPy arrays
        self._is_below_autocast = False
        self._dtype_error: _C.DTypeError | None = None  # of the last operator
        pin = self._trace.pin
        # An operator that PyTorch wrote for fixed sizes asks for numel, size and stride.
        self._special: dict[str, Callable[..., Any]] = {
            "detach_": self._detach_in_place,
            "empty_permuted": self._empty_permuted,
            "empty_strided.default": self._empty_strided,
            "new_empty_strided.default": self._new_empty_strided,
            "lift_fresh": self._lift_fresh,
            "_local_scalar_dense": self._item,
            "item": self._item,
            "numel.default": lambda x: pin(math.prod(self._view(x).shape)),
            "size.default": lambda x: list(map(pin, self._view(x).shape)),
            "stride.default": lambda x: [int(stride) for stride in x.stride()],
            "is_nonzero": self._is_nonzero,
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping Dynamo would import it, which takes a second."""
        return False

    def __enter__(self) -> Dispatch:
        """The base class also saves and restores flags that all threads share, which two traces at
        once would leave set."""
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        """Python's operators on tensors turn a TypeError into one that names no cause."""
        torch._C._pop_torch_dispatch_stack(None)
        if type(error) is TypeError and "TracedTensor" in str(error) and self._dtype_error:
            raise self._dtype_error.with_traceback(error.__traceback__) from None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._trace.require_active()
        self._dtype_error = None
        try:
            with torch._C.DisableTorchFunction():
                return self._dispatch(op, args, kwargs or {})
        except _C.DTypeError as error:
            self._dtype_error = error
            raise

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(x, torch.Generator) for x in leaves_in(args, kwargs)):
            raise untraceable(f"{op} with a torch.Generator", "the default one, or sf.compile")
        with contextlib.suppress(Unsupported):
            self._check(op, args, kwargs)
            if special := _look_up(self._special, op):
                return special(*args, **kwargs)
            if view := _look_up(VIEWS, op):
                return self._take_view(op, view, args, kwargs)
            if rewrite := _look_up(REWRITES, op):
                return self._substitute(op, rewrite, args, kwargs)
            if call := _look_up(LIBRARY, op):
                self._modes.note_library_call(op)
                return self._lower(op, functools.partial(call, self._trace), args, kwargs)
        if op.__name__.startswith("scaled_dot_product_attention"):
            return self._substitute(op, _attention_by_steps, args, kwargs)
        if op in COMPOSITES or _COMPOSITE in op.py_kernels:
            return self._substitute(op, COMPOSITES.get(op, op.decompose), args, kwargs)
        if op._can_decompose():
            with self._autocast_within(op):
                return self._decompose(op.decompose, args, kwargs)
        writes_result = op.overloadpacket.__name__.endswith("_") or eager.out_names(op)
        if op._schema.is_mutable and op.namespace == "aten" and writes_result:
            return self._mutate(op, args, kwargs)
        lowering = None if op._schema.is_mutable else find_lowering(str(op))
        with contextlib.suppress(Unsupported):
            if lowering is not None:
                return self._lower(op, functools.partial(lowering, self._builder), args, kwargs)
        from shapefuse._torch.decompositions import decompositions

        if op not in decompositions():
            raise untraceable(f"the operator {op}{' with these arguments' if lowering else ''}")
        return self._substitute(op, decompositions()[op], args, kwargs)

    def _check(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """An out= operator is checked when it comes back as the one that computes its result."""
        if op.namespace != "aten" or eager.out_names(op):
            return
        for check in CHECKS.get(op.__name__, []) + CHECKS.get(op.overloadpacket.__name__, []):
            operands, options = each(self._tensors.operand, (args, kwargs))
            check(self._builder, *operands, **options)

    # Operators that are made of others

    @contextlib.contextmanager
    def _autocast_within(self, op: Any) -> Iterator[None]:
        """Autocast passes over a composite that it has no rule for, and meets its parts."""
        key = f"Autocast{self._tensors.device.type.upper()}"
        was_below = self._is_below_autocast
        self._is_below_autocast |= torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
        is_below = self._is_below_autocast or self._kernel is not None
        try:
            with contextlib.nullcontext() if is_below else torch._C._RestorePythonTLSSnapshot():
                yield
        finally:
            self._is_below_autocast = was_below

    @contextlib.contextmanager
    def _in_kernel(self, op: Any) -> Iterator[None]:
        outer, self._kernel = self._kernel, self._kernel or op
        try:
            yield
        finally:
            self._kernel = outer

    def _decompose(self, decomposition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """First for any sizes. If that fails, as when a size of 1 must broadcast, for these."""
        builder = self._builder
        follows_hints = builder.follows_hints
        with self:
            try:
                return decomposition(*args, **kwargs)
            except RuntimeError as error:
                if follows_hints or isinstance(error, _C.Error):
                    raise
            try:
                builder.follows_hints = True
                return decomposition(*args, **kwargs)
            except RuntimeError as error:
                if "symbolic sizes" not in str(error) and "SymIntArrayRef" not in str(error):
                    raise
                name = getattr(decomposition, "__self__", decomposition)
                raise untraceable(f"the operator {name} with run-time sizes") from error
            finally:
                builder.follows_hints = False

    def _substitute(
        self, op: Any, decomposition: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Takes the values of a decomposition that eager does not run, and nothing else."""
        with self._in_kernel(op):
            with self:
                given = [
                    x.detach() if x is not None and formal.name in _STATISTICS else x
                    for x, formal in zip(args, op._schema.arguments, strict=False)
                ]
            made = self._decompose(decomposition, given, kwargs)
        tensors = tensors_in(args, kwargs)
        tracks = self._tensors.tracks(tensors)
        answer = self._ask(op, args, kwargs, tracks)
        subgradient = tracks and _look_up(SUBGRADIENTS, op)
        may_be_view = op.is_view or op._can_decompose()
        if not subgradient and (any(x.is_view for x in answer.results) if answer else may_be_view):
            return made
        values = each(lambda x: self._view(x).value if torch.is_tensor(x) else x, made)
        if subgradient:
            self._builder.differentiates = True
            operands, options = each(self._tensors.operand, (args, kwargs))
            values = subgradient(values, *operands, **options)
        return self._results(op, values, tensors, kwargs, tracks, answer)

    # Views

    def _take_view(self, op: Any, take: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        source = x = self._view(args[0])
        again = functools.partial(op, **kwargs)
        if not self._tensors.tracks(args[:1]) and x.tracked and self._tensors.differentiates:
            x, again = x.detached(is_closed=True), torch.no_grad()(again)
        taken = take(self._trace, x, *each(plain, args[1:]), **each(plain, kwargs))
        if op is aten.view.default and taken.strides is None and self._kernel is None:
            _refuse_view(x)
        if taken is x:
            return args[0]
        recipe = Recipe(again, args)

        def wrapped(view: View, recipe: Recipe) -> TracedTensor:
            made = self._tensors.wrap(view, args[0].device)
            if view.storage is source.storage and view.strides is not None:
                made.recipe = recipe
            return made

        if isinstance(taken, View):
            return wrapped(taken, recipe)
        return [wrapped(y, Recipe(operator.itemgetter(i), [recipe])) for i, y in enumerate(taken)]

    # Kernels

    def _ask(self, op: Any, args: Any, kwargs: dict[str, Any], tracks: int) -> eager.Answer | None:
        if self._kernel is not None:
            return None
        answer = eager.ask(self._tensors, op, args, kwargs, bool(tracks))
        if tracks:
            for view in answer.saved if answer else map(self._view, tensors_in(args, kwargs)):
                view.storage.is_saved = True
            logits = self._view(args[0]).storage if op.__name__.startswith("nll_loss") else None
            while logits:  # which are too large to copy
                logits.is_saved, logits = True, logits.logits
        return answer

    def _lower(self, op: Any, lowering: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        builder, tensors = self._builder, tensors_in(args, kwargs)
        name = op.overloadpacket.__name__
        reads_shape_only = name.endswith("_like") or name.startswith("new_")
        tracks = 0 if reads_shape_only else self._tensors.tracks(tensors)
        self._modes.apply_to(builder)
        builder.differentiates = bool(tracks)
        operands, options = each(self._tensors.operand, (args, kwargs))
        made = lowering(*operands, **options)
        within = (self._kernel and _look_up(WITHIN, self._kernel)) or {}
        if tracks and (subgradient := _look_up(within, op) or _look_up(SUBGRADIENTS, op)):
            made = subgradient(made, *operands, **options)
        answer = self._ask(op, args, kwargs, tracks)
        results = self._results(op, made, tensors, kwargs, tracks, answer)
        if name in ("_log_softmax", "_to_copy") and tensors:
            self._view(results).storage.logits = self._view(args[0]).storage
        return results

    def _results(
        self,
        op: Any,
        values: Any,
        tensors: Sequence[torch.Tensor],
        kwargs: dict[str, Any],
        tracks: int,
        answer: eager.Answer | None,
    ) -> Any:
        """New tensors that hold the values."""
        sources, device = list(map(self._view, tensors)), self._tensors.device_of(tensors, kwargs)
        may_reach_inputs = self._tensors.differentiates and any(view.tracked for view in sources)
        count = sum(isinstance(x, Value) for x in leaves_in(values))
        answers = iter(answer.results if answer and len(answer.results) == count else ())

        def wrapped(x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            known, tracked, strides = next(answers, None), tracks, None
            if known is None or len(known.layout.sizes) != x.rank:
                order = _likely_order(x, sources, kwargs)
            else:
                order, tracked = known.layout.order, tracks * known.requires_grad
                x = x.to(OUR_DTYPES[known.layout.dtype]) if known.layout.device == device else x
                if known.keeps_gaps:
                    sources[0].guard_strides()
                    strides = sources[0].strides
                for source in sources if list(order) != sorted(order) else ():
                    source.guard_order()
            if may_reach_inputs and not tracked:
                x = self._builder.without_gradient(x)
            view = View.fresh(x, order, strides=strides)
            view.storage.tracked, view.storage.is_saved = tracked, bool(known and known.is_saved)
            return self._tensors.wrap(view, device)

        results = each(wrapped, values)
        return tuple(results) if len(op._schema.returns) > 1 else results

    # Writes

    def _mutate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Computes the result of an in-place or out= operator afresh, and writes that."""
        outs = eager.out_names(op)
        name = op.overloadpacket.__name__
        if not outs:
            name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        functional = getattr(aten, _FUNCTIONAL_NAMES.get(op.__name__, name), None)
        changes_shape = torch.Tag.inplace_view in op.tags
        if functional is None or changes_shape or (functional is op.overloadpacket and not outs):
            raise untraceable(f"the operator {op}")
        targets = [kwargs[out] for out in outs] or [args[0]]
        options = {key: x for key, x in kwargs.items() if key not in outs}
        if len(outs) == 1 and _leaves_dtype_open(op, functional, args, options):
            options["dtype"] = targets[0].dtype
        with self._in_kernel(op), self:
            made = _call_twin(op, functional, args, options)
        tensors = tensors_in(args, kwargs)
        tracks = self._tensors.tracks(tensors)
        if outs and tracks:
            raise _C.ArgumentError(f"{op} has no gradient, as out= is given. Use copy_.")
        for target, x in zip(tensors_in(targets), tensors_in(made), strict=True):
            if outs:
                self._require_shape(self._view(target), self._view(x))
            self._write(target, x, is_uniform=name in ("fill", "zero") and len(tensors) == 1)
        if outs and torch.Tag.pointwise not in op.tags:  # it reads its operands while it writes
            for x in tensors_in(args):
                self._tensors.operand(x)
        self._ask(op, args, kwargs, tracks)
        if len(op._schema.returns) == 1:
            return targets[0]
        return tuple(targets) if op._schema.returns else None

    def _write(self, target: torch.Tensor, x: torch.Tensor, is_uniform: bool) -> None:
        view, source = self._view(target), self._view(x)
        if view.storage in self._borrowed:
            raise untraceable("a write to a captured NumPy array", "a tensor made of it outside")
        if _kind(source.dtype) > _kind(view.dtype):
            raise _C.DTypeError(
                f"a {source.dtype} result cannot be written to a {view.dtype} tensor."
            )
        if source.rank > view.rank:
            raise _C.ShapeError(
                f"a result of rank {source.rank} cannot be written to rank {view.rank}."
            )
        if (tracks := self._tensors.tracks([target, x])) and view.dtype.is_float:
            if view.history.is_closed:
                raise untraceable("the gradient of a write to a view that was taken without any")
            view.history.tracked, view.history.has_tracked_write = tracks, True
        elif view.tracked and self._tensors.differentiates:
            view = view.detached()
        view.write(source.value, is_uniform)

    def _require_shape(self, out: View, result: View) -> None:
        reason = "out must have the result's shape"
        sizes = zip(out.shape, result.shape, strict=True)
        if out.rank != result.rank or not all(self._trace.expect(a == b, reason) for a, b in sizes):
            raise untraceable("an out= tensor that must be resized", "one of the result's shape")

    # Operators that are neither views nor kernels

    def _item(self, x: torch.Tensor) -> Any:
        view = self._view(x)
        value = self._builder.without_gradient(view.value) if view.tracked else view.value
        return torch_numbers.wrap(self._trace.item(value))

    def _lift_fresh(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, TracedTensor):
            return x
        is_borrowed = not x.untyped_storage().resizable()  # as from_numpy does
        view = View.fresh(self._trace.constant(x, is_borrowed), layout_of(x).order)
        captured = [place.value for place in self._trace.state.arrays.values() if is_borrowed]
        if any(isinstance(each, np.ndarray) and share_an_element(x, each) for each in captured):
            self._borrowed.add(view.storage)
        return self._tensors.wrap(view, x.device)

    def _empty_strided(self, shape: Any, strides: Any, **options: Any) -> torch.Tensor:
        with self:
            x = torch.empty(shape, **options)
        view = View.fresh(self._view(x).value, strides=each(plain, strides))
        if not self._trace.expect(view.has_distinct_elements(), "strides must not overlap"):
            raise untraceable("a new tensor whose strides may overlap")
        return self._tensors.wrap(view, x.device)

    def _new_empty_strided(self, x: Any, shape: Any, strides: Any, **options: Any) -> torch.Tensor:
        given = {key: value for key, value in options.items() if value is not None}
        return self._empty_strided(shape, strides, **{"dtype": x.dtype, "device": x.device} | given)

    def _empty_permuted(self, shape: Any, order: Sequence[int], **options: Any) -> torch.Tensor:
        with self:
            x = torch.empty(shape, **options)
        return self._tensors.wrap(View.fresh(self._view(x).value, order), x.device)

    def _detach_in_place(self, x: torch.Tensor) -> torch.Tensor:
        if self._view(x).tracked:
            raise Unsupported
        return x

    def _is_nonzero(self, x: torch.Tensor) -> bool:
        return self._trace.guard(self._view(x).value.to(BOOL).item() != 0)


def _refuse_view(x: View) -> None:
    """Only an input's strides are known well enough for this."""
    if x.storage.place is not None and all(map(hint, x.shape)):
        raise _C.ShapeError(
            "view cannot give this shape, since an axis would span a gap in memory. Use reshape."
        )


def _attention_by_steps(*args: Any, **kwargs: Any) -> torch.Tensor:
    return aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def _call_twin(op: Any, functional: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the overload that has the arguments of one that writes, if maybe in another order."""

    def signature(schema: Any) -> dict[str, str]:
        return {each.name: str(each.type) for each in schema.arguments if not each.is_out}

    wanted = signature(op._schema)
    for name, schema in functional._schemas.items():
        if signature(schema) == wanted and not schema.is_mutable and kwargs.keys() <= wanted.keys():
            named = dict(zip(wanted, args, strict=False))
            return getattr(functional, name or "default")(**named, **kwargs)
    return functional(*args, **kwargs)


def _leaves_dtype_open(op: Any, functional: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Such a call computes in the dtype of its `out`. A factory has the argument only without."""
    names = [each.name for each in op._schema.arguments]
    if "dtype" in names:
        return names.index("dtype") >= len(args) and kwargs.get("dtype") is None
    schemas = functional._schemas.values()
    return any(each.name == "layout" for schema in schemas for each in schema.arguments)


def _likely_order(x: Value, sources: Sequence[View], kwargs: dict[str, Any]) -> Sequence[int]:
    wanted = kwargs.get("memory_format")
    is_kept = wanted in (None, torch.preserve_format)
    return order_like(x.shape, sources) if is_kept else order_of(wanted, x.rank)
