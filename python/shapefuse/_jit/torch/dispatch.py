"""Tracing PyTorch's operators, at __torch_dispatch__.

Autograd is switched off meanwhile, so composite operators arrive whole. Each is a view, a library
call, an entry of the operator table, or something that PyTorch decomposes into those. Where eager
would run a kernel, that kernel is asked what its results are like.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse._jit.capture.monitor import unreported
from shapefuse._jit.core.builder import hint
from shapefuse._jit.core.results import Recipe
from shapefuse._jit.core.trace import untraceable
from shapefuse._jit.core.views import View, order_like
from shapefuse._jit.torch import calls, complexes, eager, recurrent, writes
from shapefuse._jit.torch.checks import CHECKS
from shapefuse._jit.torch.library import LIBRARY
from shapefuse._jit.torch.modes import Modes
from shapefuse._jit.torch.rewrites import REWRITES
from shapefuse._jit.torch.special import SPECIAL
from shapefuse._jit.torch.subgradients import SUBGRADIENTS, WITHIN
from shapefuse._jit.torch.tensors import (
    Tensors,
    TracedTensor,
    each,
    leaves_in,
    order_of,
    out_names,
    plain,
    tensors_in,
)
from shapefuse._jit.torch.views import VIEWS
from shapefuse._operators import Unsupported, find_lowering
from shapefuse._torch.composites import COMPOSITES
from shapefuse._torch.host import OUR_DTYPES

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_as_at_entry = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
_STATISTICS = ("running_mean", "running_var")  # which are written to, and have no gradient


def _look_up(table: dict[str, Any], op: Any) -> Any:
    name = op.__name__ if op.namespace == "aten" else ""
    return table.get(name) or table.get(name.partition(".")[0])


class Dispatch(TorchDispatchMode):
    supports_higher_order_operators = True  # so as to refuse them by name

    def __init__(self, tensors: Tensors, modes: Modes) -> None:
        super().__init__()
        self._tensors, self._modes, self._view = tensors, modes, tensors.view
        self._trace, self._builder = tensors.trace, tensors.trace.builder
        self._kernel: Any = None  # that of eager's which the operators at hand stand for
        self._is_below_autocast = False
        self._dtype_error: _C.DTypeError | None = None  # of the last operator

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

    @unreported
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._trace.require_active()
        if isinstance(op, torch._ops.HigherOrderOperator):
            raise untraceable(f"the higher-order operator {op.name()}", "where, or sf.compile")
        if op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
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
        if complexes.involves_complex(op, args, kwargs):
            with contextlib.suppress(Unsupported), self:
                return complexes.trace_complex(self._tensors, op, args, kwargs)
            raise untraceable(f"this call of {op} with complex numbers", "sf.compile")
        with contextlib.suppress(Unsupported):
            self._check(op, args, kwargs)
            if special := _look_up(SPECIAL, op):
                return special(self._tensors, *args, **kwargs)
            if view := _look_up(VIEWS, op):
                return self._take_view(op, view, args, kwargs)
            if rewrite := _look_up(REWRITES, op):
                return self._substitute(op, rewrite, args, kwargs)
            if call := _look_up(LIBRARY, op):
                self._modes.note_library_call(op)
                return self._lower(op, functools.partial(call, self._trace), args, kwargs)
        if op.__name__.startswith("scaled_dot_product_attention"):
            # Only PyTorch's own backward can repeat the draws of its kernels.
            if any(args[4:5]) and args[0].is_cuda and not self._trace.is_shipped:
                return self._call(op, self._autocast_operands(op, args, kwargs), kwargs)
            return self._substitute(op, calls.attention_by_steps, args, kwargs)
        if op in recurrent.WHOLE and not (self._trace.is_shipped or self._is_autocast(op)):
            return self._call(op, args, kwargs)
        if op in COMPOSITES or _COMPOSITE in op.py_kernels:
            return self._substitute(op, COMPOSITES.get(op, op.decompose), args, kwargs)
        if op._can_decompose():
            with self._autocast_within(op):
                return self._decompose(op.decompose, args, kwargs)
        if writes.updates_several(op, args):
            with self:
                return writes.update_in_turn(op, args, kwargs)
        if writes.writes_its_result(op):
            return self._mutate(op, args, kwargs)
        lowering = None if op._schema.is_mutable else find_lowering(str(op))
        with contextlib.suppress(Unsupported):
            if lowering is not None:
                return self._lower(op, functools.partial(lowering, self._builder), args, kwargs)
        from shapefuse._torch.decompositions import decompositions

        if op in decompositions():
            return self._substitute(op, decompositions()[op], args, kwargs)
        return self._call(op, args, kwargs)

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._modes.note_library_call(op)
        kind = self._tensors.device.type
        autocast: Any = torch._C._DisableAutocast
        if op.name().startswith("aten::linalg_pinv") and self._is_autocast(op):
            raise untraceable(
                f"{op} under autocast, which reaches into its kernel", "it outside autocast"
            )
        if op.namespace != "aten" and self._is_autocast(op):
            autocast = functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind))
        with self._in_kernel(op):
            return calls.trace_call(self._tensors, op, args, kwargs, self._decompose, autocast)

    def _check(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """An out= operator is checked when it comes back as the one that computes its result."""
        if op.namespace != "aten" or out_names(op):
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
            with contextlib.nullcontext() if is_below else _as_at_entry():
                yield
        finally:
            self._is_below_autocast = was_below

    def _is_autocast(self, op: Any) -> bool:
        with self._autocast_within(op):
            return torch.is_autocast_enabled(self._tensors.device.type)

    def _autocast_operands(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a composite whose parts autocast will not meet, since others stand for them."""
        is_cast = op._can_decompose() and self._is_autocast(op)
        first = next(iter(tensors_in(args)), None)
        if not is_cast or first is None or not first.is_floating_point():
            return args
        dtype = eager.autocast_dtype(self._tensors, op, args, kwargs)
        if dtype in (None, first.dtype) or not dtype.is_floating_point:
            return args
        with self:
            return each(
                lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x, args
            )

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
        args = self._autocast_operands(op, args, kwargs)
        with self._in_kernel(op):
            with self:
                given = [
                    x.detach() if x is not None and formal.name in _STATISTICS else x
                    for x, formal in zip(args, op._schema.arguments, strict=False)
                ]
            made = self._decompose(decomposition, given, kwargs)
        tensors = tensors_in(args, kwargs)
        tracks = self._tensors.tracks(tensors)
        given_storages = [self._view(x).storage for x in tensors]
        may_alias = any(
            self._view(x).storage is held for x in tensors_in(made) for held in given_storages
        )
        answer = self._ask(op, args, kwargs, tracks, may_alias)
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

    def _ask(
        self, op: Any, args: Any, kwargs: dict[str, Any], tracks: int, may_alias: bool = False
    ) -> eager.Answer | None:
        if self._kernel is not None:
            return None
        answer = eager.ask(self._tensors, op, args, kwargs, bool(tracks), may_alias)
        if tracks:
            tensors = tensors_in(args, kwargs)
            for position in answer.saved if answer else range(len(tensors)):
                self._view(tensors[position]).storage.is_saved = True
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
                if known.keeps_gaps and self._builder.holds(sources[0].has_distinct_elements()):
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

    def _mutate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._in_kernel(op), self:
            made = writes.call_twin(op, args, kwargs)
        returned = writes.write_results(self._tensors, op, args, kwargs, made)
        self._ask(op, args, kwargs, self._tensors.tracks(tensors_in(args, kwargs)))
        return returned


def _refuse_view(x: View) -> None:
    """Only an input's strides are known well enough for this."""
    if x.storage.place is not None and all(map(hint, x.shape)):
        raise _C.ShapeError(
            "view cannot give this shape, since an axis would span a gap in memory. Use reshape."
        )


def _likely_order(x: Value, sources: Sequence[View], kwargs: dict[str, Any]) -> Sequence[int]:
    wanted = kwargs.get("memory_format")
    is_kept = wanted in (None, torch.preserve_format)
    return order_like(x.shape, sources) if is_kept else order_of(wanted, x.rank)
