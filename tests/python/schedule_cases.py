"""Definitions and inputs that between them reach every mode of every automatic scheduler."""

from typing import NamedTuple

import torch

from shapefuse.nvfuser import DataType, FusionDefinition, MemoryType, ParallelType, ops


def softmax(x, axis=-1):
    weights = ops.exp(x - ops.max(x, [axis], keepdim=True))
    return weights / ops.sum(weights, [axis], keepdim=True) * 1000


def centred(x, weight):
    return (x - ops.max(x, [-1], keepdim=True)) * weight


def rows_and_columns(x, weight):
    scaled = x * weight
    return scaled - ops.sum(scaled, [1], keepdim=True), ops.sum(x, [0])


def variance(x):
    return ops.var(x, [1], 0)


def scatter(x, index, updates):
    return ops.scatter(x, ops.cast(ops.abs(index), DataType.Int), updates, 1)


def transposed(x, y):
    return y + ops.permute(x, [1, 0])


def gathered_planes(x, index):
    return ops.index_select(x, ops.cast(ops.abs(index), DataType.Int), 1)


def pooled(x):
    padded = ops.pad(x, [1, 0], -9.0)
    taps = [ops.slice(padded, [0, 0, start], [20, 6, start + 15], [1, 1, 2]) for start in range(3)]
    return taps[0] + taps[1] * taps[2]


def differences(x):
    return ops.pad(x, [0, 0, 2, -2], 0.0) - ops.pad(x, [0, 0, 1, -1], 0.0) * x


def best_match(x, y):
    pairs = ops.broadcast(x, [False, True, False]) * ops.broadcast(y, [True, False, False])
    return ops.max(ops.sum(pairs, [2]), [1])


class Case(NamedTuple):
    function: object
    shapes: list
    on_cpu: str  # the scheduler, and then what must be in its schedule
    on_gpu: str


CASES = {
    "flat": Case(lambda x: x * 2 + 1, [(40, 64)], "pointwise prefetch", "pointwise cache"),
    "flat, peeled": Case(lambda x: x * 2, [(33, 77)], "pointwise", "pointwise peel"),
    "by row": Case(ops.add, [(9, 301), (301,)], "pointwise", "pointwise peel"),
    "by phase": Case(ops.add, [(300, 131), (131,)], "pointwise", "pointwise phase=[i"),
    "by plane": Case(gathered_planes, [(40, 50), (64,)], "pointwise", "pointwise unroll"),
    "windows": Case(pooled, [(20, 6, 16)], "pointwise", "pointwise window=2"),
    "sliding": Case(differences, [(37, 40)], "pointwise", "pointwise assume_repeat"),
    "scatter": Case(scatter, [(20, 9), (20, 1), (20, 1)], "pointwise", "pointwise"),
    "transpose": Case(transposed, [(72, 136), (136, 72)], "transpose", "transpose shared"),
    "square tiles": Case(transposed, [(128, 136), (136, 128)], "transpose", "transpose shared"),
    "odd transpose": Case(transposed, [(77, 131), (131, 77)], "transpose", "transpose shared"),
    "flat stores": Case(transposed, [(21, 300), (300, 21)], "transpose", "transpose cache_store"),
    "flat loads": Case(transposed, [(300, 21), (21, 300)], "transpose", "transpose flatten"),
    "scan by warp": Case(lambda x: ops.cumsum(x, 1), [(7, 1100)], "scan", "scan pipeline block_y"),
    "scan by block": Case(lambda x: ops.cumsum(x, 1), [(3, 9001)], "scan", "scan peel"),
    "scan of joined rows": Case(lambda x: ops.cumsum(x, 1), [(70, 37)], "scan", "scan flatten"),
    "scan by thread": Case(lambda x: ops.cumsum(x, 0), [(70, 5)], "scan", "scan pipeline"),
    "narrow rows": Case(
        centred, [(700, 33), (33,)], "rows require", "narrow_rows flatten cache_store"
    ),
    "narrow teams": Case(softmax, [(70, 101)], "rows shared", "narrow_rows set_layout"),
    "warp rows": Case(centred, [(33, 64), (64,)], "rows", "rows fit"),
    "peeled warp rows": Case(centred, [(9, 301), (301,)], "rows", "rows peel fit"),
    "block rows": Case(softmax, [(6, 5000)], "rows rfactor", "rows launch_bounds"),
    "rows and columns": Case(
        rows_and_columns, [(301, 32), (32,)], "rows global_", "rows pipeline global_"
    ),
    "peeled rows and columns": Case(
        rows_and_columns, [(70, 1027), (1027,)], "rows", "rows phase=[i"
    ),
    "cluster rows and columns": Case(
        rows_and_columns, [(6, 8192), (8192,)], "rows", "rows cluster"
    ),
    "staged rows": Case(softmax, [(4, 9001)], "rows", "long_rows fold_softmax shared trim"),
    "2 x 200003 softmax": Case(
        softmax, [(2, 200003)], "rows", "long_rows peel cluster fold_softmax"
    ),
    "streamed rows": Case(variance, [(30, 9001)], "rows", "long_rows fold_variance pipeline"),
    "held columns": Case(lambda x: softmax(x, 0), [(7, 4100)], "columns", "columns fit"),
    "streamed columns": Case(lambda x: ops.sum(x, [0]), [(100, 64)], "columns rfactor", "columns"),
    "staged columns": Case(
        lambda x: softmax(x, 0), [(1000, 24)], "columns", "columns cluster shared batch"
    ),
    "peeled columns": Case(
        lambda x: ops.sum(x, [0]), [(130, 1037)], "split", "columns phase=[i block_z"
    ),
    "wrapped columns": Case(
        lambda x: softmax(x, 1), [(5, 701, 35)], "split", "columns chained=[2] cluster shared"
    ),
    "wrapped stores": Case(
        lambda x: softmax(x, 0), [(9001, 27)], "split", "split chained=[1] reverse"
    ),
    "split columns": Case(
        lambda x: ops.sum(x, [0]), [(3001, 24)], "split global_", "split global_"
    ),
    "split rows": Case(
        softmax, [(1, 1200001)], "split keep_global", "split keep_global trim reverse"
    ),
    "nested": Case(best_match, [(8, 70), (90, 70)], "nested assume_levels shared", "nested cache"),
    "nested, across": Case(best_match, [(3, 3), (9000, 3)], "nested", "nested global_"),
    "nested, shared out": Case(
        best_match, [(3, 40000), (3, 40000)], "nested keep_global", "nested keep_global"
    ),
}


def inputs_of(shapes, device, seed=0):
    """Small integers, whose sums are the same in any order."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-3, 4, shape, generator=generator).float().to(device) for shape in shapes]


def defined(function, inputs):
    with FusionDefinition() as fd:
        results = function(*map(fd.from_pytorch, inputs))
        for result in results if isinstance(results, tuple) else [results]:
            fd.add_output(result)
    return fd


def replayed(function, inputs, source, strictly=True):
    """Unless it refuses other calls, a schedule that was not used would look like one that was."""
    fd, names = defined(function, inputs), {"ParallelType": ParallelType, "MemoryType": MemoryType}
    exec(source, names)
    names["nvfuser_schedule"](fd)
    for line in source.splitlines():
        if strictly and "fd.sched.kernel(" in line:
            fd.sched.kernel(int(line.split("(")[1][:-1])).refuse_other_calls()
    return fd
