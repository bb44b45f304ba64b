"""What a lower layer needs of a higher one, which sets it when the package is imported."""

from collections.abc import Callable
from typing import Any

# For a graph that Dynamo has captured: the graph's function, a wrapper of that, and the options.
compile_captured: Callable[[Any, Any, Any], Callable[..., Any]]
