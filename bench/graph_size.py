"""The back end's own time, from an ATen graph to a program, as a model grows.

    python graph_size.py

PyTorch's tracing, and the kernel builds of the first call, are left out. To spare the tracing, one
traced transformer layer is repeated.
"""

import time

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from shapefuse._torch.backend import compile_graph
from shapefuse._torch.decompositions import decompositions


def layer(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    hidden = F.layer_norm(x, scale.shape, scale) @ weight
    heads = hidden.unflatten(-1, (4, -1)).transpose(1, 2)
    low, high = heads.chunk(2, -1)
    heads = heads * 0.5 + torch.cat((-high, low), -1)
    mixed = (heads @ heads.mT * 0.25).softmax(-1) @ heads
    x = x + mixed.transpose(1, 2).flatten(2)
    hidden = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * scale
    return x + (F.silu(hidden @ weight) * hidden) @ weight


def stacked(traced: GraphModule, count: int) -> GraphModule:
    graph = Graph()
    first, *weights = traced.graph.find_nodes(op="placeholder")
    x = graph.node_copy(first)
    layers = [{weight: graph.node_copy(weight) for weight in weights} for _ in range(count)]
    for node in graph.nodes:
        node.target = node.name
    for known in layers:
        x = graph.graph_copy(traced.graph, known | {first: x})
    graph.output([x])
    return GraphModule(traced, graph)


def main() -> None:
    weight, scale = torch.nn.Parameter(torch.ones(64, 64)), torch.nn.Parameter(torch.ones(64))
    with torch.no_grad():
        traced = make_fx(layer, decompositions(), "symbolic")(torch.ones(3, 7, 64), weight, scale)
    for nodes in (500, 5_000, 50_000):
        module = stacked(traced, -(-nodes // (len(traced.graph.nodes) - 2)))
        start = time.process_time()
        compile_graph(module, [], {})
        print(f"{len(module.graph.nodes):6} nodes {time.process_time() - start:7.3f} s")


if __name__ == "__main__":
    main()
