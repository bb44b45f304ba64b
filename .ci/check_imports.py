"""Fails if a module of the Python package imports from a higher layer, or is part of a circle.

Imports inside functions and under TYPE_CHECKING count.
"""

import ast
import graphlib
import sys
from pathlib import Path

PACKAGE = "shapefuse"
# Lowest first. A module may import from its own part, and from the layers before its own.
LAYERS = [
    "_C",
    "_arguments _dtypes _hooks _log _padding _stats",
    "_builder _explain _marks _numpy_host _overlap",
    "_operators",
    "_torch _jit.core",
    "_jit.capture",
    "_jit.numpy _jit.torch",
    "_jit kmeans nvfuser",
    "_compile",
    "_bundle _front_ends",
    "__init__",
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer.split()}


def part_of(module):
    while module and module not in DEPTHS:
        module = module.rpartition(".")[0]
    return module


def imports_of(path, package, modules):
    """Modules are named from within the package, whose own is __init__."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else []
            source = ".".join([*above, *filter(None, [node.module])])
            names = [f"{source}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, _, name in (name.partition(".") for name in names):
            if top == PACKAGE:
                yield name if name in modules else name.rpartition(".")[0] or "__init__"


def violations(root):
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted([*root.rglob("*.py"), *root.rglob("*.pyi")])
    }
    graph = {
        module: set(imports_of(path, path.relative_to(root.parent).parts[:-1], paths)) - {module}
        for module, path in paths.items()
    }
    for module, imported in graph.items():
        own = part_of(module)
        if not own:
            yield f"{module} has no place in LAYERS"
            continue
        for other in sorted(imported):
            if part_of(other) != own and DEPTHS.get(part_of(other), -1) >= DEPTHS[own]:
                yield f"{module} may not import {other}"
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
        yield f"a circle: {' -> '.join(circle)}"
        graph[circle[0]].remove(circle[1])


if __name__ == "__main__":
    sys.exit(
        "\n".join(violations(Path(__file__).resolve().parents[1] / "python" / PACKAGE)) or None
    )
