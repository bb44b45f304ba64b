"""Asking eager about a traced operator, by running its kernel on small tensors of zeros.

That tells how results are laid out, which of them are views or have no gradient, which operands
autograd would keep, and whether the call is an error.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from shapefuse import _C
from shapefuse._builder import Size, dense_strides
from shapefuse._jit.core.builder import hint
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.torch import recurrent
from shapefuse._jit.torch.tensors import Tensors, each, leaves_in, out_names, tensors_in
from shapefuse._operators.promotion import is_literal
from shapefuse._torch.eager_layouts import Layout, is_view_of_any, miniature

_CPU = torch.device("cpu")
_KEYS = torch._C.DispatchKey
_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, OverflowError)
# Whether the sizes of their operands fit depends on the values.
_TURNS_ON_DATA = ("aten::index_put", "aten::repeat_interleave")
_PLAIN_INCLUDED = torch._C.DispatchKeySet(_KEYS.BackendSelect).add(_KEYS.ADInplaceOrView)
_PLAIN_EXCLUDED = torch._C.DispatchKeySet(_KEYS.AutocastCPU).add(_KEYS.AutocastCUDA)

_Attempt = tuple[Any, bool, int]  # the arguments, whether on the CPU, and what tensors hold

# Python's warning filters and PyTorch's generators, which a question sets aside, are the process's.
_asking = threading.RLock()
os.register_at_fork(after_in_child=_asking._at_fork_reinit)  # type: ignore[attr-defined]


class Result(NamedTuple):
    layout: Layout
    is_view: bool  # of an operand
    requires_grad: bool
    is_saved: bool  # by autograd
    keeps_gaps: bool  # those of the first operand


class Answer(NamedTuple):
    results: list[Result]  # one for each tensor returned
    saved: list[int]  # the operands that autograd keeps, by position among the call's tensors


@dataclasses.dataclass(frozen=True)
class _Operand(Layout):
    position: int  # the first at which this tensor is given
    requires_grad: bool

    def filled(self, fill: int, device: torch.device) -> torch.Tensor:
        """Never a leaf, which autograd would not let be written."""
        memory = torch.full([max(self.span, 1)], fill, dtype=self.dtype, device=device)
        if self.requires_grad:
            memory.copy_(memory.new_full((), fill, requires_grad=True))
        return memory.as_strided(self.sizes, self.strides)


def _dense(out: _Operand) -> _Operand:
    """Some kernels write past the end of an `out` in another order."""
    return dataclasses.replace(out, strides=tuple(dense_strides(out.sizes)))


class _Question:
    def __init__(self, tensors: Tensors, op: Any, arguments: Any, differentiates: bool) -> None:
        self._tensors, self._builder, self._op = tensors, tensors.trace.builder, op
        self._arguments, self._differentiates = arguments, differentiates
        self._outs, self._views = out_names(op), list(map(tensors.view, tensors_in(arguments)))
        self.is_exact = not op.name().startswith(_TURNS_ON_DATA)  # so that a refusal is final

    def _size(self, size: Size, is_general: bool) -> int:
        """An axis of size 0 or 1 has no place in the order, so a general one is longer."""
        actual = self._builder.actual_value(size)
        self.is_exact &= actual is not None
        if actual is None or (is_general and actual < 2 and not self._builder.proves(size < 2)):
            return 2
        return actual

    def _operand(self, x: torch.Tensor, is_general: bool) -> _Operand:
        view = self._tensors.view(x)
        sizes = [self._size(size, is_general) for size in view.shape]
        strides, span, even = [0] * view.rank, 1, 1
        is_empty = any(hint(size) == 0 for size in view.shape)  # which makes strides 0 too
        for axis in reversed(view.order):
            stride = even if view.strides is None else view.strides[axis]
            if not (is_literal(stride, 0) if is_empty else hint(stride) == 0):
                has_gap = sizes[axis] > 1 and hint(stride == even) == 0
                strides[axis] = span * (1 + has_gap)
                span, even = strides[axis] * max(sizes[axis], 1), stride * view.shape[axis]
        requires_grad = self._differentiates and bool(view.tracked)
        position = self._views.index(view)
        return _Operand(tuple(sizes), tuple(strides), x.dtype, x.device, position, requires_grad)

    def _number(self, number: Scalar) -> Any:
        value = number.current()
        self.is_exact &= value is not None
        return number.kind(2) if value is None else value

    def concrete(self, is_general: bool) -> Any:
        def convert(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return self._operand(x, is_general)
            return self._number(number) if isinstance(number := scalar_in(x), Scalar) else x

        args, kwargs = each(convert, self._arguments)
        return args, tuple((key, each(_dense, x) if key in self._outs else x) for key, x in kwargs)

    def run(self, arguments: Any, on_cpu: bool, fill: int = 0) -> Answer:
        made: dict[int, torch.Tensor] = {}

        def real(x: Any) -> Any:
            if not isinstance(x, _Operand):
                return _CPU if on_cpu and isinstance(x, torch.device) else x
            if x.position not in made:
                made[x.position] = x.filled(fill, _CPU if on_cpu else x.device)
            return made[x.position]

        args, kwargs = each(real, arguments)
        saved: list[torch.Tensor] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.detach()), torch.clone
        )
        with hooks if self._differentiates else contextlib.nullcontext():
            results = tensors_in(self._op(*args, **dict(kwargs)))
        answer = Answer([], [position for position, x in made.items() if is_view_of_any(x, saved)])
        for x in results:
            layout = Layout(x.shape, x.stride(), x.dtype, x.device)
            flags = is_view_of_any(x, [*made.values()]), x.requires_grad, is_view_of_any(x, saved)
            has_gaps = x.numel() > 0 and not x.permute(layout.order).is_contiguous()
            keeps_gaps = has_gaps and x.stride() == next(iter(made.values())).stride()
            answer.results.append(Result(layout, *flags, keeps_gaps))
        saved.clear()  # which the results' history refers to
        return answer


@contextlib.contextmanager
def outside_the_trace(op: Any, device: torch.device, autocasts: bool = False) -> Iterator[None]:
    generators = []
    if torch.Tag.nondeterministic_seeded in op.tags:
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[device.index]] if device != _CPU else []
    excluded = _PLAIN_EXCLUDED
    if autocasts:
        excluded = excluded.remove(_KEYS.AutocastCPU if device == _CPU else _KEYS.AutocastCUDA)
    with (
        _asking,
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(_PLAIN_INCLUDED, excluded),
        warnings.catch_warnings(action="ignore"),
    ):
        states = [generator.get_state() for generator in generators]
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def _first_answer(
    question: _Question, attempts: Iterable[_Attempt], on_gpu_too: bool = False
) -> Answer | Exception:
    """Or else the last refusal."""
    for arguments, on_cpu, fill in attempts:
        try:
            answer = question.run(arguments, on_cpu, fill)
        except _REFUSALS as error:
            refusal = error.with_traceback(None)
            continue
        if on_cpu and on_gpu_too:
            with contextlib.suppress(*_REFUSALS):
                return question.run(arguments, False, fill)
        return answer
    return refusal


def ask(
    tensors: Tensors,
    op: Any,
    args: Any,
    kwargs: dict[str, Any],
    differentiates: bool,
    may_alias: bool = False,
) -> Answer | None:
    """Raises if eager refuses the call. None if that turns on values which are not known.
    `may_alias` says that some device's kernel could return a view."""
    question = _Question(tensors, op, (args, tuple(kwargs.items())), differentiates)
    general, actual = question.concrete(True), question.concrete(False)
    # A model's layers ask alike. As text, 1 differs from 1.0 and True.
    settings = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    key = op, repr((general, actual, settings, question.is_exact, may_alias))
    if key not in tensors.answers:
        tensors.answers[key] = _answer(question, op, tensors.device, general, actual, may_alias)
    return tensors.answers[key]


def _answer(
    question: _Question, op: Any, device: torch.device, general: Any, actual: Any, may_alias: bool
) -> Answer | None:
    on_gpu = device != _CPU
    operands = [x for x in leaves_in(actual) if isinstance(x, Layout)]
    if not operands or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return None
    is_empty = any(math.prod(x.sizes) == 0 for x in operands)
    # A bad index would stop a GPU for good, so it gets only what a CPU took, or plain zeros.
    is_final = question.is_exact and not (on_gpu and is_empty)
    # Ones are for divisors, and so that nonzero finds something.
    fills = (1, 0) if op is torch.ops.aten.nonzero.default else (0, 1)
    is_backward = "_backward" in op.name()  # such a kernel takes its operands' sizes on trust
    sizes = [actual] if is_backward else [miniature(general), general, actual]
    sizes = [general] if op in recurrent.WHOLE else sizes  # oneDNN trusts the weights' sizes too
    attempts = list(itertools.product(sizes[:1] if on_gpu else sizes, [True], fills))
    if on_gpu and is_final:
        attempts += itertools.product(sizes, [False], [0])
        if "attention" in op.name():  # whose kernel, and so its layout, turns on the real sizes
            attempts = attempts[-2:]
    # Each device has its own kernels, but for the pointwise ones.
    may_vary = torch.Tag.pointwise not in op.tags and not all(x.is_row_major for x in operands)
    may_vary |= may_alias
    if is_backward and not (may_vary and is_final):
        return None
    with outside_the_trace(op, device):
        answer = _first_answer(question, attempts, on_gpu and may_vary and not is_empty)
        if is_empty and is_final:  # kernels have rules of their own for these
            for_empty = _first_answer(question, attempts[-2:])
            answer = for_empty if isinstance(for_empty, Exception) else answer
    if isinstance(answer, Answer):
        return answer
    if not is_final or isinstance(answer, torch.OutOfMemoryError):
        return None
    kind = _C.OutOfRangeError if isinstance(answer, IndexError) else _C.ArgumentError
    raise kind(f"PyTorch refuses this call of {op}: {answer}")


def autocast_dtype(tensors: Tensors, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """That of a composite's first result under autocast, or None."""
    question = _Question(tensors, op, (args, tuple(kwargs.items())), False)
    general = question.concrete(True)
    with outside_the_trace(op, tensors.device, autocasts=True):
        answer = _first_answer(question, [(miniature(general), False, 0), (general, False, 0)])
    return answer.results[0].layout.dtype if isinstance(answer, Answer) else None
