"""Random schedules on random definitions. Run it for a long campaign:

python tests/python/random_schedules.py --count 5000
"""

import argparse
import math
import os
import random
import re
from collections import Counter

import torch

import shapefuse as sf
from shapefuse.nvfuser import DataType, FusionDefinition, MemoryType, ParallelType, ops
from shapefuse.nvfuser._executable import CPU, Executable
from shapefuse.nvfuser._validation import copy_to_cpu

TARGETS = ("cuda-emulated", "auto")
SIZES = (1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 33, 40, 68)
FACTORS = (1, 2, 2, 3, 4, 4, 5, 8, 32)
THREADS = (ParallelType.block_x, ParallelType.block_y, ParallelType.block_z)
GRIDS = (ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z)
DTYPES = (torch.float32, torch.float32, torch.int32, torch.float64, torch.float16)


class Definition:
    """Its inputs are small integers, so that every order of summing gives the same bits."""

    def __init__(self, fd, chance, device):
        self.fd, self.chance, self.device = fd, chance, device
        self.dtype = chance.choice(DTYPES)
        self.inputs, self.shapes = [], {}
        x = self.input([chance.choice(SIZES) for _ in range(chance.choice((1, 2, 2, 2, 3)))])
        steps = (self.unary, self.binary, self.reduce, self.normalise, self.permute, self.resize)
        for step in chance.choices(steps, (3, 4, 2, 3, 1, 1), k=chance.randint(1, 4)):
            x = step(x) if x.ndim else self.unary(x)
        fd.add_output(x)
        if chance.random() < 0.25:
            fd.add_output(chance.choice(list(self.shapes)))

    def note(self, x, shape):
        self.shapes[x] = list(shape)
        return x

    def input(self, shape):
        generator = torch.Generator().manual_seed(self.chance.getrandbits(32))
        memory = torch.randint(-3, 4, [2 * math.prod(shape) + 1], generator=generator)
        memory = memory.to(self.device, self.dtype)
        layout = self.chance.choices(("dense", "reversed", "shifted", "gapped"), (12, 2, 1, 1))[0]
        flat = memory[layout == "shifted" :: 1 + (layout == "gapped")][: math.prod(shape)]
        x = flat.view(shape)
        if layout == "reversed":
            x = flat.view(shape[::-1]).permute(list(range(len(shape)))[::-1])
        self.inputs.append(x)
        return self.note(self.fd.from_pytorch(x, self.chance.random() < 0.3), shape)

    def unary(self, x):
        function = self.chance.choice((ops.neg, ops.abs, ops.set, lambda t: ops.add(t, 1)))
        return self.note(function(x), self.shapes[x])

    def binary(self, x):
        shape, chance = self.shapes[x], self.chance
        if chance.random() < 0.4:
            other = chance.choice([t for t, its in self.shapes.items() if its == shape])
        else:
            sizes = [1 if chance.random() < 0.2 else size for size in shape]
            other = self.input(sizes[chance.choice((0, 0, 1)) :])
        return self.note(chance.choice((ops.add, ops.sub, ops.maximum))(x, other), shape)

    def _reduction(self, x):
        axes = self.chance.sample(range(x.ndim), self.chance.choice((1, 1, min(2, x.ndim))))
        wide = x if x.dtype() is not DataType.Half else ops.cast(x, DataType.Float)
        reduced = self.chance.choice((ops.sum, ops.sum, ops.max))(wide, axes)
        return axes, self.note(reduced, (n for i, n in enumerate(self.shapes[x]) if i not in axes))

    def reduce(self, x):
        return self._reduction(x)[1]

    def normalise(self, x):
        axes, reduced = self._reduction(x)
        spread = ops.broadcast(reduced, [axis in axes for axis in range(x.ndim)])
        self.note(spread, (1 if i in axes else n for i, n in enumerate(self.shapes[x])))
        return self.note(ops.sub(x, spread), self.shapes[x])

    def permute(self, x):
        order = self.chance.sample(range(x.ndim), x.ndim)
        return self.note(ops.permute(x, order), (self.shapes[x][axis] for axis in order))

    def resize(self, x):
        *outer, last = self.shapes[x]
        kind = self.chance.choice(("pad", "slice", "reshape"))
        if kind == "pad":
            return self.note(ops.pad(x, [1, 2]), [*outer, last + 3])
        if kind == "slice":
            start = [*[0] * len(outer), last // 2]
            return self.note(ops.slice(x, start, self.shapes[x]), [*outer, last - last // 2])
        shape = [*outer, last // 2, 2] if last % 2 == 0 else [math.prod(outer) * last]
        return self.note(ops.reshape(x, shape), shape)


class Schedule:
    """Shapes one tensor and spreads that to the others, as people do; and then changes some."""

    def __init__(self, fd, chance):
        self.last = fd.fusion.outputs()[0]
        self.sched, self.chance, self.binds_threads = fd.sched, chance, False
        self.inputs = fd.fusion.inputs()
        self.repeat(self.cache, 0, 0, 1, 2)
        tensors = self.sched.tensors()
        reductions = [x for x in tensors if self.sched.is_reduction(x)]
        x = chance.choice(reductions if reductions and chance.random() < 0.6 else tensors)
        self.repeat(lambda: self.transform(x), 0, 0, 1, 2, 2, 3)
        if x.get_loop_domain() and chance.random() < 0.35:
            x.split(-1, chance.choice((2, 4, 4, 8)))
            self.repeat(lambda: x.split(-2, chance.choice(FACTORS)), 0, 1)
        if chance.random() < 0.9:
            self.sched.transform_like(x)
        self.repeat(lambda: self.transform(self.any_tensor()), 0, 0, 0, 1)
        self.repeat(lambda: self.parallelize(x), 0, 1, 2, 3, 4)
        if chance.random() < 0.85:
            self.sched.parallelize_like(x)
        self.repeat(self.rfactor, 0, 1, 2)
        self.repeat(self.place, 0, 0, 1, 2)
        self.repeat(lambda: self.inline(x), 0, 1, 1, 2)
        self.repeat(lambda: self.parallelize(self.any_tensor()), 0, 0, 0, 1)

    def repeat(self, action, *counts):
        for _ in range(self.chance.choice(counts)):
            action()

    def any_tensor(self):
        return self.chance.choice(self.sched.tensors())

    def cache(self):
        if self.chance.random() < 0.6:
            self.chance.choice(self.inputs).cache_after()
        else:
            self.any_tensor().cache_before()

    def transform(self, x):
        loops, chance = x.get_loop_domain(), self.chance
        kind = chance.choice(("split", "split", "merge", "reorder")) if len(loops) > 1 else "split"
        if kind == "split" and loops:
            x.split(chance.randrange(len(loops)), chance.choice(FACTORS), chance.random() < 0.85)
        elif kind == "reorder":
            x.reorder(dict([chance.sample(range(len(loops)), 2)]))
        elif kind == "merge":
            a, b = chance.sample(range(len(loops)), 2)
            if loops[a].is_reduction() == loops[b].is_reduction():
                x.merge(*(sorted((a, b)) if chance.random() < 0.8 else (a, b)))

    def parallelize(self, x):
        loops, chance = x.get_loop_domain(), self.chance
        if not loops:
            return
        loop = chance.choice(loops)
        taken = {each.get_parallel_type() for each in loops}
        choices = [
            next((t for t in kinds if t not in taken), kinds[0]) for kinds in (THREADS, GRIDS)
        ]
        choices += chance.sample(THREADS, 1)
        if isinstance(loop.extent(), int):
            choices.append(ParallelType.unroll)
        if str(loops[-1].extent()) in ("2", "4", "8") and ParallelType.vectorize not in taken:
            choices += [ParallelType.vectorize] * 3
        chosen = chance.choice(choices)
        (loops[-1] if chosen is ParallelType.vectorize else loop).parallelize(chosen)
        self.binds_threads |= chosen in THREADS

    def rfactor(self):
        for x in self.chance.sample(self.sched.tensors(), k=len(self.sched.tensors())):
            reduced = [i for i, loop in enumerate(x.get_loop_domain()) if loop.is_reduction()]
            if len(reduced) > 1:
                x.rfactor(self.chance.sample(reduced, self.chance.randrange(1, len(reduced))))
                return

    def place(self):
        x = self.any_tensor()
        if x.get_memory_type() is MemoryType.local:
            x.set_memory_type(self.chance.choice((MemoryType.shared,) * 2 + (MemoryType.global_,)))

    def inline(self, x):
        kind, position = self.chance.random(), self.chance.randint(-1, len(x.get_loop_domain()))
        if kind < 0.4:
            self.sched.inline_most()
        elif kind < 0.7:
            self.sched.inline_at(x, position, best_effort=self.chance.random() < 0.8)
        else:
            position = min(position, len(self.last.get_loop_domain()))
            self.chance.choice(self.inputs).compute_at(self.last, position)


def try_schedule(seed, device="cpu"):
    """Counts what became of one seed. Fails on a wrong result, and on a vague refusal."""
    chance = random.Random(seed)
    try:
        with FusionDefinition() as fd:
            inputs = Definition(fd, chance, device).inputs
            schedule = Schedule(fd, chance)
        outputs = fd.manual_execute(inputs)
    except sf.ScheduleError as error:
        assert re.search(r"\b(tv|reduction)\d", str(error)), f"seed {seed} names no tensor: {error}"
        return Counter(refused=1)
    on_cpu = [copy_to_cpu(x) for x in inputs]
    wanted = Executable(fd.fusion, CPU, on_cpu, on_interpreter=True).run(on_cpu)
    for got, expected in zip(outputs, wanted, strict=True):
        assert got.cpu().equal(expected), f"seed {seed}: {fd!r}\n{fd.sched.user_schedule_ir()}"
    calls = len(fd.fusion.schedule().calls)
    return Counter(accepted=1, primitives=calls, threaded=int(schedule.binds_threads))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument(
        "--device", default="cpu", help="on the CPU, seeds alternate with emulation"
    )
    options = parser.parse_args()
    counts = Counter()
    for seed in range(options.first, options.first + options.count):
        os.environ["SHAPEFUSE_TARGET"] = TARGETS[seed % 2] if options.device == "cpu" else "auto"
        try:
            counts += try_schedule(seed, options.device)
        except (AssertionError, sf.Error) as error:
            counts["failed"] += 1
            print(f"seed {seed} failed: {error}", flush=True)
        if (seed + 1) % 250 == 0:
            print(seed + 1, dict(counts), flush=True)
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
