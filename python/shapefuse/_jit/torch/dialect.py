"""Tracing PyTorch's operators, at __torch_dispatch__.

Autograd is switched off meanwhile, so composite operators arrive whole. Each is a view, a library
call, an entry of the operator table, or something that PyTorch decomposes into those.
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
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse._dtypes import BOOL, DType
from shapefuse._jit.core.numbers import operand_of, scalar_in
from shapefuse._jit.core.pattern import Place
from shapefuse._jit.core.stand_ins import ModuleStandIn, NoRandomness, number_functions
from shapefuse._jit.core.trace import Trace, untraceable
from shapefuse._jit.core.views import View, order_like, strides_in_order
from shapefuse._jit.torch import numbers as torch_numbers
from shapefuse._jit.torch.checks import CHECKS
from shapefuse._jit.torch.functions import FunctionMode
from shapefuse._jit.torch.library import LIBRARY
from shapefuse._jit.torch.numbers import CHANNELS_LAST
from shapefuse._jit.torch.subgradients import SUBGRADIENTS
from shapefuse._jit.torch.views import VIEWS
from shapefuse._operators import Unsupported, find_lowering
from shapefuse._torch.host import OUR_DTYPES, TORCH_DTYPES

aten = torch.ops.aten
_KEEPS_LAYOUT = (
    *("clone", "_to_copy", "copy", "native_dropout", "flip"),
    *("fill", "masked_fill", "index_fill"),
)
_FUNCTIONAL_NAMES = {"normal": "normal_functional"}
_FORMAT_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


class TracedTensor(torch.Tensor):
    """Stands for a tensor while a function is traced."""

    traced: View
    dialect: TorchDialect
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _C.ArgumentError(
            "a tensor from inside an sf.jit function was used outside the call that traced it. "
            "Have the function return it."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"traced {self.traced.dtype}{list(self.traced.shape)}"


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    """Maps over the lists, tuples and dicts of an operator's arguments or results."""
    if isinstance(x, dict):
        return {key: _each(function, item) for key, item in x.items()}
    if isinstance(x, list | tuple):
        items = [_each(function, item) for item in x]
        return items if isinstance(x, list) else tuple(items)
    return function(x)


def _tensors_in(*arguments: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    _each(found.append, arguments)
    return [x for x in found if isinstance(x, torch.Tensor)]


def _look_up(table: dict[str, Any], op: Any) -> Any:
    name = op.__name__ if op.namespace == "aten" else ""
    return table.get(name) or table.get(name.partition(".")[0])


def _out_names(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.is_out]


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_float else dtype is not BOOL


def _channels_last(memory_format: Any, rank: int) -> Sequence[int]:
    if _FORMAT_RANKS.get(memory_format) != rank:
        raise _C.ShapeError(f"{memory_format} is not a layout of rank {rank}.")
    return CHANNELS_LAST[rank]


class _Operators(TorchDispatchMode):
    def __init__(self, dialect: TorchDialect) -> None:
        super().__init__()
        self._dialect = dialect

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping Dynamo would import it, which takes a second."""
        return False

    def __enter__(self) -> _Operators:
        """The base class also saves and restores flags that all threads share, which two traces at
        once would leave set."""
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dialect.dispatch(op, args, kwargs or {})


class TorchDialect:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._builder = trace, trace.builder
        self._mode = _Operators(self)
        index = trace.host.cuda_index
        self.device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
        self.follows_hints = False
        self._keeps_statistics = False
        self._differentiates = trace.host.differentiates
        # An operator that PyTorch wrote for fixed sizes asks for numel, size and stride.
        self._special: dict[str, Callable[..., Any]] = {
            "adaptive_avg_pool2d.default": self._average_pool,
            "batch_norm": self._batch_norm,
            "contiguous": self._contiguous,
            "detach_": self._detach_in_place,
            "index_fill.int_Tensor": self._index_fill,
            "lift_fresh": self._lift_fresh,
            "_local_scalar_dense": self._item,
            "item": self._item,
            "numel.default": lambda x: self._trace.pin(math.prod(self._view(x).shape)),
            "size.default": lambda x: list(map(self._trace.pin, self._view(x).shape)),
            "stride.default": lambda x: [int(stride) for stride in x.stride()],
            "is_nonzero": self._is_nonzero,
        }

    # What the rest of sf.jit asks

    def wrap(self, view: View, device: Any = None) -> TracedTensor:
        numbers = self._trace.numbers
        strides = (
            view.strides if view.strides is not None else strides_in_order(view.shape, view.order)
        )
        follows_hints, self.follows_hints = self.follows_hints, False
        x = torch.Tensor._make_wrapper_subclass(
            TracedTensor,
            numbers(view.shape),
            numbers(strides),
            dtype=TORCH_DTYPES[view.dtype.code],
            device=device or self.device,
            requires_grad=bool(view.tracked),
        )
        self.follows_hints = follows_hints
        x.traced, x.dialect = view, self
        return x

    wrap_number = staticmethod(torch_numbers.wrap)

    def argument(self, place: Place) -> Any:
        if isinstance(place.value, torch.Tensor | np.ndarray):
            view = self._trace.array_input(place)
            return self.wrap(view, place.value.device)
        return self.wrap_number(self._trace.number_argument(place))

    def stand_in(self, x: Any) -> Any:
        if x is not np:
            return x
        random = NoRandomness(self._trace, np.random)
        return ModuleStandIn(np, {**number_functions(np), "random": random})

    def view_of(self, x: Any) -> View | None:
        return self._view(x) if isinstance(x, TracedTensor) else None

    def finisher(self, x: Any) -> Callable[[Any], Any] | None:
        """Every tensor is computed on the call's device, and moved if it belongs on another."""
        if not isinstance(x, TracedTensor) or x.device == self.device:
            return None
        return functools.partial(torch.Tensor.to, device=x.device)

    def apply_ufunc(self, ufunc: Any, method: str, inputs: Any, options: Any) -> Any:
        return NotImplemented

    def apply_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        return NotImplemented

    def note_call(self, function: Any, arguments: Sequence[Any]) -> None:
        """The modes see PyTorch's operators."""

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # it would keep traced tensors
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView(), self._mode, FunctionMode():
                yield
        finally:
            torch.set_autocast_cache_enabled(caches_casts)

    # Arguments and results

    def _view(self, x: torch.Tensor) -> View:
        if not isinstance(x, TracedTensor):
            return self._trace.captured_input(x)
        x.dialect._trace.require_active()
        return x.traced

    def _plain(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            if x not in OUR_DTYPES:
                raise Unsupported
            return OUR_DTYPES[x]
        if isinstance(x, complex) or (isinstance(x, torch.layout) and x is not torch.strided):
            raise Unsupported
        return operand_of(scalar_in(x))

    def _operand(self, x: Any) -> Any:
        return self._view(x).value if isinstance(x, torch.Tensor) else self._plain(x)

    def _tracks(self, tensors: Sequence[torch.Tensor]) -> int:
        """The inputs for which autograd would record an operator on these."""
        tracked = functools.reduce(operator.or_, (self._view(x).tracked for x in tensors), 0)
        if not (tracked and self._differentiates):
            return 0
        if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            raise untraceable("the gradient of a torch.autograd.Function")
        return tracked if torch.is_grad_enabled() else 0

    def _device_of(self, tensors: Sequence[torch.Tensor], kwargs: dict[str, Any]) -> torch.device:
        devices = [kwargs["device"]] if kwargs.get("device") else [x.device for x in tensors]
        device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        if device.type == "cpu":
            return device
        if device.type != self.device.type or device.index not in (None, self.device.index):
            raise untraceable(f"work on {device} in a call that runs on {self.device}")
        return self.device

    def _order(self, op: Any, x: Value, sources: Sequence[View], kwargs: Any) -> Sequence[int]:
        wanted, name = kwargs.get("memory_format"), op.overloadpacket.__name__
        if wanted in _FORMAT_RANKS:
            return _channels_last(wanted, x.rank)
        follows = torch.Tag.pointwise in op.tags or name in _KEEPS_LAYOUT or name.endswith("_like")
        if wanted is not torch.contiguous_format and follows:
            return order_like(x.shape, sources)
        is_image = any(word in name for word in ("pool", "convolution", "group_norm"))
        if is_image and sources[0].order == CHANNELS_LAST.get(x.rank):
            return sources[0].order
        return range(x.rank)

    # Operators

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._trace.require_active()
        with contextlib.suppress(Unsupported):
            self._check(op, args, kwargs)
            if special := _look_up(self._special, op):
                return special(*args, **kwargs)
            if view := _look_up(VIEWS, op):
                return self._take_view(view, args, kwargs)
            if call := _look_up(LIBRARY, op):
                return self._lower(op, functools.partial(call, self._trace), args, kwargs)
        if op.__name__.startswith("scaled_dot_product_attention"):
            with self._mode:
                return aten._scaled_dot_product_attention_math(*args, **kwargs)[0]
        if op._can_decompose():
            return self._decompose(op.decompose, args, kwargs)
        writes_result = op.overloadpacket.__name__.endswith("_") or _out_names(op)
        if op._schema.is_mutable and op.namespace == "aten" and writes_result:
            return self._mutate(op, args, kwargs)
        lowering = None if op._schema.is_mutable else find_lowering(str(op))
        with contextlib.suppress(Unsupported):
            if lowering is not None:
                return self._lower(op, functools.partial(lowering, self._builder), args, kwargs)
        from shapefuse._torch.decompositions import decompositions

        if op not in decompositions():
            raise untraceable(f"the operator {op}{' with these arguments' if lowering else ''}")
        made = self._decompose(decompositions()[op], args, kwargs)
        if not (_look_up(SUBGRADIENTS, op) and self._tracks(_tensors_in(args))):
            return made
        return self._lower(op, lambda *_, **__: self._operand(made), args, kwargs)

    def _check(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """An out= operator is checked when it comes back as the one that computes its result."""
        if op.namespace != "aten" or _out_names(op):
            return
        for check in CHECKS.get(op.__name__, []) + CHECKS.get(op.overloadpacket.__name__, []):
            operands, options = _each(self._operand, (args, kwargs))
            check(self._builder, *operands, **options)

    def _decompose(self, decomposition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """First for any sizes. If that fails, as when a size of 1 must broadcast, for these."""
        follows_hints = self.follows_hints
        with self._mode:
            try:
                return decomposition(*args, **kwargs)
            except RuntimeError as error:
                if follows_hints or isinstance(error, _C.Error):
                    raise
            try:
                self.follows_hints = True
                return decomposition(*args, **kwargs)
            except RuntimeError as error:
                if "symbolic sizes" not in str(error) and "SymIntArrayRef" not in str(error):
                    raise
                name = getattr(decomposition, "__self__", decomposition)
                raise untraceable(f"the operator {name} with run-time sizes") from error
            finally:
                self.follows_hints = False

    def _take_view(self, take: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        x = self._view(args[0])
        if x.tracked and not self._tracks(args[:1]) and self._differentiates:
            x = x.detached()
        taken = take(self._trace, x, *_each(self._plain, args[1:]), **_each(self._plain, kwargs))
        return _each(lambda view: self.wrap(view, args[0].device), taken)

    def _lower(self, op: Any, lowering: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        builder, tensors = self._builder, _tensors_in(args, kwargs)
        sources, device = list(map(self._view, tensors)), self._device_of(tensors, kwargs)
        name = op.overloadpacket.__name__
        reads_shape_only = name.endswith("_like") or name.startswith("new_")
        tracks = 0 if reads_shape_only else self._tracks(tensors)
        builder.differentiates = bool(tracks)
        hides = not tracks and self._differentiates
        hides = hides and any(view.tracked for view in sources)
        operands, options = _each(self._operand, (args, kwargs))
        made = lowering(*operands, **options)
        if tracks and (subgradient := _look_up(SUBGRADIENTS, op)):
            made = subgradient(made, *operands, **options)

        def wrapped(x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            x = builder.without_gradient(x) if hides else x
            view = View.fresh(x, self._order(op, x, sources, kwargs))
            view.storage.tracked = tracks
            return self.wrap(view, device)

        results = _each(wrapped, made)
        return tuple(results) if len(op._schema.returns) > 1 else results

    def _mutate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Computes the result of an in-place or out= operator afresh, and writes that."""
        outs = _out_names(op)
        name = op.overloadpacket.__name__
        if not outs:
            name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        functional = getattr(aten, _FUNCTIONAL_NAMES.get(name, name), None)
        changes_shape = torch.Tag.inplace_view in op.tags
        if functional is None or changes_shape or (functional is op.overloadpacket and not outs):
            raise untraceable(f"the operator {op}")
        if not outs:
            functional = getattr(functional, op._overloadname, functional)
        targets = [kwargs[out] for out in outs] or [args[0]]
        with self._mode:
            made = functional(*args, **{k: x for k, x in kwargs.items() if k not in outs})
        for target, x in zip(_tensors_in(targets), _tensors_in(made), strict=True):
            self._write(target, x, is_out=bool(outs))
        if len(op._schema.returns) == 1:
            return targets[0]
        return tuple(targets) if op._schema.returns else None

    def _write(self, target: torch.Tensor, x: torch.Tensor, is_out: bool) -> None:
        view, source = self._view(target), self._view(x)
        if _kind(source.dtype) > _kind(view.dtype):
            raise _C.DTypeError(
                f"a {source.dtype} result cannot be written to a {view.dtype} tensor."
            )
        if source.rank > view.rank or (is_out and source.rank != view.rank):
            raise _C.ShapeError(
                f"a result of rank {source.rank} cannot be written to rank {view.rank}."
            )
        storage = view.storage
        if self._keeps_statistics:
            source = source.detached()
        elif tracks := self._tracks([target, x]):
            if view.is_detached:
                raise untraceable("the gradient of a write to a detached view")
            storage.tracked, storage.has_tracked_write = tracks, True
        elif view.tracked and self._differentiates:
            view = view.detached()
        view.write(source.value)

    def _item(self, x: torch.Tensor) -> Any:
        view = self._view(x)
        value = self._builder.without_gradient(view.value) if view.tracked else view.value
        return self.wrap_number(self._trace.item(value))

    def _lift_fresh(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, TracedTensor):
            return x
        is_borrowed = not x.untyped_storage().resizable()  # as from_numpy does
        return self.wrap(View.fresh(self._trace.constant(x, is_borrowed)), x.device)

    def _detach_in_place(self, x: torch.Tensor) -> torch.Tensor:
        if self._view(x).tracked:
            raise Unsupported
        return x

    def _average_pool(self, x: torch.Tensor, sizes: Sequence[Any]) -> torch.Tensor:
        """For one pixel, the composite would change the strides of a mean in place."""
        if len(sizes) != 2 or not all(type(size) is int and size == 1 for size in sizes):
            raise Unsupported
        return self.dispatch(aten.mean.dim, (x, [-2, -1], True), {})

    def _index_fill(self, x: Any, dim: int, index: Any, value: Any) -> torch.Tensor:
        """A place that is listed twice must not count twice in the value's gradient."""
        with self._mode:
            is_filled = torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True)
            return torch.where(is_filled, value.to(x.dtype), x)

    def _is_nonzero(self, x: torch.Tensor) -> bool:
        return self._trace.guard(self._view(x).value.to(BOOL).item() != 0)

    def _contiguous(self, x: torch.Tensor, *, memory_format: Any = torch.contiguous_format) -> Any:
        view = self._view(x)
        is_plain = memory_format is torch.contiguous_format
        if view.is_dense(
            range(view.rank) if is_plain else _channels_last(memory_format, view.rank)
        ):
            return x
        return self.dispatch(aten.clone.default, (x,), {"memory_format": memory_format})

    def _batch_norm(self, x: Any, weight: Any, bias: Any, *rest: Any) -> torch.Tensor:
        """The composite would pick cuDNN. Running statistics have no gradient, and an empty batch
        leaves them as they are."""
        mean, variance, is_training, momentum, epsilon, _ = rest
        if (
            is_training
            and mean is not None
            and self._trace.guard(math.prod(self._view(x).shape) == 0)
        ):
            mean = variance = None
        self._keeps_statistics = True
        try:
            arguments = x, weight, bias, mean, variance, is_training, momentum, epsilon
            return self.dispatch(aten.native_batch_norm.default, arguments, {})[0]
        finally:
            self._keeps_statistics = False
