"""Operators whose places, or sizes, come from data."""

import math
from collections.abc import Sequence

from shapefuse import _C
from shapefuse._builder import Builder, Number, Operand, Shape, Size, Value
from shapefuse._dtypes import BOOL, FLOAT64, INT64, UINT8, extreme, math_type
from shapefuse._operators.axes import replaced, wrap_axis
from shapefuse._operators.pointwise import copy
from shapefuse._operators.promotion import is_literal
from shapefuse._operators.table import creates, lowers
from shapefuse._operators.views import reshape, select

Subscripts = list[Value | int]

_LARGE_TABLE = 1 << 23  # elements: clearing and rounding it costs more than a few small kernels
_COMBINERS = {
    None: "copy",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}


def broadcast_shape(values: Sequence[Value]) -> list[Size]:
    return values[0].builder.broadcast_shape([x.shape for x in values])


def _may_be_one(builder: Builder, size: Size, other: Size) -> bool:
    """Whether only a call can tell if `size` is stretched to `other`."""
    settled = size == other, size != 1
    return not any(map(builder.proves, settled)) and not builder.holds(size == 1)


def _stretched(x: Value, shape: Shape) -> Value:
    """PyTorch traces index_put without comparing shapes, so any size of x may turn out to be 1."""
    builder = x.builder
    for axis in range(-min(x.rank, len(shape)), 0):
        size, at = x.shape[axis], x.rank + axis
        if _may_be_one(builder, size, shape[axis]):
            builder.check((size == 1) | (size == shape[axis]), "indices and values must broadcast")
            places = builder.iota(shape[axis], -1 - axis) * _C.sym_select(size == 1, 0, 1)
            x = x.gather(replaced(range(x.rank), at, places), replaced(x.shape, at, shape[axis]))
    return x


def _common_shape(indices: Sequence[Value]) -> list[Size]:
    common = broadcast_shape(indices)
    for index in indices:
        for axis in range(-index.rank, 0):
            size = index.shape[axis]
            if not is_literal(size, 1) and _may_be_one(index.builder, common[axis], size):
                common[axis] = _C.sym_select(common[axis] == 1, size, common[axis])
    return common


def _is_mask(index: Value | None) -> bool:
    return index is not None and (index.dtype is BOOL or index.dtype is UINT8)


def _without_masks(x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    """One index, or None, for each axis of x."""
    plain: list[Value | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            plain.append(index)
            continue
        places = index.nonzero()
        for axis, size in enumerate(index.shape):
            reason = "a mask must have the shape of the axes that it indexes"
            x.builder.check(size == x.shape[len(plain)], reason)
            plain.append(select(places, 1, axis))
    return plain + [None] * (x.rank - len(plain))


def _advanced(x: Value, indices: Sequence[Value | None]) -> tuple[Subscripts, Shape]:
    """The subscripts and shape of x[indices]. The indices' axes take the place of the indexed axes
    if those are neighbours, and otherwise come first."""
    plain = _without_masks(x, indices)
    given = {axis: index for axis, index in enumerate(plain) if index is not None}
    whole = [axis for axis in range(x.rank) if axis not in given]
    common = _common_shape(list(given.values()))
    given = {axis: _stretched(index, common) for axis, index in given.items()}
    first = min(given) if max(given) - min(given) < len(given) else 0
    sizes = [x.shape[axis] for axis in whole]
    subscripts: Subscripts = []
    for axis in range(x.rank):
        if axis in given:
            subscripts.append(given[axis].reshape([*given[axis].shape, *[1] * len(sizes[first:])]))
        else:
            place = whole.index(axis)
            subscripts.append(place if place < first else place + len(common))
    return subscripts, [*sizes[:first], *common, *sizes[first:]]


@lowers("index.Tensor", "_unsafe_index")
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    return x.gather(*_advanced(x, indices), wrap=True)


@lowers("index_put", "_unsafe_index_put")
def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    values, mask = values.to(x.dtype), indices[-1]
    one_value = all(is_literal(size, 1) for size in values.shape)
    if one_value and mask is not None and _is_mask(mask) and not any(indices[:-1]):
        # One value under one mask needs no count of the mask's elements.
        trailing = x.rank - (len(indices) - 1) - mask.rank
        chosen, value = mask.to(BOOL).reshape([*mask.shape, *[1] * trailing]), values.reshape([])
        return chosen.select(x + value if accumulate else value, x)
    subscripts, shape = _advanced(x, indices)
    updates = copy(x.builder.full(shape, 0, x.dtype), _stretched(values, shape))
    return x.scatter("add" if accumulate else "copy", subscripts, updates, wrap=True)


@lowers("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    shape = broadcast_shape([x, mask]) or [1]
    return index(x.expand(shape), [mask.expand(shape)])


@lowers("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast_shape([x, mask])
    chosen = _flat(mask.expand(shape))
    places = chosen.select(chosen.to(INT64).scan("add", 0), 0)
    taken = _flat(source).pad([1], [0], 0).gather([places], places.shape)
    return mask.select(taken.reshape(shape), x)


def _flat(x: Value) -> Value:
    return reshape(x, [-1])


def _with_an_axis(x: Value) -> Value:
    return x if x.rank else x.reshape([1])


@lowers("take")
def take(x: Value, places: Value) -> Value:
    return _flat(x).gather([places], places.shape, wrap=True)


@lowers("put")
def put(x: Value, places: Value, source: Value, accumulate: bool = False) -> Value:
    return index_put(_flat(x), [_flat(places)], _flat(source), accumulate).reshape(x.shape)


@lowers("repeat_interleave.Tensor")
def repeated_places(counts: Value, *, output_size: Size = None) -> Value:
    """Each position, as often as its count says: how many runs end at or before each element."""
    builder, counts = counts.builder, counts.to(INT64)
    total = counts.reduce("add", [0])
    if output_size is None:  # a negative count makes this one negative too
        output_size = (counts.reduce("minimum", [0]) < 0).select(-1, total).item()
        builder.check(output_size >= 0, "repeat_interleave takes no negative count")
    ends = builder.full([output_size + 1], 0, INT64)
    ends = ends.scatter("add", [counts.scan("add", 0)], builder.full(counts.shape, 1, INT64))
    return ends.narrow(0, 0, output_size).scan("add", 0)


@lowers("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def replication_pad_backward(grad: Value, x: Value, widths: Shape) -> Value:
    subscripts: Subscripts = list(range(x.rank))
    for trailing, before in enumerate(widths[::2]):
        place = x.builder.iota(grad.shape[-1 - trailing], trailing) - before
        subscripts[-1 - trailing] = place.maximum(0).minimum(x.shape[-1 - trailing] - 1)
    wide = math_type(x.dtype)
    return x.builder.full(x.shape, 0, wide).scatter("add", subscripts, grad.to(wide)).to(x.dtype)


@lowers("embedding")
def embedding(table: Value, ids: Value, *_gradient_options: object) -> Value:
    return table.gather([ids.reshape([*ids.shape, 1]), ids.rank], [*ids.shape, table.shape[1]])


@lowers("embedding_dense_backward")
def embedding_backward(
    grad: Value, ids: Value, rows: Size, padding_row: Size, scale_by_frequency: bool
) -> Value:
    builder, wide = grad.builder, math_type(grad.dtype)
    updates, ids = grad.to(wide), ids.reshape([*ids.shape, 1])
    if scale_by_frequency:
        uses = builder.full([rows], 0, wide).scatter("add", [ids], builder.full(ids.shape, 1, wide))
        updates = updates / uses.gather([ids], ids.shape)
    if not is_literal(padding_row, -1):
        updates = ids.eq(padding_row).select(0, updates)
    width = grad.shape[-1]

    def sums(count: Size, places: Value) -> Value:
        table = builder.full([count, width], 0, wide)
        return table.scatter("add", [places, ids.rank - 1], updates).to(grad.dtype)

    if wide == grad.dtype or not builder.proves(rows * width >= _LARGE_TABLE):
        return sums(rows, ids)
    # Only the rows that are used get wide sums. The others share one more, which stays 0.
    used = builder.full([rows], 0, INT64).scatter("copy", [ids], builder.full(ids.shape, 1, INT64))
    slots = used * used.scan("add", 0)
    compact = sums(_C.sym_min(rows, math.prod(ids.shape)) + 1, slots.gather([ids], ids.shape))
    return embedding(compact, slots)


def _along(x: Value, dim: int, vector: Value) -> tuple[Subscripts, Shape]:
    """The subscripts and shape of x indexed along one axis by a vector."""
    axis, (count,) = wrap_axis(dim, x.rank), _with_an_axis(vector).shape
    places = vector.reshape([count, *[1] * (x.rank - 1 - axis)])
    return replaced(range(x.rank), axis, places), replaced(x.shape, axis, count)


@lowers("index_select")
def index_select(x: Value, dim: int, vector: Value) -> Value:
    picked = _with_an_axis(x).gather(*_along(_with_an_axis(x), dim, vector))
    return picked if x.rank else picked.reshape([])


def _index_update(op: str, x: Value, dim: int, vector: Value, source: Value) -> Value:
    subscripts, shape = _along(_with_an_axis(x), dim, vector)
    updates = source.to(x.dtype).reshape(shape)
    return _with_an_axis(x).scatter(op, subscripts, updates).reshape(x.shape)


@lowers("index_add")
def index_add(x: Value, dim: int, vector: Value, source: Value, *, alpha: Operand = 1) -> Value:
    if not is_literal(alpha, 1):
        source = source * x.builder.constant(alpha, source.dtype)
    return _index_update("add", x, dim, vector, source)


@lowers("index_copy")
def index_copy(x: Value, dim: int, vector: Value, source: Value) -> Value:
    return _index_update("copy", x, dim, vector, source)


@lowers("index_fill")
def index_fill(x: Value, dim: int, vector: Value, fill: Operand) -> Value:
    """Unlike its kin, it counts a negative index from the end."""
    subscripts, shape = _along(_with_an_axis(x), dim, vector)
    updates = x.builder.full(shape, fill, x.dtype)
    return _with_an_axis(x).scatter("copy", subscripts, updates, wrap=True).reshape(x.shape)


def _elementwise(x: Value, dim: int, places: Value) -> Subscripts:
    """The subscripts of gather and scatter, whose other axes may be shorter than those of x."""
    builder = x.builder
    subscripts = [
        axis if builder.proves(size == x.shape[axis]) else builder.iota(size, x.rank - 1 - axis)
        for axis, size in enumerate(places.shape)
    ]
    return replaced(subscripts, wrap_axis(dim, x.rank), places)


def _is_empty(places: Value, x: Value) -> bool:
    """Empty places may have any rank."""
    if max(places.rank, 1) != max(x.rank, 1):
        return x.builder.holds(math.prod(places.shape) == 0)
    return any(is_literal(size, 0) for size in places.shape)


@lowers("gather")
def gather(x: Value, dim: int, places: Value, *, sparse_grad: bool = False) -> Value:
    if _is_empty(places, x):
        return x.builder.full(places.shape, 0, x.dtype)
    x, shaped = _with_an_axis(x), _with_an_axis(places)
    return x.gather(_elementwise(x, dim, shaped), shaped.shape).reshape(places.shape)


@lowers("scatter")
def scatter(
    x: Value, dim: int, places: Value, source: Operand, *, reduce: str | None = None
) -> Value:
    if _is_empty(places, x):
        return x
    shaped, places = _with_an_axis(x), _with_an_axis(places)
    updates = x.builder.constant(source, x.dtype)
    for axis, size in enumerate(places.shape if updates.rank else ()):
        updates = updates.narrow(axis, 0, size)
    subscripts = _elementwise(shaped, dim, places)
    scattered = shaped.scatter(_COMBINERS[reduce], subscripts, updates.expand(places.shape))
    return scattered if x.rank else scattered.reshape([])


@lowers("scatter_add")
def scatter_add(x: Value, dim: int, places: Value, source: Value) -> Value:
    return scatter(x, dim, places, source, reduce="add")


@lowers("scatter_reduce")
def scatter_reduce(
    x: Value, dim: int, places: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    op = _COMBINERS[reduce]
    if not include_self:
        identity = {"add": 0, "mul": 1}.get(op, extreme(x.dtype, highest=op == "minimum"))
        x = scatter(x, dim, places, identity)
    combined = scatter(x, dim, places, source, reduce=reduce)
    if reduce != "mean":
        return combined
    counts = scatter(
        x.builder.full(x.shape, int(include_self), INT64), dim, places, 1, reduce="add"
    )
    return combined.apply("div" if x.dtype.is_float else "floor_div", counts.maximum(1).to(x.dtype))


@lowers("index_reduce")
def index_reduce(
    x: Value, dim: int, vector: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    source = _with_an_axis(source)
    ones = [1] * (source.rank - 1 - wrap_axis(dim, source.rank))
    places = vector.reshape([*_with_an_axis(vector).shape, *ones]).expand(source.shape)
    return scatter_reduce(x, dim, places, source, reduce, include_self=include_self)


@lowers("nonzero")
def nonzero(x: Value) -> Value:
    return x.nonzero() if x.rank else x.reshape([1]).nonzero().narrow(1, 0, 0)


@lowers("_local_scalar_dense")
def item(x: Value) -> Size:
    """An integer becomes a size. A float stays on the device."""
    return Number.of(x.reshape([]).to(FLOAT64)) if x.dtype.is_float else x.item()


@creates("_assert_async")
def assert_true(builder: Builder, x: Value, message: str = "an assertion failed") -> None:
    builder.assert_true(x, message)
