"""Schedules that users write: what they run as, and what is refused."""

import random
from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from random_schedules import Definition, try_schedule  # noqa: E402

import shapefuse as sf  # noqa: E402
from shapefuse import nvfuser  # noqa: E402
from shapefuse.nvfuser import (  # noqa: E402
    DataType,
    FusionDefinition,
    FusionExecutorCache,
    MemoryType,
    ParallelType,
    SchedulerType,
    ops,
)

assert_close = torch.testing.assert_close
on_gpus = pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
emulated = pytest.mark.parametrize("target", ["cuda-emulated"], indirect=True)
BLOCKS, THREADS, VECTOR = ParallelType.grid_x, ParallelType.block_x, ParallelType.vectorize


def whole_numbers(*shape, device):
    """Their sums are exact in any order."""
    return torch.randint(-9, 10, shape, device=device).float()


def kernels(fd, *inputs):
    return sf.explain(FusionDefinition.manual_execute, fd, inputs).kernels


def bind(tensor, *types):
    for axis, each in enumerate(types):
        tensor.axis(axis).parallelize(each or ParallelType.serial)


def sum_then_broadcast(by_hand):
    with FusionDefinition() as fd:
        t0, t3 = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        t1 = fd.ops.sum(t0, [1])
        t2 = fd.ops.broadcast(t1, [False, True])
        t4 = t2 + t3
        fd.add_output(t4)
        t1.compute_at(t4, -1)
        for tensor in (t4, t1, *[t2] * by_hand):
            tensor.axis(-1).parallelize(THREADS)
    return fd


def test_a_broadcast_inherits_its_threads(target, device):
    fd = sum_then_broadcast(by_hand=False)
    for rows, width in ((3, 100), (1, 1), (2, 2), (5, 31), (4, 32), (7, 33), (2, 1000), (3, 1024)):
        x, y = (whole_numbers(rows, width, device=device) for _ in "xy")
        assert fd.manual_execute([x, y])[0].equal(x.sum(1, keepdim=True) + y)
        (kernel,) = kernels(fd, x, y)
        assert target == "cpu" or (kernel.grid, kernel.threads) == (1, width)
    for shapes in (((3, 9), (3, 70)), ((3, 70), (3, 9)), ((3, 0), (3, 9)), ((0, 9), (0, 9))):
        x, y = (whole_numbers(*shape, device=device) for shape in shapes)
        assert fd.manual_execute([x, y])[0].equal(x.sum(1, keepdim=True) + y)


@on_gpus
def test_the_inherited_broadcast_has_the_source_of_the_explicit_one(target):
    source = sum_then_broadcast(by_hand=False).fusion.print_kernel()
    assert source == sum_then_broadcast(by_hand=True).fusion.print_kernel()
    assert "tv3 local [serial(tv0_size0), block broadcast on thread x(1) |]" in source
    assert source.count("SF_KERNEL") == 1
    written, read = source.split("sf_barrier();")
    assert "SF_SHARED_MEMORY" in written and "SF_SHARED_MEMORY" in read
    assert "if (" not in read, "every thread writes its element"


def vector_of_four(by_hand, vectorized=True):
    with FusionDefinition() as fd:
        t1 = fd.ops.set(fd.define_tensor([-1, -1], contiguity=True))
        t2 = t1 * 2
        fd.add_output(t2)
        t2.split(1, 4)
        t1.compute_at(t2, -1)
        bind(t2, BLOCKS, THREADS, vectorized and VECTOR)
        if by_hand:
            t1.axis(-1).parallelize(VECTOR)
    return fd


def test_a_producer_inherits_a_vector(target, device):
    fd = vector_of_four(by_hand=False)
    for shape in ((3, 4), (2, 100), (1, 4096), (1, 7)):
        x = whole_numbers(*shape, device=device)
        assert fd.manual_execute([x])[0].equal(x * 2)
        assert "vectors of 4" in kernels(fd, x)[0].variant
    x = torch.ones(2, 8, device=device)
    source = fd.fusion.print_kernel([x])
    assert source == vector_of_four(by_hand=True).fusion.print_kernel([x])
    assert source != vector_of_four(by_hand=False, vectorized=False).fusion.print_kernel([x])
    with pytest.raises(sf.ScheduleError, match=r"axis 2 of tv1 .* reads is misaligned by 1"):
        fd.manual_execute([torch.ones(17, device=device)[1:].view(2, 8)])
    with pytest.raises(sf.ScheduleError, match=r"axis 2 of tv\d .* misaligned by 2"):
        fd.manual_execute([torch.ones(2, 6, device=device)])


def test_a_reduction_takes_threads_then_a_block_then_the_grid(target, device):
    with FusionDefinition() as fd:
        total = ops.sum(fd.define_tensor([-1]), [0])
        fd.add_output(total)
        total.split(0, 64).split(0, 5)
        per_thread, per_block = total.rfactor([1]), total.rfactor([1])
        bind(per_thread, BLOCKS, None, THREADS)
        bind(per_block, BLOCKS, THREADS)
        bind(total, BLOCKS)
    for size in (1, 319, 321, 50_000):
        x = whole_numbers(size, device=device)
        assert fd.manual_execute([x])[0].equal(x.sum())
    assert [kernel.grid for kernel in kernels(fd, x)] == [157, 1]


def test_a_reduction_across_blocks_is_broadcast_to_them(target, device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        y = x - ops.max(x, [1], keepdim=True)
        fd.add_output(y)
        bind(y.split(1, 32), ParallelType.grid_y, BLOCKS, THREADS)
        nvfuser.schedule.transform_like(y)
        nvfuser.schedule.parallelize_like(y)
    x = whole_numbers(3, 100, device=device)
    assert fd.manual_validate([x])[0].equal(x - x.amax(1, keepdim=True))


def transpose(memory):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        y = ops.permute(x, [1, 0])
        fd.add_output(ops.stride_order(y, [1, 0]))
        y, tile = fd.fusion.outputs()[0], x.cache_after()
        tile.set_memory_type(memory)
        y.split(1, 8).split(0, 8).reorder({1: 2})
        fd.sched.transform_like(y)
        bind(y, ParallelType.grid_y, BLOCKS, ParallelType.block_y, THREADS)
        fd.sched.parallelize_like(y)
        bind(tile, ParallelType.grid_y, BLOCKS, THREADS, ParallelType.block_y)
    return fd


def test_threads_exchange_a_tile_through_shared_memory(target, device):
    x = whole_numbers(19, 30, device=device)
    for memory, launches in ((MemoryType.shared, 1), (MemoryType.global_, 2)):
        fd = transpose(memory)
        assert fd.manual_execute([x])[0].equal(x.T)
        assert len(kernels(fd, x)) == launches
    source = transpose(MemoryType.shared).fusion.print_kernel([x])
    assert target == "cpu" or "sf_barrier" in source
    with pytest.raises(sf.ScheduleError, match=r"axis 2 of tv0_cache .* other threads"):
        transpose(MemoryType.local).manual_execute([x])


@on_gpus
def test_a_row_stays_in_registers_between_passes(target, device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 96], contiguity=True)
        y = x - ops.sum(x, [1], keepdim=True)
        fd.add_output(y)
        row = x.cache_after()
        fd.sched.transform_like(y.split(1, 32))
        bind(y, BLOCKS, ParallelType.unroll, THREADS)
        fd.sched.parallelize_like(y)
        fd.sched.inline_most()
    assert (row.get_compute_at_position(), row.get_memory_type()) == (1, MemoryType.local)
    fd.manual_validate([whole_numbers(5, 96, device=device)])
    assert fd.fusion.print_kernel().count("sf_read_f32") == 1


def test_guarded_loads_in_an_unrolled_loop_keep_their_order():
    """GCC 12 vectorised these wrongly."""
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], contiguity=True, dtype=DataType.Half)
        wide = ops.cast(x, DataType.Float)
        total = ops.sum(wide, [0])
        fd.add_output(total)
        fd.sched.transform_like(total.split(0, 2).reorder({1: 0}).split(1, 8).split(1, 1))
        bind(total, None, BLOCKS, None, ParallelType.unroll)
        fd.sched.parallelize_like(total)
        total.rfactor([2])
        total.rfactor([0])
        wide.set_memory_type(MemoryType.shared)
    assert fd.manual_execute([torch.tensor([1, 2, 4, 8]).half()])[0] == 15


def test_an_integer_sum_in_two_lanes_keeps_both():
    """GCC 12 vectorised this wrongly."""
    with FusionDefinition() as fd:
        total = ops.sum(fd.define_tensor([34, 2], contiguity=True, dtype=DataType.Int), [0, 1])
        fd.add_output(total)
        total.rfactor([0])
    assert fd.manual_execute([torch.arange(68).view(34, 2)])[0] == sum(range(68))


def test_a_scheduled_output_updates_its_input(target, device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        y = x + ops.permute(x, [1, 0])
        fd.add_output(y, x)
        bind(y.merge(0, 1).split(0, 8), BLOCKS, THREADS)
    x = whole_numbers(9, 9, device=device)
    wanted = x + x.T
    fd.manual_execute([x])
    assert x.equal(wanted)


# Each is made on t1 = exp(t0), t2 = sum(t1, [1]), t3 = neg(t2), of which t3 is the output.
MISTAKES = {
    "t1.split(2, 4)": "tv1 has no axis 2",
    "t1.axis(-3)": "tv1 has no axis -3",
    "t1.split(0, 0)": "axis 0 of tv1 cannot be split by 0",
    "t1.merge(0, 0)": "axis 0 of tv1 cannot be merged with itself",
    "t2.merge(0, 1)": "axis 0 of tv2 cannot be merged with axis 1",
    "t1.reorder({0: 1, 1: 1})": "axis 1 of tv1 is named twice",
    "bind(t1, THREADS); t1.split(0, 2)": "axis 0 of tv1 is bound to thread x",
    "t1.compute_at(t3, 1); t2.split(0, 2)": "axis 0 of tv2 is shared",
    "t1.compute_at(t2, 1); t2.reorder({0: 1})": "axis 0 of tv2 is shared",
    "sched.inline_most(); t1.cache_after()": "axis 0 of tv1 is inlined",
    "t3.cache_after()": "nothing reads tv3",
    "t0.cache_before()": "tv0 is an input",
    "t0.set_memory_type(MemoryType.shared)": "tv0 is an input",
    "t3.set_memory_type(MemoryType.local)": "tv3 is an output",
    "t2.rfactor([0])": "axis 0 of tv2 is not reduced",
    "t2.rfactor([1])": "tv2, and leave it one",
    "t2.split(1, 2).rfactor([1]).cache_after()": "tv2_partial holds partial results",
    "t3.compute_at(t1, 1)": "tv3 cannot be computed at any axis of tv1",
    "t1.compute_at(t3, 2)": "tv3 has no axis at position 2",
    "sched.inline_at(t2, 2)": "axis 1 of tv2 cannot be inlined: it is reduced",
    "bind(t1, VECTOR)": "axis 0 of tv1 has the extent tv0_size0",
    "bind(t1, ParallelType.unroll)": "axis 0 of tv1 .* needs a constant",
    "bind(t1.split(1, 3), None, None, VECTOR)": "axis 2 of tv1 has the extent 3",
    "bind(t1.split(0, 4), None, VECTOR)": "axis 1 of tv1 is a vector, but axis 2 lies inside",
    "old = t1.axis(0); t1.split(0, 2); old.parallelize(THREADS)": "tv1 has been split or merged",
    "bind(t2, THREADS, THREADS)": "axis 0 and axis 1 of tv2 are both bound to thread x",
    "t2.compute_at(t3, 1); bind(t2, BLOCKS); bind(t3, THREADS)": (
        "axis 0 of tv2 is bound to grid x and axis 0 of tv3 to thread x"
    ),
    "t2.compute_at(t3, 1); bind(t2, None, THREADS); bind(t3, THREADS)": "axis 0 and axis 1 of tv2",
    "bind(t2, BLOCKS)": "axis 0 of tv2 is bound to grid x, but tv3 reads it from other blocks",
    "bind(t1, BLOCKS); t1.set_memory_type(MemoryType.shared)": "axis 0 of tv1 .* other blocks",
    "bind(t2, None, THREADS)": "axis 1 of tv2 is bound to thread x and has the extent 2000",
    "bind(t3, ParallelType.block_z)": "axis 0 of tv3 is bound to thread z and has the extent 70",
    "bind(t3, ParallelType.block_y); bind(t2.split(1, 32), None, None, THREADS)": "32 x 70 x 1",
    "t1.set_memory_type(MemoryType.shared)": "from axis 0 inwards, tv1 takes 560000 bytes",
}


def attempt(source):
    with FusionDefinition() as fd:
        t0 = fd.define_tensor([-1, -1])
        t1 = ops.exp(t0)
        t2 = ops.sum(t1, [1])
        t3 = ops.neg(t2)
        fd.add_output(t3)
        exec(
            source,
            {
                **globals(),
                **vars(nvfuser),
                "t0": t0,
                "t1": t1,
                "t2": t2,
                "t3": t3,
                "sched": fd.sched,
            },
        )
    fd.manual_execute([torch.zeros(70, 2000)])


@emulated
@pytest.mark.parametrize(("source", "message"), MISTAKES.items(), ids=list(MISTAKES))
def test_an_illegal_schedule_names_its_tensor_and_axis(source, message, target):
    with pytest.raises(sf.ScheduleError, match=message):
        attempt(source)


@pytest.mark.parametrize(
    "source",
    [
        "bind(t1, ParallelType.tma)",
        "bind(t1, ParallelType.mma)",
        "bind(t1, ParallelType.mesh_x)",
        "t1.set_memory_type(MemoryType.tensor)",
        "t0.cache_after(LoadStoreOpType.tma)",
    ],
)
def test_what_is_out_of_scope_says_so(source):
    with pytest.raises(sf.Error, match="out of Shapefuse's scope"):
        attempt(source)


def test_scans_and_complex_tensors_are_not_scheduled():
    with FusionDefinition() as fd:
        z = fd.define_tensor([-1], dtype=DataType.ComplexFloat)
        y = ops.cumsum(ops.real(z), 0)
        fd.add_output(y)
        y.split(0, 2)
        with pytest.raises(sf.ScheduleError, match="tv0 has no axes to schedule"):
            z.split(0, 2)
    with pytest.raises(sf.ScheduleError, match="tv2 is computed with a scan"):
        fd.manual_execute([torch.ones(4, dtype=torch.complex64)])


def test_loops_can_be_read_back():
    with FusionDefinition() as fd:
        total = ops.sum(fd.define_tensor([6, 1, -1]), [2])
        fd.add_output(total)
        last = total.axis(-1)
        total.reorder({2: 0}).outer_split(1, 4).merge(3, 2)
        last.parallelize(THREADS)
        with pytest.raises(sf.ScheduleError):
            total.split(0, 2)
    assert str(total) == "tv1[r{tv0_size2} block_x, i{4}, i{2}]"
    assert total.axis(0) == last and last.get_parallel_type() is THREADS
    assert [axis.is_broadcast() for axis in total.get_logical_domain()] == [False, True, False]
    assert str(total) in fd.fusion.print_math()


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_the_two_ways_of_running_do_not_mix(target):
    x = torch.ones(2, 4)
    for first, second in (("execute", "manual_execute"), ("manual_execute", "execute")):
        fd = vector_of_four(by_hand=False)
        getattr(fd, first)([x])
        with pytest.raises(AssertionError, match=f"Use {first}"):
            getattr(fd, second)([x])


@on_gpus
def test_a_subclass_schedules_in_the_older_spelling(target, device):
    class Columns(FusionDefinition):
        def definition(self):
            self.x = self.define_tensor([-1, -1, -1], contiguity=True)
            self.total = self.ops.sum(self.x, [0])
            self.add_output(self.total)

        def schedule(self):
            assert self.sched.find_compatible_schedulers() == [SchedulerType.reduction]
            self.sched.cache_after(self.x)
            local = self.sched.cache_before(self.total)
            self.sched.merge(local, dim=1)
            self.sched.split(local, dim=0, factor=2)
            self.sched.reorder(local, {2: 0})
            self.sched.transform_like(local)
            self.sched.parallelize(local, 0, THREADS)
            self.sched.parallelize_like(self.sched.rfactor(local, dims=[1]))
            self.sched.inline_most()

    fd, x = Columns(), whole_numbers(7, 3, 5, device=device)
    assert fd.validate([x])[0].equal(x.sum(0))
    assert [k.threads for k in sf.explain(FusionDefinition.execute, fd, [x]).kernels] == [15]
    assert fd.execute([x], override_user_schedule=True)[0].equal(x.sum(0))

    class Hasty(Columns):
        def definition(self):
            super().definition()
            self.sched.merge(self.x, 0)

    with pytest.raises(sf.ScheduleError, match="`schedule` method"):
        Hasty().execute([x])


def softmax(x):
    weights = ops.exp(x - ops.max(x, [1], keepdim=True))
    return weights / ops.sum(weights, [1], keepdim=True)


AUTOMATIC = {
    "pointwise": (lambda x: x * 2 + 1, (40, 64)),
    "transpose": (lambda x: ops.stride_order(x + 1, [0, 1]), (128, 192)),
    "reduction": (lambda x: ops.sum(x, [0]), (700, 64)),
    "inner_persistent": (softmax, (6, 1024)),
}


@pytest.mark.parametrize("kind", AUTOMATIC)
def test_an_automatic_schedule_is_printed_edited_and_run(kind, target, device):
    function, shape = AUTOMATIC[kind]
    x = torch.randn(shape, device=device)

    def scheduled(edit):
        with FusionDefinition() as fd:
            fd.add_output(function(fd.from_pytorch(x)))
            source = fd.sched.automatic([x])
            names = {"ParallelType": ParallelType, "MemoryType": MemoryType}
            exec(edit(source), names)
            names["nvfuser_schedule"](fd)
        return fd, source

    fd, source = scheduled(str)
    assert source.splitlines()[1] == f"    # {kind}"
    assert fd.sched.find_compatible_schedulers(fd.fusion, [x]) == [SchedulerType[kind]]
    fd.manual_validate([x])
    with FusionDefinition() as automatic:
        automatic.add_output(function(automatic.from_pytorch(x)))
    theirs = sf.explain(FusionDefinition.execute, automatic, [x]).kernels[0]
    ours = kernels(fd, x)[0]
    assert ours.variant.startswith("user ") and ours.source == theirs.source
    assert automatic.fec.get_scheduled_ir([x]) == source
    assert automatic.fec.is_compiled([x]) and theirs.source == automatic.fec.get_cuda_kernel([x])

    edited, _ = scheduled(lambda text: text.replace("ParallelType.grid_x", "ParallelType.serial"))
    assert kernels(edited, x)[0].grid <= ours.grid
    assert edited.fusion.print_kernel([x]) != fd.fusion.print_kernel([x])
    edited.manual_validate([x])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (ops.neg, ()),
        (lambda t: ops.permute(ops.slice(t, [0, 20], [2, 40]), [1, 0]), (2, 40)),
        (lambda t: ops.max(ops.pad(ops.permute(t * 2, [1, 0]), [1, 2]), [0]), (256, 8)),
    ],
    ids=["scalar", "sliced", "padded"],
)
def test_an_automatic_schedule_allows_tensors_it_leaves_alone(function, shape, target, device):
    x = torch.randn(shape, device=device)
    with FusionDefinition() as fd:
        fd.add_output(function(fd.from_pytorch(x)))
        (kind,) = fd.sched.find_compatible_schedulers(fd.fusion, [x])
        fd.sched.schedule(fd.fusion, kind, [x])
    fd.manual_validate([x])


@emulated
def test_schedulers_say_what_they_take(target):
    x = torch.randn(8, 64)
    with FusionDefinition() as fd:
        fd.add_output(softmax(fd.from_pytorch(x)))
        can, reason = fd.sched.can_schedule(fd.fusion, SchedulerType.pointwise, [x])
        assert not can and "inner_persistent" in reason
        with pytest.raises(sf.ScheduleError, match="cannot schedule"):
            fd.sched.compute_heuristics(fd.fusion, SchedulerType.pointwise, [x])
        chosen = nvfuser.schedule.schedule(fd.fusion, SchedulerType.inner_persistent, [x])
    assert "ParallelType.block_x)" in fd.sched.user_schedule_ir()
    assert_close(fd.manual_execute([x], chosen), [x.softmax(1)])

    for function, wanted in (
        (lambda t: ops.matmul(t, ops.permute(t, [1, 0])), [SchedulerType.expr_eval]),
        (lambda t: ops.neg(ops.matmul(t, ops.permute(t * 2, [1, 0]))), []),
    ):
        with FusionDefinition() as fd:
            fd.add_output(function(fd.from_pytorch(x)))
        assert fd.sched.find_compatible_schedulers(fd.fusion, [x]) == wanted


def check_random_schedules(seeds, device):
    counts = sum((try_schedule(seed, device) for seed in seeds), Counter())
    assert counts["refused"] and counts["accepted"] >= len(seeds) / 2
    assert counts["primitives"] >= 4 * counts["accepted"]
    assert counts["threaded"] >= counts["accepted"] / 3


def test_random_schedules_are_refused_or_right(target, device):
    first = {"cpu": 0, "cuda-emulated": 100, "cuda": 200}[target]
    check_random_schedules(range(first, first + 40), device)


@emulated
def test_a_shared_cache_may_lie_inside_loops_that_it_has_no_part_in(target):
    assert try_schedule(2366)["accepted"]


def test_a_local_array_is_aligned_on_the_stack():
    """With AVX-512, GCC 12 puts this schedule's array askew if it may use the red zone."""
    assert try_schedule(2504)["accepted"]


@pytest.mark.slow
def test_many_random_schedules_are_refused_or_right(target, device):
    check_random_schedules(range(1000, 3500), device)


@pytest.mark.parametrize(
    "seeds",
    [[*range(8), 52, 185], pytest.param(range(8, 300), marks=pytest.mark.slow)],  # 52, 185: slices
    ids=["few", "many"],
)
def test_the_automatic_schedules_of_random_definitions_run(seeds, target, device):
    written = 0
    for seed in seeds:
        with FusionDefinition() as fd:
            inputs = Definition(fd, random.Random(seed), device).inputs
            for kind in fd.sched.find_compatible_schedulers(fd.fusion, inputs):
                written += "split" in fd.sched.schedule(fd.fusion, kind, inputs).calls
                if kind is not SchedulerType.no_op:
                    fd.sched.kernel(0).refuse_other_calls()
        assert fd.fusion.print_kernel(inputs) == FusionExecutorCache(fd.fusion).get_cuda_kernel(
            inputs
        )
        fd.manual_validate(inputs)
    assert written >= len(seeds) / 2
