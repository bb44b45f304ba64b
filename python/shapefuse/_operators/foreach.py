"""The list forms of operators, which optimisers use."""

from functools import partial
from typing import Any

from shapefuse._builder import Builder, Value
from shapefuse._operators.table import creates, find_lowering
from shapefuse._operators.views import select

_SAME_NAME = """
    add sub mul div pow lerp addcmul addcdiv maximum minimum clamp_min clamp_max neg abs sign sqrt
    rsqrt reciprocal exp expm1 log log1p log2 log10 sin cos tan tanh sigmoid erf erfc floor ceil
    round trunc copy zero
"""
_CLAMPS = {"maximum": "clamp_min", "minimum": "clamp_max"}  # as which eager takes a scalar


def _for_each(name: str, builder: Builder, *args: Any, **kwargs: Any) -> list[Value]:
    lowering = find_lowering(f"aten.{_CLAMPS.get(name, name)}.default")
    assert lowering is not None
    count = next(len(x) for x in args if isinstance(x, list | tuple))

    def nth(x: Any, i: int) -> Any:
        if isinstance(x, Value) and name.startswith("addc") and x.rank:  # a tensor of scalars
            return select(x, 0, i)
        return x[i] if isinstance(x, list | tuple) else x

    return [lowering(builder, *(nth(x, i) for x in args), **kwargs) for i in range(count)]


for _name in _SAME_NAME.split():
    creates(f"_foreach_{_name}")(partial(_for_each, _name))
creates("_foreach_max")(partial(_for_each, "max"))


@creates("_foreach_norm")
def _norms(
    builder: Builder, tensors: list[Value], order: Any = 2, dtype: Any = None
) -> list[Value]:
    return _for_each("linalg_vector_norm", builder, tensors, order, dtype=dtype)
