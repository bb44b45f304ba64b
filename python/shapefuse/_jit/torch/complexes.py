"""Complex tensors in a trace. Each stands for a real one, its pairs, and has no view of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shapefuse._builder import Shape
from shapefuse._jit.core.pattern import Place, Test
from shapefuse._jit.core.trace import untraceable
from shapefuse._jit.core.views import View, order_like
from shapefuse._jit.torch import eager, writes
from shapefuse._jit.torch.tensors import Tensors, TracedTensor, each, leaves_in, tensors_in
from shapefuse._operators import Unsupported
from shapefuse._operators.complex_pointwise import from_pairs, is_pointwise, lower_pointwise
from shapefuse._torch.complex_layouts import call_on_pairs
from shapefuse._torch.host import OUR_DTYPES

aten = torch.ops.aten
_FROM_REALS = (aten.view_as_complex.default, aten.polar.default, aten.complex.default)
_SAVE_NO_OPERAND = ("add", "sub", "neg", "_to_copy", "polar")


class TracedComplex(TracedTensor):
    pairs: TracedTensor
    is_conjugate: bool  # of its pairs, as a view that `conj` gives

    @staticmethod
    def of(pairs: Any, is_conjugate: bool = False) -> TracedComplex:
        z = torch.Tensor._make_wrapper_subclass(
            TracedComplex,
            pairs.shape[:-1],
            [stride // 2 for stride in pairs.stride()[:-1]],
            dtype=pairs.dtype.to_complex(),
            device=pairs.device,
            requires_grad=pairs.requires_grad,
        )
        z.pairs, z.is_conjugate, z.owner = pairs, is_conjugate, pairs.owner
        return z

    @property
    def traced(self) -> View:  # type: ignore[override]
        raise untraceable("this use of a complex tensor", "torch.view_as_real, or sf.compile")

    def finisher(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """Makes what a call returns, from the pairs that it computed."""
        return functools.partial(_from_result, self.device, self.is_conjugate)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"complex pairs of {self.pairs!r}"


def _pairs_in_slot(slot: int, *slots: Any) -> torch.Tensor | None:
    z = slots[slot]
    return torch.view_as_real(z) if z.is_complex() and not z.is_conj() else None


def complex_input(tensors: Tensors, place: Place, is_static: bool = False) -> TracedComplex:
    if place not in tensors.complex_inputs:
        if place.value.is_conj():
            raise untraceable(f"'{place.name}', which is a conjugate view", "resolve_conj on it")
        place.require(Test.TYPE, type(place.value))
        with eager.outside_the_trace(aten.view_as_real.default, tensors.device):
            read = functools.partial(_pairs_in_slot, place.slot)
            pairs = tensors.trace.pattern.derive(read, place.name)
        view = tensors.trace.array_input(pairs, is_static, is_pairs=True)
        tensors.complex_inputs[place] = TracedComplex.of(tensors.wrap(view, place.value.device))
    return tensors.complex_inputs[place]


def _from_result(device: torch.device, is_conjugate: bool, pairs: torch.Tensor) -> torch.Tensor:
    z = torch.view_as_complex(pairs.to(device))
    return z.conj() if is_conjugate else z


def _is_complex(x: Any) -> bool:
    dtype = x.dtype if isinstance(x, torch.Tensor) else x
    return isinstance(x, complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


def involves_complex(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return op in _FROM_REALS or any(map(_is_complex, leaves_in(args, kwargs)))


def as_traced(tensors: Tensors, x: Any) -> Any:
    if isinstance(x, TracedTensor) or not (torch.is_tensor(x) and x.is_complex()):
        return x
    return complex_input(tensors, tensors.trace.captured_place(x), not tensors.trace.varies(x))


def _resolved(z: Any) -> Any:
    """The pairs that hold its values."""
    if not isinstance(z, TracedComplex):
        return z
    return torch.stack([z.pairs[..., 0], -z.pairs[..., 1]], -1) if z.is_conjugate else z.pairs


def _view_as_complex(tensors: Tensors, x: torch.Tensor) -> TracedComplex:
    view = tensors.view(x)
    if not view.rank or x.dtype not in (torch.float32, torch.float64):
        raise Unsupported
    tensors.trace.builder.check(view.shape[-1] == 2, "view_as_complex needs a last size of 2")
    if view.order[-1] != view.rank - 1:
        raise Unsupported
    return TracedComplex.of(x.narrow(-1, 0, 2))


def _result_dtype(tensors: Tensors, op: Any, args: Any, kwargs: dict[str, Any]) -> torch.dtype:
    """Eager's kernel tells, or refuses the call."""

    def small(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.ones([1] * x.dim(), dtype=x.dtype, device="cpu")
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(x), x)

    options = {key: x for key, x in kwargs.items() if key in ("alpha", "dtype", "rounding_mode")}
    with eager.outside_the_trace(op, tensors.device):
        return op(*each(small, args), **each(small, options)).dtype


def _order(tensors: Tensors, shape: Shape, layouts: Sequence[torch.Tensor]) -> Sequence[int]:
    """That of a real product of operands with the same layouts."""
    views = list(map(tensors.view, layouts))
    answer = eager.ask(tensors, aten.mul.Tensor, layouts, {}, False) if len(views) == 2 else None
    if answer is None:
        return order_like(shape, views)
    for view in views:
        view.guard_order()
    return answer.results[0].layout.order


def _pointwise(tensors: Tensors, op: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    dtype, builder = _result_dtype(tensors, op, args, kwargs), tensors.trace.builder
    reals = each(_resolved, args)
    name = op.overloadpacket.__name__
    has_gradient = (dtype.is_complex or dtype.is_floating_point) and not name.endswith("_like")
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        raise Unsupported
    tracks = tensors.tracks(tensors_in(reals)) if has_gradient else 0
    builder.differentiates = bool(tracks)

    def operand(x: Any, real: Any) -> Any:
        held: Any = x if isinstance(x, complex) else tensors.operand(real)
        return from_pairs(held) if isinstance(x, TracedComplex) else held

    options = {key: operand(x, x) for key, x in kwargs.items() if key in ("alpha", "rounding_mode")}
    operands = list(map(operand, args, reals))
    real = OUR_DTYPES[dtype.to_real()]
    made = lower_pointwise(builder, name, operands, options, real, dtype.is_complex)
    shape = made.shape[: made.rank - dtype.is_complex]
    layouts = [x.pairs[..., 0] if isinstance(x, TracedComplex) else x for x in tensors_in(args)]
    order = [*_order(tensors, shape, layouts), *[len(shape)] * dtype.is_complex]
    view = View.fresh(made if tracks else builder.without_gradient(made), order)
    view.storage.tracked = tracks
    for x in tensors_in(reals) if tracks and name not in _SAVE_NO_OPERAND else ():
        tensors.view(x).storage.is_saved = True
    result = tensors.wrap(view, tensors.device_of(tensors_in(args), kwargs))
    return TracedComplex.of(result) if dtype.is_complex else result


def trace_complex(tensors: Tensors, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs under the trace's dispatch mode, which sees what is done to the pairs."""
    args, kwargs = each(functools.partial(as_traced, tensors), (args, kwargs))
    first: Any = args[0] if args else None
    if op is aten.view_as_complex.default:
        return _view_as_complex(tensors, first)
    if op is aten.view_as_real.default:
        return aten.alias(_resolved(first))
    if op is aten._conj.default:
        return TracedComplex.of(aten.alias(first.pairs), not first.is_conjugate)
    if op is aten.resolve_conj.default:
        return TracedComplex.of(_resolved(first)) if first.is_conjugate else first
    if op._schema.is_mutable:
        if not op.overloadpacket.__name__.endswith("_") or getattr(first, "is_conjugate", True):
            raise Unsupported
        made = args[1] if op is aten.copy_.default else writes.call_twin(op, args, kwargs)
        first.pairs.copy_(_resolved(made.to(first.dtype)))
        return first
    if found := call_on_pairs(op, args, kwargs, lambda x: x):
        op, args, kwargs = found
        stays_conjugate = op.is_view and first.is_conjugate
        given = [first.pairs, *args[1:]] if op.is_view else each(_resolved, args)
        return each(lambda x: TracedComplex.of(x, stays_conjugate), op(*given, **kwargs))
    if is_pointwise(op.overloadpacket.__name__) and not op._can_decompose():
        return _pointwise(tensors, op, args, kwargs)
    if op._can_decompose():
        return op.decompose(*args, **kwargs)
    raise Unsupported
