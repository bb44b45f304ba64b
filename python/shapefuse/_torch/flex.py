"""flex_attention, written out so that it becomes generated attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import flex_attention
from torch.fx import GraphModule, Node
from torch.nn.attention.flex_attention import _vmap_for_bhqkv

from shapefuse._torch.precision import widened


class _RoundedGoingBack(torch.autograd.Function):
    """As in eager, the gradient of the products is multiplied in the operands' dtype."""

    @staticmethod
    def forward(context: Any, products: Tensor, dtype: torch.dtype) -> Tensor:
        context.dtype = dtype
        return products.view_as(products)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return widened(gradients[0].to(context.dtype)), None


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    _options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
    *,
    order: tuple[int, ...],
) -> tuple[Tensor, None, None]:
    """As in eager, the mask's function decides alone, and its blocks are not read. `order` has the
    output's axes from the outermost in memory."""
    group = query.shape[1] // key.shape[1]
    key, value = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = _RoundedGoingBack.apply(widened(query) @ widened(key).mT, query.dtype) * scale
    places = [torch.arange(size, device=query.device) for size in scores.shape]
    change = _vmap_for_bhqkv(score_mod, prefix=(0,), suffix=(None,) * len(score_buffers))
    is_seen = _vmap_for_bhqkv(block_mask[-1], prefix=(), suffix=(None,) * len(mask_buffers))
    with TransformGetItemToIndex():
        changed = change(scores, *places, *score_buffers).to(scores.dtype)
        scores = torch.where(is_seen(*places, *mask_buffers), changed, -math.inf)
    output = torch._safe_softmax(scores, -1).to(query.dtype) @ value
    return output.permute(order).contiguous().movedim((0, 1, 2, 3), order), None, None


def _gives_only_an_output(node: Node) -> bool:
    """In the dtype of its operands, which autocast would change, and with no gradient for what its
    functions capture."""
    output = node.meta["example_value"][0]
    dtypes = {x.meta["example_value"].dtype for x in node.args[:3] if isinstance(x, Node)}
    captured = (x.meta.get("example_value") for x in node.all_input_nodes if x not in node.args[:3])
    return (
        not any(getattr(x, "requires_grad", False) for x in captured)
        and dtypes == {output.dtype}
        and all(user.args[1:] == (0,) or not user.users for user in node.users)
    )


def write_out_flex_attention(module: GraphModule) -> None:
    nodes = module.graph.find_nodes(op="call_function", target=flex_attention)
    chosen = list(filter(_gives_only_an_output, nodes))
    for node in chosen:
        node.target = _written_out
        node.update_kwarg("order", node.meta["example_value"][0].dim_order())
    if chosen:
        module.recompile()
