"""Random edits of printed schedules. Run it for a long campaign:

python tests/python/random_edits.py --count 5000
"""

import argparse
import contextlib
import functools
import os
import random
import re
from collections import Counter

import torch
from schedule_cases import CASES, defined, inputs_of, replayed

import shapefuse as sf

TARGETS = ("cuda-emulated", "cuda-emulated", "auto")
TYPES = ("serial", "serial", "unroll", "vectorize", "grid_x", "block_x", "block_y", "block_z")
MEMORIES = ("local", "local", "shared", "shared", "global_")
FACTORS = (1, 2, 2, 3, 4, 4, 6, 8, 16, 32, 64)


class Editor:
    """Changes the lines of the last kernel's schedule, with no care for what is legal."""

    def __init__(self, source, chance):
        self.chance, self.made = chance, 0
        first = source.rindex("    k = fd.sched.kernel")
        self.head = source[:first]
        self.lines = [line.split("#")[0].strip() for line in source[first:].splitlines()]

    def source(self):
        return self.head + "".join(f"    {line}\n" for line in self.lines)

    def edit(self):
        edits = (self.number, self.word, self.delete, self.reshape, self.part, self.cache, self.add)
        with contextlib.suppress(IndexError):  # there is no line of that kind
            self.chance.choices(edits, (3, 4, 2, 6, 3, 3, 3))[0]()

    def any_line(self, pattern):
        return self.chance.choice([i for i, x in enumerate(self.lines) if re.search(pattern, x)])

    def any_name(self, letter):
        return self.chance.choice(re.findall(rf"\b{letter}\d+\b", " ".join(self.lines)))

    def fresh(self, letter):
        self.made += 1
        return f"{letter}{1000 + self.made}"

    def substitute(self, pattern, new):
        at = self.any_line(pattern)
        found = self.chance.choice(list(re.finditer(pattern, self.lines[at])))
        self.lines[at] = self.lines[at][: found.start()] + new + self.lines[at][found.end() :]

    def number(self):
        self.substitute(r"(?<=[ =])\d+(?=[,)])", str(self.chance.choice((0, 1, 2, 3, *FACTORS))))

    def word(self):
        kind = self.chance.random()
        if kind < 0.7 and "ParallelType" in self.source():
            self.substitute(r"(?<=ParallelType\.)\w+", self.chance.choice(TYPES))
        elif kind < 0.9 and "MemoryType" in "".join(self.lines):
            self.substitute(r"(?<=MemoryType\.)\w+", self.chance.choice(MEMORIES))
        else:
            self.substitute(r"True|False", self.chance.choice(("True", "False")))

    def delete(self):
        del self.lines[self.any_line(r"^k\.")]

    def loops_at(self, at):
        return re.findall(r"i\d+", self.lines[at])

    def reshaped(self, loops):
        """Returns the lines that make any new loops."""
        chance, lines = self.chance, []
        kind = chance.choice(("move", "move", "split", "divide", "merge", "alias"))
        at, new = chance.randrange(len(loops)), self.fresh("i")
        if kind == "move":
            loops.insert(chance.randrange(len(loops)), loops.pop(at))
            return lines
        if kind == "merge":
            lines.append(f"{new} = k.merge([{', '.join(loops[at : at + 2])}])")
            loops[at : at + 2] = [new]
        elif kind == "alias":
            lines.append(f"{new} = k.alias({loops[at]})")
            loops[at] = new
        else:
            outer = self.fresh("i")
            lines.append(f"{outer}, {new} = k.{kind}({loops[at]}, {chance.choice(FACTORS)})")
            loops[at : at + 1] = [outer, new]
        return [*lines, f"k.parallelize({new}, ParallelType.{chance.choice(TYPES)})"]

    def set_loops(self, stage, loops):
        made = self.reshaped(loops)
        return [*made, f"k.set_loops({stage}, [{', '.join(loops)}])"]

    def reshape(self):
        """The stages that are transformed like this one follow it."""
        at = self.any_line(r"set_loops.*i\d")
        stage = re.search(r"s\d+", self.lines[at])[0]
        self.lines[at : at + 1] = self.set_loops(stage, self.loops_at(at))

    def part(self):
        """One stage goes its own way."""
        loops = self.loops_at(self.any_line(r"set_loops.*i\d"))
        self.lines += self.set_loops(self.any_name("s"), loops)

    def cache(self):
        chance, stage = self.chance, self.fresh("s")
        count = sum("k.dimension(" in line for line in self.lines)
        memory, reference = f"MemoryType.{chance.choice(MEMORIES)}", self.any_name("s")
        self.lines += [
            f"{stage} = k.cache({chance.randint(1, 6)}, {memory}, {list(range(count))})",
            f"k.transform_like({stage}, {reference})",
            f"k.compute_at({stage}, {chance.choice((1, 1, 2, 3, 4, 5))})",
        ]

    def add(self):
        chance, loop, stage = self.chance, self.any_name("i"), self.any_name("s")
        nest = self.loops_at(self.any_line(r"set_loops.*i\d"))
        left = ", ".join(chance.sample(nest, chance.randint(1, min(2, len(nest)))))
        rfactor = f"k.rfactor({stage}, [{left}], MemoryType.{chance.choice(MEMORIES)})"
        self.lines.append(
            chance.choice(
                (
                    *(
                        f"k.{call}({loop})"
                        for call in ("trim", "cluster", "batch", "reverse", "overlap")
                    ),
                    *(f"k.{call}({stage})" for call in ("pipeline", "keep_global", "cache_store")),
                    *(f"k.{call}()" for call in ("fold_softmax", "fold_variance")),
                    *("k.arrange()", rfactor) * 3,
                )
            )
        )


@functools.cache
def automatic(name, device, _target):
    inputs = inputs_of(CASES[name].shapes, device)
    fd = defined(CASES[name].function, inputs)
    return fd, fd.sched.automatic(inputs)


def edited(seed, device):
    """Keeps those of a few edits that are accepted. Refusing one needs no build."""
    chance = random.Random(seed)
    name = chance.choice(list(CASES))
    source = automatic(name, device, os.environ.get("SHAPEFUSE_TARGET"))[1]
    inputs, counts = inputs_of(CASES[name].shapes, device, seed), Counter()
    editor = Editor(source, chance)
    for _ in range(chance.choice((3, 6, 12, 24))):
        before = list(editor.lines)
        for _ in range(chance.choice((1, 1, 2))):
            editor.edit()
        try:
            replayed(CASES[name].function, inputs, editor.source()).fusion.print_kernel(inputs)
            counts["accepted"] += editor.lines != before
        except sf.ScheduleError:
            editor.lines = before
            counts["refused"] += 1
    return name, editor.source(), inputs, counts


def nearby_inputs(shapes, chance, device):
    """Of other sizes, in a new place, for a schedule to take or refuse."""
    sizes = {n for shape in shapes for n in shape if n > 1}
    changes = (0, 0, 1, -1, 3, 4, -4, 8, -16, 32, 100)
    moved = {n: max(n + chance.choice(changes), 4) for n in sorted(sizes)}
    inputs = inputs_of([[moved.get(n, n) for n in shape] for shape in shapes], device)
    starts = (chance.choice((0, 0, 0, 1, 2)) for _ in inputs)
    return [
        torch.cat([x.new_zeros(start), x.flatten()])[start:].view(x.shape)
        for x, start in zip(inputs, starts, strict=True)
    ]


def try_edits(seed, device="cpu"):
    """Counts what became of one seed. Fails on a wrong result, and on any other kind of error."""
    name, source, inputs, counts = edited(seed, device)
    fd, chance = replayed(CASES[name].function, inputs, source), random.Random(seed)
    reference = automatic(name, device, os.environ.get("SHAPEFUSE_TARGET"))[0]
    story = f"seed {seed}, {name}:\n{source}"
    for call in (inputs, *(nearby_inputs(CASES[name].shapes, chance, device) for _ in range(2))):
        try:
            got = fd.manual_execute(call)
        except sf.ScheduleError:
            assert call is not inputs, story
            continue
        torch.testing.assert_close(
            got, reference.execute(call), rtol=1e-2, atol=0, msg=lambda wrong: f"{story}\n{wrong}"
        )
        counts["calls"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--device", default="cpu", help="on the CPU, most seeds are emulated")
    options = parser.parse_args()
    counts = Counter()
    for seed in range(options.first, options.first + options.count):
        os.environ["SHAPEFUSE_TARGET"] = TARGETS[seed % 3] if options.device == "cpu" else "auto"
        try:
            counts += try_edits(seed, options.device)
        except (AssertionError, sf.Error) as error:
            counts["failed"] += 1
            print(f"seed {seed} failed: {error}", flush=True)
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
