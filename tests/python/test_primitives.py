"""A kernel's primitives: replaying printed schedules, editing them, and writing them afresh."""

import random
import re
from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from random_edits import try_edits  # noqa: E402
from schedule_cases import CASES, centred, defined, inputs_of, replayed, softmax  # noqa: E402

import shapefuse as sf  # noqa: E402
from shapefuse.nvfuser import (  # noqa: E402
    FusionDefinition,
    FusionExecutorCache,
    MemoryType,
    ParallelType,
    SchedulerType,
    ops,
)

emulated = pytest.mark.parametrize("target", ["cuda-emulated"], indirect=True)


def automatic_source(fd, inputs):
    return FusionExecutorCache(fd.fusion).get_cuda_kernel(inputs)


def kernels(fd, inputs):
    return sf.explain(FusionDefinition.manual_execute, fd, inputs).kernels


def printed(name, device):
    case = CASES[name]
    inputs = inputs_of(case.shapes, device)
    return case.function, inputs, defined(case.function, inputs).sched.automatic(inputs)


@pytest.fixture
def two_threads():
    """Which scheduler takes a call depends on the CPU's threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", CASES)
def test_a_printed_schedule_replays_to_the_source_that_runs(name, target, device, two_threads):
    function, inputs, source = printed(name, device)
    if target != "cuda":  # a real chip's size moves the edges between schedulers
        scheduler, *marks = (CASES[name].on_cpu if target == "cpu" else CASES[name].on_gpu).split()
        assert f'k.set_name("{scheduler}")' in source
        assert all(mark in source for mark in marks), source
    fd = replayed(function, inputs, source)
    assert fd.fusion.print_kernel(inputs) == automatic_source(fd, inputs)
    fd.manual_validate(inputs)


@pytest.mark.parametrize("count", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_schedules_replay_at_any_sizes_and_strides(count, target, device):
    chance = random.Random(count)
    sizes = (1, 2, 3, 8, 13, 31, 64, 100, 129, 257, 1024, 3001, 20_000)
    for name in [name for name in CASES if name not in ("scatter", "windows")] * count:
        function, shapes = CASES[name][:2]
        chosen = dict(zip(shapes[0][-2:], chance.sample(sizes, 2), strict=True))
        if len(chosen) > 1 and min(chosen.values()) > 1000:
            continue
        dtype, start = (
            chance.choice((torch.float32, torch.float64, torch.half)),
            chance.randrange(2),
        )
        inputs = [
            torch.empty([chosen.get(n, n) + start for n in shape], dtype=dtype, device=device)[
                (slice(start, None),) * len(shape)
            ]
            for shape in shapes
        ]
        fd = replayed(function, inputs, defined(function, inputs).sched.automatic(inputs))
        assert fd.fusion.print_kernel(inputs) == automatic_source(fd, inputs), (name, chosen)


def test_explain_shows_the_schedule_of_a_compiled_function(target, device):
    x = torch.randn(2, 200003, device=device)
    schedule = sf.explain(sf.jit(lambda x: torch.softmax(x, -1)), x).kernels[0].schedule
    assert schedule.startswith("# inner_persistent\nk = fd.sched.kernel(0)\n")
    assert target == "cpu" or ("k.peel(" in schedule and "k.cluster(" in schedule)


def test_each_kernel_of_a_program_has_a_schedule(target, device):
    def twice(x):
        return ops.cumsum(x - ops.sum(x, [0], keepdim=True), 1)

    inputs = inputs_of([(9, 40)], device)
    source = defined(twice, inputs).sched.automatic(inputs)
    assert "fd.sched.kernel(1)" in source
    fd = replayed(twice, inputs, source)
    assert fd.fusion.print_kernel(inputs) == automatic_source(fd, inputs)
    fd.manual_validate(inputs)


def test_the_kernels_around_a_matmul_have_schedules(target, device):
    def layer(x, weight):
        return ops.relu(ops.matmul(ops.neg(x), weight))

    inputs = inputs_of([(64, 64), (64, 64)], device)
    source = defined(layer, inputs).sched.automatic(inputs)
    assert source.count("fd.sched.kernel(") == 2
    fd = replayed(layer, inputs, source)
    assert fd.manual_execute(inputs)[0].equal((-inputs[0] @ inputs[1]).relu())
    alone = defined(ops.matmul, inputs)
    assert alone.sched.find_compatible_schedulers(alone.fusion, inputs) == [SchedulerType.expr_eval]


def other_calls(device):
    """For the schedule of 33 rows of 64: a call, and why it is not assumed, if it is not."""

    def call(rows, length, start=0, step=1, pitch=None):
        memory, weight = inputs_of([(2 * rows * length + 99,), (length,)], device)
        return [memory[start:].as_strided((rows, length), (pitch or length * step, step)), weight]

    yield call(70, 64), None
    yield call(5, 52, pitch=60), None
    yield call(33, 68), "it needs .*, but n0 is 33, n1 is 68"
    yield call(33, 62), "n1 is 62, which 4 lanes do not divide"
    yield call(33, 64, start=1), "form 0 is not aligned for vectors of 4"
    yield call(33, 64, pitch=66), "form 0 is not aligned"
    yield call(33, 64, step=2), "stride of form 0 along dimension 1 is 2, and not 1"
    yield call(33, 64, step=33, pitch=1), "the axes join|stride of form 0"
    yield call(0, 64), "no elements"


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
def test_a_call_that_breaks_an_assumption_is_scheduled_automatically_or_refused(target, device):
    def define(source, strictly):
        with FusionDefinition() as fd:
            fd.add_output(centred(fd.define_tensor([-1, -1]), fd.define_tensor([-1])))
            exec(source or "def nvfuser_schedule(fd): pass", names)
            names["nvfuser_schedule"](fd)
            if strictly:
                fd.sched.kernel(0).refuse_other_calls()
        return fd

    names = {"ParallelType": ParallelType, "MemoryType": MemoryType}
    source = define(None, False).sched.automatic(inputs_of([(33, 64), (64,)], device))
    lenient, strict = define(source, False), define(source, True)
    for (x, weight), reason in other_calls(device):
        assert lenient.manual_execute([x, weight])[0].equal((x - x.amax(1, keepdim=True)) * weight)
        if not x.numel():
            continue
        variant = kernels(lenient, [x, weight])[0].variant
        if reason is None:
            assert variant.startswith("user ")
            strict.manual_validate([x, weight])
        else:
            assert re.search(f"not by hand, since .*({reason})", variant)
            with pytest.raises(sf.ScheduleError, match=reason):
                strict.manual_execute([x, weight])


def test_a_gpu_schedule_is_left_aside_on_a_cpu(monkeypatch):
    monkeypatch.setenv("SHAPEFUSE_TARGET", "cuda-emulated")
    function, inputs, source = printed("warp rows", "cpu")
    monkeypatch.delenv("SHAPEFUSE_TARGET")
    replayed(function, inputs, source, strictly=False).manual_validate(inputs)
    with pytest.raises(sf.ScheduleError, match="another kind of machine"):
        replayed(function, inputs, source).manual_execute(inputs)


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
def test_a_cluster_is_written_afresh_with_sizes_of_the_extents(target, device):
    inputs = inputs_of([(3, 1000)], device)
    fd = defined(lambda x: ops.sum(x, [1]), inputs)
    k = fd.sched.kernel()
    k.assume_dimensions(outer=1, inner=1, reduces_inner=True)
    rows, total = k.dimension(0), k.reduction(term=2)
    blocks, rest = k.divide(k.dimension(1), "min(ceildiv(n1, 300), 8)")
    steps, threads = k.split(rest, 32)
    k.parallelize(rows, ParallelType.grid_x)
    k.parallelize(threads, ParallelType.block_x)
    k.cluster(blocks)
    k.set_loops(total, [rows, blocks, steps, threads])
    k.transform_like(k.store(0), total)
    for length, grid in ((1000, 12), (7, 3), (5000, 24)):
        (x,) = inputs_of([(3, length)], device)
        assert fd.manual_execute([x])[0].equal(x.sum(1))
        assert kernels(fd, [x])[0].grid == grid


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
def test_a_cached_limit_reports_no_index_beyond_the_edge(target, device):
    inputs = inputs_of([(37, 50), (64,)], device)
    function = CASES["by plane"].function
    source = defined(function, inputs).sched.automatic(inputs)
    for term in range(1, 7):
        cache = f"s9 = k.cache({term}, MemoryType.shared, [0, 1])"
        lines = [cache, "k.transform_like(s9, s0)", "k.compute_at(s9, 1)", "k.arrange()"]
        edited = re.sub(r"    (s1 =|.*\(s1,).*\n", "", source).replace("block_x", "serial")
        edited += "".join(f"    {line}\n" for line in lines)
        replayed(function, inputs, edited).manual_validate(inputs)


@emulated
def test_a_fold_may_leave_its_ragged_lanes_to_an_rfactor(target, device):
    function, inputs, source = printed("streamed rows", device)
    left = ", ".join(re.findall(r"k.parallelize\((i\d+), \w+.(?:block_[xy]|vectorize)", source))
    edited = f"{source}\n    k.rfactor(s1, [{left}], MemoryType.local)\n"
    replayed(function, inputs, edited).manual_validate(inputs)


# A case, what is replaced in its GPU schedule, by what, and the error.
MISTAKES = [
    ("flat", r"(k.split\(i\d+), 128", r"\1, 2048", "2048 threads in a block"),
    ("flat", r"(k.split\(i\d+), 128", r"\1, 0", "the factor must be positive"),
    ("flat", r"(k.split\(i\d+), 128", r'\1, "m + 1"', "unknown symbol 'm'"),
    ("flat", r"set_loops\(s0, \[i\d+, ", "set_loops(s0, [", "do not visit each of its elements"),
    ("flat", "lanes=4", "lanes=3", "lanes are not a power of two"),
    ("flat", "form=1", "form=9", "no such form"),
    ("flat", r"kernel\(0\)", "kernel(1)", "no kernel 1 to schedule"),
    ("flat", r"k.assume_dimensions.*", "pass", "assume_dimensions must come first"),
    ("flat, peeled", "ParallelType.vectorize", "ParallelType.unroll", "since the kernel peels"),
    ("sliding", "ParallelType.unroll", "ParallelType.serial", "the inner half of a split"),
    ("sliding", "MemoryType.local", "MemoryType.shared", "since runs overlap"),
    ("transpose", "MemoryType.shared", "MemoryType.local", "lacks one of its loops"),
    ("scan by warp", "ParallelType.block_x", "ParallelType.block_z", "is a scan"),
    ("block rows", "most_threads=512", "most_threads=64", "and the limit is 64"),
    ("split columns", "MemoryType.global_", "MemoryType.local", "in global memory"),
    ("split rows", r"k.keep_global.*", "pass", "keep that result in global memory"),
    ("staged columns", "ParallelType.unroll", "ParallelType.serial", "has a batched loop"),
    ("peeled columns", "ParallelType.block_z", "ParallelType.serial", "phase"),
    ("wrapped columns", r'(k.split\(i\d+), "[^"]*"', r"\1, 128", "both reduced and kept"),
    ("wrapped stores", r"chained=\[1\]", "chained=[]", "peels a loop other than"),
    ("split rows", r"k.trim\(", "k.reverse(", "has a reversed loop"),
    ("2 x 200003 softmax", r"(k.compute_at\(s\d+), 1", r"\1, 3", "outside the loops|inside a loop"),
]


@emulated
@pytest.mark.parametrize(("name", "old", "new", "message"), MISTAKES)
def test_an_illegal_edit_is_refused(name, old, new, message, target, device):
    function, inputs, source = printed(name, device)
    with pytest.raises(sf.ScheduleError, match=message):
        replayed(function, inputs, re.sub(old, new, source)).fusion.print_kernel(inputs)


def test_wrong_arguments_are_refused_at_the_call():
    inputs = inputs_of([(4, 8)], "cpu")
    fd = defined(softmax, inputs)
    k = fd.sched.kernel()
    loop, store = k.dimension(0), k.store(0)
    for call, error in (
        (lambda: k.split(store, 4), "parameter 1 of split must be a loop"),
        (lambda: fd.sched.kernel(1).trim(loop), "a loop of its kernel"),
        (lambda: k.comment("ends in \\"), "a line of ASCII"),
        (lambda: k.compute_at(store, -1), "cannot read"),
    ):
        with pytest.raises(sf.ScheduleError, match=error):
            call()
    with pytest.raises(TypeError):
        k.fit(loop, 1.5, 2)
    assert fd.sched.user_schedule_ir().count("\n") == 3
    fd.fusion.outputs()[0].split(0, 2)
    with pytest.raises(sf.ScheduleError, match="Schedule the tensors or the kernels"):
        fd.manual_execute(inputs)


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 1000), marks=pytest.mark.slow)])
def test_random_edits_are_refused_or_right(seeds, target, device):
    counts = sum((try_edits(seed, device) for seed in seeds), Counter())
    assert counts["refused"] and counts["accepted"] >= len(seeds)
