"""Tracing a frame so that the result also serves sizes of 0 and 1.

PyTorch's own `backed_size_oblivious` is meant for this, but hands over wrong graphs: it folds
`if x.shape[0] == 0` to False without a guard, and never squeezes a run-time size. So `sf.compile`
leaves it off, and gives the tracer the shape environment below.
"""

import contextlib
import inspect
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch._dynamo
import torch.fx.experimental._config
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import BackendCompilerFailed, InternalTorchDynamoError
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from shapefuse._torch import patches
from shapefuse._torch.writes import visible_copies

_ORDINARY_SIZE = sympy.Integer(3)
_ATTENTION = torch.nn.functional.scaled_dot_product_attention


class _Attempt:
    """One try at tracing a frame."""

    def __init__(self, generalises_ones: bool, captures_data: bool) -> None:
        self.captures_data = captures_data  # whether sizes that depend on data stay in the graph
        self.generalises_ones = generalises_ones  # whether a leading size of 1 becomes a symbol
        self.assumed_not_one = False
        self.misled = False  # such a size turned out to be a broadcast, or to make a copy a view
        self.guards_everything = False

    def shape_env(self, **settings: Any) -> ShapeEnv:
        return _SmallSizesToo(self, **settings)


class _SmallSizesToo(ShapeEnv):
    """PyTorch's operators ask `guard_or_false(size == 1)` and the like only to take a short cut:
    the other branch is right for every size, or ends in a check. This takes that branch without a
    guard, wherever ordinary sizes would take it."""

    def __init__(self, attempt: _Attempt, **settings: Any) -> None:
        super().__init__(**settings)
        self.attempt = attempt
        self._batches: set[sympy.Basic] = set()
        self._ones: dict[sympy.Basic, sympy.Integer] = {}

    def create_symbol(self, val: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        is_size = isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE
        leads = is_size and source.idx == 0
        smallest = 1 if leads and self.attempt.generalises_ones else 2
        if not is_size or type(val) is not int or val < smallest:
            return super().create_symbol(val, source, *args, **kwargs)
        # An inner size stays positive: a 0 there changes the strides, which are guarded anyway.
        kwargs.update(positive=None if leads else True, do_not_specialize_zero_one=True)
        symbol = super().create_symbol(val, source, *args, **kwargs)
        if symbol.is_Symbol and not self.is_unbacked_symint(symbol):
            self._update_var_to_range(symbol, ValueRanges(0 if leads else 1, int_oo))
            if leads:
                self._batches.add(symbol)
            if val == 1:
                self._ones[symbol] = _ORDINARY_SIZE
        return symbol

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if self.attempt.guards_everything:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        general = kwargs.get("fallback_value")
        if general is not None and _is_asked_by_squeeze(sym_node.expr):
            kwargs["fallback_value"] = general = None
        elif general is None and self._is_about_a_batch_of_one(sym_node.expr):
            general = isinstance(sym_node.expr, sympy.Ne)
        if general is None:
            if self.attempt.assumed_not_one and self._is_broadcast(sym_node):
                self.attempt.misled = True
        elif sym_node.hint is not None:
            if bool(sym_node.hint) == general:
                return general
            if self._at_ordinary_sizes(sym_node.expr) == general:
                self.attempt.assumed_not_one = True
                return general
        return super().evaluate_sym_node(sym_node, *args, **kwargs)

    def _is_about_a_batch_of_one(self, condition: sympy.Basic) -> bool:
        """Attention asks whether its mask has one row before it asks whether the rows match."""
        if not isinstance(condition, sympy.Eq | sympy.Ne) or condition.rhs != 1:
            return False
        frames = (frame for frame, _ in traceback.walk_stack(None))
        askers = (
            frame for frame in frames if "torch/fx/experimental" not in frame.f_code.co_filename
        )
        asker = next(frame for frame in askers if frame.f_globals is not globals())
        known = asker.f_locals  # of Dynamo's run_node, or of an fx.Interpreter
        target = getattr(known.get("node"), "target", known.get("target"))
        return condition.lhs in self._batches and target is _ATTENTION

    def _is_broadcast(self, sym_node: Any) -> bool:
        """Whether this requires a size that is 1 to equal one that is not."""
        if self._suppress_guards_tls():  # PyTorch is only rebuilding a result that it has cached
            return False
        involved = not self._ones.keys().isdisjoint(sym_node.expr.free_symbols)
        return involved and sym_node.hint is False and _is_required(sym_node.expr)

    def _at_ordinary_sizes(self, condition: sympy.Basic) -> Any:
        if self._ones.keys().isdisjoint(condition.free_symbols):
            return None
        return condition.xreplace(self._ones).xreplace(self.backed_var_to_val)


def _is_required(condition: sympy.Basic) -> bool:
    """A comparison with 0 is the program's own question, and never an operator's demand."""
    return any(equality.rhs != 0 for equality in condition.atoms(sympy.Eq))


def _is_asked_by_squeeze(condition: sympy.Basic) -> bool:
    """Squeeze asks in the same way as the others, but there the answer decides a rank."""
    if not isinstance(condition, sympy.Eq | sympy.Ne) or sympy.S.One not in condition.args:
        return False
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in ("__torch_dispatch__", "squeeze"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "squeeze"


def _expanding_ones(broadcast: Callable[..., Any]) -> Callable[..., Any]:
    """An axis of size 1 can be expanded without asking whether the other size is 1 too."""

    def maybe_broadcast(*operands: Any, **options: Any) -> Any:
        common = torch._refs._broadcast_shapes(
            *(x.shape for x in filter(torch.is_tensor, operands))
        )

        def expanded(x: Any) -> Any:
            if not torch.is_tensor(x) or x.dim() != len(common):
                return x
            pairs = zip(x.shape, common, strict=True)
            is_open = any(type(a) is int and a == 1 and type(b) is not int for a, b in pairs)
            return x.expand(common) if is_open else x

        return broadcast(*map(expanded, operands), **options)

    return maybe_broadcast


def _without_guards(select: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel of a convolution is chosen again when it runs."""

    def select_backend(*args: Any, **kwargs: Any) -> Any:
        context = torch._guards.TracingContext.try_get()  # None in any other thread
        shape_env = context and context.fake_mode and context.fake_mode.shape_env
        with shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
            return select(*args, **kwargs)

    return select_backend


def is_misled(graph: torch.fx.Graph) -> bool:
    """Whether the graph that is being handed to the back end is about to be thrown away. Guards
    the copies in it that could be told from views."""
    shape_env = torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    if not isinstance(shape_env, _SmallSizesToo):
        return False
    attempt = shape_env.attempt
    attempt.guards_everything = True
    with enable_python_dispatcher():
        attempt.misled |= any(visible_copies.is_a_view(x) for x, _ in visible_copies.find(graph))
    attempt.guards_everything = False
    return attempt.misled


@contextlib.contextmanager
def _quiet_if_repeated(attempt: _Attempt) -> Iterator[None]:
    """PyTorch logs an operator's failure, though the next attempt may have none."""

    def is_final(_record: logging.LogRecord) -> bool:
        return not attempt.assumed_not_one

    log = logging.getLogger("torch._subclasses.fake_tensor")
    log.addFilter(is_final)
    try:
        yield
    finally:
        log.removeFilter(is_final)


@contextlib.contextmanager
def _settings(attempt: _Attempt) -> Iterator[None]:
    with (
        compile_lock,
        _quiet_if_repeated(attempt),
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(
            capture_scalar_outputs=attempt.captures_data,
            capture_dynamic_output_shape_ops=attempt.captures_data,
            recompile_limit=64,  # past it PyTorch runs the function eagerly
        ),
        patches.applied("torch._dynamo.output_graph:ShapeEnv", lambda _: attempt.shape_env),
        patches.applied("torch._refs:_maybe_broadcast", _expanding_ones),
        patches.applied("torch._C:_select_conv_backend", _without_guards),
        # Of PyTorch's two ways to find a view's strides, this picks the one that does not guard.
        patches.applied(
            "torch._subclasses.fake_impls:_view_has_unbacked_input", lambda _: lambda *_: True
        ),
    ):
        yield


def _needs_a_break_at_data(error: Exception) -> bool:
    """A gradient formula branched on a size, too late for PyTorch to break the graph. Or an
    operator read a tensor as a number, as in `arange(start, end)`, and PyTorch lost the symbol."""
    if isinstance(error, BackendCompilerFailed):
        return isinstance(error.inner_exception, GuardOnDataDependentSymNode)
    return str(error).startswith("PendingUnbackedSymbolNotFound")


class FrameTracer:
    """Wraps the callback that PyTorch makes for a frame with no usable trace. Other calls pay
    nothing for these settings, and other compiled functions never see them."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        self._callback = callback
        # PyTorch follows this chain to find the back end.
        self._torchdynamo_orig_backend = callback._torchdynamo_orig_backend  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._trace(args, kwargs, captures_data=True)
        except (BackendCompilerFailed, InternalTorchDynamoError) as error:
            if not _needs_a_break_at_data(error):
                raise
        return self._trace(args, kwargs, captures_data=False)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], captures_data: bool) -> Any:
        attempt = _Attempt(generalises_ones=True, captures_data=captures_data)
        try:
            with _settings(attempt):
                traced = self._callback(*args, **kwargs)
            if not attempt.misled:
                return traced
        except Exception:
            if not attempt.assumed_not_one:
                raise
        with _settings(_Attempt(generalises_ones=False, captures_data=captures_data)):
            return self._callback(*args, **kwargs)
