"""The torch.compile back end."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from shapefuse import _C, _stats
from shapefuse._padding import check_options
from shapefuse._torch import artifacts, effects, saved_graphs, wrappers
from shapefuse._torch.boundary import Boxed
from shapefuse._torch.causes import log_trace
from shapefuse._torch.complex_graphs import lower_with_pairs
from shapefuse._torch.corrections import bounds, floats, guards
from shapefuse._torch.corrections.custom_gradients import record_custom_gradients
from shapefuse._torch.corrections.eager_rules import correct_the_tracer, corrected_decompositions
from shapefuse._torch.corrections.extremes import record_extremes
from shapefuse._torch.corrections.scalar_calls import record_scalar_calls
from shapefuse._torch.corrections.stale_notes import refresh_written_tensors
from shapefuse._torch.corrections.substitutes import record_stand_ins, require_corrections
from shapefuse._torch.flex import write_out_flex_attention
from shapefuse._torch.handover import operator_name
from shapefuse._torch.lowering import IS_STATE, GraphLowering
from shapefuse._torch.saved_strides import keeping_saved_strides
from shapefuse._torch.sizes import Untranslatable
from shapefuse._torch.stages import lower_in_stages
from shapefuse._torch.training import subclass_versions
from shapefuse._torch.training.custom_views import lower_keeping_custom_views
from shapefuse._torch.training.grad_mode import lower_keeping_gradients
from shapefuse._torch.training.partition import partition
from shapefuse._torch.training.unused_results import UnusedResults
from shapefuse._torch.writes import lower_with_writes


def compile_graph(
    module: GraphModule,
    _inputs: Sequence[Any],
    options: Mapping[str, Any],
    deterministic: bool = False,
    note_program: Callable[[_C.Program], None] = lambda _: None,
    is_variant: bool = False,
) -> Boxed:
    """Compiles one functional ATen graph: an inference, forward or backward graph, or a variant
    of one that has been counted."""
    _stats.traces["torch.compile"] += not is_variant
    try:
        with unset_fake_temporarily():
            boxed: Any = lower_with_pairs(
                module, lambda real: GraphLowering(real, options, deterministic).compile()
            )
    except Untranslatable:
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.OperatorBase):
                _stats.fallbacks[operator_name(node.target)] += 1
        return make_boxed_func(module.forward)
    note_program(boxed.program)
    return boxed


def _keep_symbols_of_bases(inputs: Sequence[Any]) -> None:
    """If an input is also the base of a later one, PyTorch forgets which symbols it gave it. It
    would make new ones, and fail at the first guard on them."""
    context: Any = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    tracked = getattr(shape_env, "tracked_fakes", None) or []
    first_seen = {id(each.fake): each for each in reversed(tracked)}
    by_source = {each.source: first_seen[id(each.fake)] for each in tracked}
    for x in filter(torch.is_tensor, inputs if tracked else ()):
        held = context.tensor_to_context.get(x)
        if first := by_source.get(getattr(held, "tensor_source", None)):
            context.tensor_to_context[x] = first.symbolic_context


def _backward_outside_autocast() -> Any:
    """That is where PyTorch's manual has it run, though its tracer assumes otherwise."""
    config: Any = torch._functorch.config
    chosen = config.backward_pass_autocast
    return config.patch(backward_pass_autocast="off" if chosen == "same_as_forward" else chosen)


def _traced_metadata() -> Any:
    return getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)


def _through_aot(compiler: Any, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """PyTorch makes the graph functional, and derives its backward."""
    subclasses, unused = set[int](), UnusedResults(compiler)

    def compile_forward(forward: GraphModule, given: Sequence[Any]) -> Boxed:
        state = set(getattr(_traced_metadata(), "static_input_indices", ()))
        for place, node in enumerate(forward.graph.find_nodes(op="placeholder")):
            node.meta[IS_STATE] = place in state or isinstance(given[place], torch.nn.Parameter)
        return unused.compile_forward(forward, given)

    lower = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=unused.compile_backward,
        decompositions=corrected_decompositions(),
        partition_fn=functools.partial(partition, subclasses=subclasses),
        keep_inference_input_mutations=True,
    )
    with unused.watching(), _backward_outside_autocast():
        run = lower(module, inputs)
    traced = _traced_metadata()
    if traced and traced.bw_donated_idxs:  # no kernel writes to them, so a graph may be retained
        traced.bw_donated_idxs.clear()
    if any(getattr(x, "requires_grad", False) for x in inputs) and torch.is_grad_enabled():
        run = keeping_saved_strides(run)
    return subclass_versions.checked(run, subclasses)


def _asks_for_determinism(module: GraphModule) -> bool:
    """The tracer guards on the setting. The backward, which is compiled later, must follow it."""
    changes = module.graph.find_nodes(
        op="call_function", target=torch._C._set_deterministic_algorithms
    )
    return torch.are_deterministic_algorithms_enabled() or any(node.args[0] for node in changes)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    note_program: Callable[[_C.Program], None] = lambda _: None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="shapefuse")` calls with each graph that it captures.

    Inductor's modes are accepted and change nothing: replay is always on, and nothing is timed.
    """
    if mode is not None and mode not in (modes := torch._inductor.list_mode_options()):
        raise _C.ArgumentError(f"mode={mode!r} is unknown. Use one of {', '.join(modes)}.")
    check_options(options or {})
    require_corrections(module)
    log_trace()
    if guards.is_in_forward_mode():
        _stats.fallbacks["forward-mode differentiation"] += 1
        return module.forward
    guards.note_frozen_weights(inputs)
    artifacts.adopt_loaded_kernels()
    bounds.check_traced_call(module, inputs)
    _keep_symbols_of_bases(inputs)
    write_out_flex_attention(module)
    compiler = functools.partial(
        compile_graph,
        options=options or {},
        deterministic=_asks_for_determinism(module),
        note_program=note_program,
    )
    lower = functools.partial(
        lower_with_writes,
        lower=functools.partial(lower_keeping_gradients, functools.partial(_through_aot, compiler)),
        retrace=functools.partial(torch.compile, backend=backend, dynamic=True, options=options),
    )
    with floats.kept_symbolic():
        return lower_in_stages(module, inputs, functools.partial(lower_keeping_custom_views, lower))


wrappers.claim(backend)
bounds.tell_the_tracer()
effects.keep_alive()
floats.start_attributes_constant()
guards.notice_changed_state()
record_custom_gradients()
record_extremes()
record_scalar_calls()
record_stand_ins()
refresh_written_tensors()
correct_the_tracer()
artifacts.save_kernels_too()
saved_graphs.take_part_in_aot_compile()
