"""Operators that have no lowering, custom ones among them. Each run calls PyTorch for these.

The results' shapes come from the operator's fake or meta kernel. For a gradient, the call is made
under autograd, and its record is kept on a tape for the backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._library import fake_impl, simple_registry

from shapefuse import _C
from shapefuse._builder import Shape, Size, Value
from shapefuse._dtypes import FLOAT64, DType
from shapefuse._jit.core.builder import hint
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.core.trace import untraceable
from shapefuse._jit.core.views import View, strides_in_order
from shapefuse._jit.torch import eager, recurrent
from shapefuse._jit.torch.tensors import Tensors, each, leaves_in, plain, tensors_in
from shapefuse._torch.eager_layouts import is_view_of_any
from shapefuse._torch.host import OUR_DTYPES

Kind = tuple[DType, Shape, Shape]  # with the strides
Tape = dict[Any, tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]  # inputs, and results
Within = Callable[[Callable[..., Any], Any, Any], Any]  # traces a function of traced tensors

# After the first, their results are notes for the backward, whose meta sizes are not the real ones.
_LEAVE_NOTES = ("aten::_embedding_bag", "aten::_embedding_bag_forward_only")
# Their values, which no trace sees, decide a result's rank or strides.
_UNFORESEEN = ("aten::linalg_lstsq", "aten::nonzero_static")
_PERMUTATION = ("aten::lu_unpack", 0)  # a float result that has no gradient
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default

_current = threading.local()
_faking = threading.RLock()  # since the context of fake kernels is the process's


def taped(tape: Tape, program: _C.Program, *given: Any) -> Any:
    """Runs a pass of one call, whose two passes share the tape."""
    outer, _current.tape = getattr(_current, "tape", None), tape
    try:
        return program(*given)
    finally:
        _current.tape = outer


class _Operand(NamedTuple):
    """Where a callback finds an argument among those that a run gives it."""

    position: int
    convert: Callable[[Any], Any] = lambda x: x


class Arguments:
    """Nested arguments, as the operands and sizes of a call from a run."""

    def __init__(self, tensors: Tensors, *arguments: Any) -> None:
        self._tensors = tensors
        self.operands: list[Value] = []
        self.sizes: list[Size] = []
        self.views: dict[View, int] = {}  # with the position of each
        self._template: list[Any] = []
        self.add(*arguments)

    def add(self, *arguments: Any) -> None:
        self._template += _map(self._add, arguments)

    def _add(self, x: Any) -> Any:
        number = scalar_in(x)
        if isinstance(x, torch.Tensor):
            view = self._tensors.view(x)
            if view not in self.views:
                self.views[view] = len(self.operands)
                self.operands.append(view.value.layout(strides_in_order(view.shape, view.order)))
            is_here = x.device == self._tensors.device
            return _Operand(self.views[view], *[torch.Tensor.cpu] * (not is_here))
        if not isinstance(number, Scalar):
            self._tensors.trace.state.pin(x)
            return x
        if number.kind is float:
            self.operands.append(self._tensors.trace.builder.constant(number.operand(), FLOAT64))
            return _Operand(len(self.operands) - 1, float)
        self.sizes.insert(0, number.size())
        return _Operand(-len(self.sizes), number.kind)

    def reader(self) -> Callable[[Sequence[Any]], Any]:
        """From what a run gives, to the arguments. It keeps nothing of the trace."""
        template = self._template
        return lambda given: _map(
            lambda x: x.convert(given[x.position]) if type(x) is _Operand else x, template
        )


def _map(function: Callable[[Any], Any], x: Any) -> Any:
    """As `each`, but a subclass of a container is a leaf."""
    if type(x) is dict:
        return {key: _map(function, item) for key, item in x.items()}
    if type(x) in (list, tuple, torch.Size):
        return type(x)([_map(function, item) for item in x])
    return function(x)


def kind_of(view: View) -> Kind:
    return view.dtype, view.shape, strides_in_order(view.shape, view.order)


def kept_apart(x: Any) -> Any:
    """A copy of an operand that is in a run's memory. A parameter never is."""
    return x.clone() if torch.is_tensor(x) and not isinstance(x, torch.nn.Parameter) else x


def own(made: Sequence[torch.Tensor], given: Sequence[Any]) -> list[torch.Tensor]:
    """A run may write to a call's results, so each needs memory of its own."""
    seen = list(given)
    for x in made:
        seen.append(x.clone() if is_view_of_any(x, seen) else x)
    return seen[len(seen) - len(made) :]


# What the results are like


class _FakeContext:
    """What `torch.library.get_ctx` gives."""

    def __init__(self, tensors: Tensors) -> None:
        self._trace = tensors.trace

    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> Any:
        return self._trace.numbers([self._trace.env.symbol(min=min, max=max)])[0]

    create_unbacked_symint = new_dynamic_size


def _by_fake_kernel(tensors: Tensors, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        with _faking, fake_impl.set_ctx_getter(lambda: _FakeContext(tensors)), torch.no_grad():
            return kernel(*args, **kwargs)
    except RuntimeError as error:
        if "no fake impl" in str(error):
            return NotImplemented
        raise


def _by_meta_kernel(tensors: Tensors, op: Any, arguments: Any, is_fixed: bool) -> Any:
    """With `is_fixed`, for a kernel that takes only plain sizes."""
    trace = tensors.trace

    def on_meta(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            view = tensors.view(x)
            shape = list(map(trace.pin, view.shape)) if is_fixed else view.shape
            layout = map(trace.numbers, (shape, strides_in_order(shape, view.order)))
            return torch.empty_strided(*layout, dtype=x.dtype, device="meta")
        if isinstance(number := scalar_in(x), Scalar) and (is_fixed or number.kind is float):
            return number.kind(number)
        return torch.device("meta") if isinstance(x, torch.device) else x

    with eager.outside_the_trace(op, tensors.device), torch.no_grad(), enable_python_dispatcher():
        args, kwargs = each(on_meta, arguments)
        return op(*args, **kwargs)


def attention_by_steps(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def _examples(tensors: Tensors, op: Any, args: Any, kwargs: Any, within: Within) -> Any:
    """Results with the right dtypes and shapes, or NotImplemented if only a run can tell."""
    if not op._schema.returns:
        return None
    if op in recurrent.WHOLE:
        return within(recurrent.like_results, args, kwargs)
    if op is _ATTENTION:
        return within(attention_by_steps, args[:4], kwargs)
    if kernel := simple_registry.singleton.find(op.name()).fake_impl.kernel:
        return within(functools.partial(_by_fake_kernel, tensors, kernel), args, kwargs)
    builder = tensors.trace.builder
    followed = builder.follows_hints
    for is_fixed, builder.follows_hints in ((False, followed), (False, True), (True, True)):
        try:
            return _by_meta_kernel(tensors, op, (args, kwargs), is_fixed)
        except NotImplementedError:
            return NotImplemented
        except (RuntimeError, TypeError, AttributeError) as error:
            if "meta tensor" in str(error).lower():
                return NotImplemented
            if is_fixed:
                raise
        finally:
            builder.follows_hints = followed
    raise AssertionError


def _kinds(
    tensors: Tensors, op: Any, examples: Any, answer: eager.Answer | None
) -> Iterator[tuple[torch.dtype, Shape, Sequence[int]]]:
    """The dtype, shape and order of each tensor among the results."""
    known = [each.layout for each in answer.results] if answer else []
    listed = tensors_in(examples)
    for position in range(len(known or listed)):
        is_note = position > 0 and op.name() in _LEAVE_NOTES
        if known and (examples is NotImplemented or is_note):
            layout = known[position]
            yield layout.dtype, [tensors.trace.env.symbol() for _ in layout.sizes], layout.order
            continue
        x = listed[position]
        shape, strides = each(plain, (x.shape, x.stride()))
        if known and len(known[position].sizes) == len(shape):
            yield known[position].dtype, shape, known[position].order
        elif None in map(hint, strides):
            yield x.dtype, shape, range(len(shape))
        else:
            yield x.dtype, shape, sorted(range(len(shape)), key=lambda axis: -hint(strides[axis]))  # type: ignore[operator]


# The call


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    formals = op._schema.arguments
    named = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    return tensors_in(
        [named.get(x.name) for x in formals if x.alias_info and x.alias_info.is_write]
    )


def _forward(
    op: Any, read: Callable[..., Any], written: list[int], tracked: list[int], autocast: Any
) -> Callable[..., Any]:
    """`written` and `tracked` are positions among the operands."""

    def call(*operands: Any) -> list[torch.Tensor]:
        given = list(operands)
        for position, x in enumerate(operands):
            if isinstance(x, torch.Tensor):
                x = kept_apart(x) if tracked else x.clone() if position in written else x
                given[position] = x.detach().requires_grad_(position in tracked)
        with torch.set_grad_enabled(bool(tracked)), autocast():
            args, kwargs = read(given)
            made = tensors_in(op(*args, **kwargs))
        if not tracked:
            return [*own(made, operands), *(given[position] for position in written)]
        if (tape := getattr(_current, "tape", None)) is not None:
            tape[read] = [given[position] for position in tracked], made
        return [x.detach().clone() for x in made]

    return call


def _backward(key: Any, seeded: list[int]) -> Callable[..., Any]:
    def call(*seeds: torch.Tensor) -> list[torch.Tensor]:
        inputs, made = _current.tape[key]
        pairs = [(made[i], g) for i, g in zip(seeded, seeds, strict=True) if made[i].requires_grad]
        keeps = torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
        if not pairs:
            return list(map(torch.zeros_like, inputs))
        ys, gs = zip(*pairs, strict=True)
        found = torch.autograd.grad(ys, inputs, gs, retain_graph=keeps, materialize_grads=True)
        return own([g.to_dense() for g in found], seeds)

    return call


def _require_callable(tensors: Tensors, op: Any, views: Sequence[View], written: Any) -> None:
    if op.name() in _UNFORESEEN:
        raise untraceable(f"the operator {op}, whose results' layout depends on data")
    if op.name().startswith("aten::as_strided_") and not views[0].is_dense(views[0].order):
        raise untraceable(f"the operator {op} on a tensor with gaps")
    if any(each.alias_info for each in op._schema.returns):
        raise untraceable(f"the operator {op}, whose result shares an operand's memory")
    storages = [view.storage for view in views]
    if any(storages.count(tensors.view(x).storage) > 1 for x in written):
        raise untraceable(f"the operator {op} on overlapping tensors, as it writes to one")


def trace_call(
    tensors: Tensors, op: Any, args: Any, kwargs: Any, within: Within, autocast: Any
) -> Any:
    """`autocast` makes the context in which eager would run the operator's kernel."""
    builder, operands = tensors.trace.builder, tensors_in(args, kwargs)
    is_custom, tracks = op.namespace != "aten", tensors.tracks(operands)
    arguments, written = Arguments(tensors, args, kwargs), _written(op, args, kwargs)
    _require_callable(tensors, op, list(arguments.views), written)
    if written and tracks:
        raise untraceable(f"the gradient of {op}, which writes to an operand")
    examples, answer = _examples(tensors, op, args, kwargs, within), None
    # A kernel may trust its integers, as LAPACK does its pivots, so made-up ones are a last resort.
    is_needed = examples is NotImplemented or op.name() in _LEAVE_NOTES
    is_safe = op is _ATTENTION or all(x.is_floating_point() for x in operands)
    if not is_custom and op._schema.returns and (is_needed or is_safe):
        with contextlib.suppress(_C.ArgumentError):  # zeros may be what it refuses
            answer = eager.ask(tensors, op, args, kwargs, bool(tracks))
    shapes = list(_kinds(tensors, op, examples, answer))
    if examples is NotImplemented:
        if is_custom:
            raise untraceable(f"the operator {op}", "torch.library.register_fake for it")
        if answer is None or any(str(each.type) != "Tensor" for each in op._schema.returns):
            raise untraceable(f"the operator {op}")
        examples = tuple(torch.Tensor for _ in shapes) if len(shapes) > 1 else torch.Tensor
    is_plain = all(
        x is None or x is torch.Tensor or (torch.is_tensor(x) and x.layout is torch.strided)
        for x in leaves_in(examples)
    )
    if not is_plain or any(dtype not in OUR_DTYPES for dtype, *_ in shapes):
        raise untraceable(f"the operator {op}, which gives something other than real tensors")

    tracked = {view: at for view, at in arguments.views.items() if view.tracked and tracks}
    changed = list(dict.fromkeys(map(tensors.view, written)))
    read, name = arguments.reader(), str(op)

    def rule(seeds: list[Any], wanted: list[bool]) -> list[Value | None]:
        seeded = [position for position, seed in enumerate(seeds) if seed is not None]
        found = builder.call(
            f"{name} backward",
            _backward(read, seeded),
            [seeds[position] for position in seeded],
            [],
            list(map(kind_of, tracked)),
        )
        by_position = dict(zip(tracked.values(), found, strict=True))
        return [by_position.get(at) if wants else None for at, wants in enumerate(wanted)]

    places = [arguments.views[view] for view in changed]
    kinds = [(OUR_DTYPES[t], shape, strides_in_order(shape, order)) for t, shape, order in shapes]
    is_pure = shapes and not (is_custom or tracked or torch.Tag.nondeterministic_seeded in op.tags)
    made = builder.fallback(
        name,
        _forward(op, read, places, list(tracked.values()), autocast),
        arguments.operands,
        [*kinds, *map(kind_of, changed)],
        rule,
        arguments.sizes,
        has_effects=not is_pure,
        is_barrier=is_custom,
    )
    for view, x in zip(changed, made[len(shapes) :], strict=True):
        (view.detached() if view.tracked and tensors.differentiates else view).write(x)
    device, results = tensors.device_of(operands, kwargs), iter(enumerate(made))

    def wrapped(example: Any) -> Any:
        if example is None:
            return None
        position, x = next(results)
        has_gradient = tracks and (answer is None or answer.results[position].requires_grad)
        has_gradient = has_gradient and (op.name(), position) != _PERMUTATION
        view = View.fresh(x if has_gradient else builder.without_gradient(x), shapes[position][2])
        view.storage.tracked = tracks if has_gradient else 0
        is_placed = is_custom and torch.is_tensor(example) and not example.is_meta
        return tensors.wrap(view, example.device if is_placed else device)

    return each(wrapped, examples)
