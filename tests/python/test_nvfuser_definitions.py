"""FusionDefinition: inputs, outputs, run-time sizes, slices, source, validation and caches."""

import itertools
import math
import random
import threading

import pytest

torch = pytest.importorskip("torch")

from nvfuser_cases import CASES, define, operands, run  # noqa: E402

import shapefuse as sf  # noqa: E402
from shapefuse import nvfuser  # noqa: E402
from shapefuse.nvfuser import DataType, FusionCache, FusionDefinition, ops  # noqa: E402
from shapefuse.nvfuser.pytorch_utils import (  # noqa: E402
    python_scalar_to_nvfuser_dtype,
    retry_on_oom_or_skip_test,
    torch_dtype_to_nvfuser_dtype,
)

assert_close = torch.testing.assert_close
interpreted = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


@pytest.fixture(autouse=True)
def _empty_fusion_cache():
    FusionCache.reset()


def replayed(fd):
    names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), names)
    (function,) = (x for name, x in names.items() if name.startswith("nvfuser_fusion"))
    with FusionDefinition() as again:
        function(again)
    return again


def test_a_norm_runs_at_every_size(target, device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16)
        weight, eps = fd.define_tensor([-1], dtype=DataType.BFloat16), fd.define_scalar()
        mean = fd.ops.sum(x * x, [-1], keepdim=True) / x.size(1)
        scale = fd.ops.broadcast_in_dim(fd.ops.rsqrt(mean + eps), x.shape(), [0, 1])
        fd.add_output(fd.ops.cast(x * scale * weight, DataType.BFloat16))
    for rows, columns in ((4, 64), (1, 64), (0, 64), (9, 72)):
        x, weight = (
            torch.randn(*s, device=device).bfloat16() for s in ((rows, columns), (columns,))
        )
        wanted = torch.nn.functional.rms_norm(x.float(), [columns], weight.float(), 1e-3)
        assert_close(fd.execute([x, weight, 1e-3]), [wanted.bfloat16()])


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "order"),
    [
        ([2, 3, 4], [12, 4, 1], [True, True, True], [2, 1, 0]),
        ([2, 3, 4], [1, 8, 2], [True, True, True], [0, 2, 1]),
        ([2, 3, 4], [40, 8, 2], [False, True, False], [2, 1, 0]),
        ([2, 1, 5, 3], [3, 7, 0, 1], [None, True, None, True], [2, 3, 1, 0]),
        ([], [], [], []),
    ],
)
def test_strides_become_contiguity_and_order(sizes, strides, contiguity, order):
    assert nvfuser.compute_tensor_descriptor(sizes, strides) == (contiguity, order)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"shape": [-2]}, sf.ShapeError),
        ({"shape": [2**63]}, TypeError),
        ({"shape": [2.0]}, TypeError),
        ({"shape": [2], "contiguity": [True, True]}, sf.ShapeError),
        ({"shape": [2], "contiguity": ["yes"]}, TypeError),
        ({"shape": [2, 2], "stride_order": [1, 1]}, sf.ShapeError),
        ({"shape": [2], "is_cpu": True}, sf.DeviceError),
        ({"shape": [2], "dtype": torch.float32}, TypeError),
        ({"shape": [2], "dtype": DataType.Float4_e2m1fn}, sf.Error),
        ({"shape": [2] * 17}, sf.LimitError),
        ({"sizes": [2], "strides": [-1]}, sf.ShapeError),
        ({"sizes": [2], "strides": [1, 1]}, sf.ShapeError),
    ],
    ids=str,
)
def test_a_wrong_declaration_is_refused(arguments, error):
    with pytest.raises(error), FusionDefinition() as fd:
        fd.define_tensor(**arguments)


@interpreted
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.ones(2, 3)], "2 inputs, but 1"),
        ([1.0, 1], "is (the float|a number)|a tensor was expected"),
        ([torch.ones(2, 3), torch.tensor(1)], "scalar"),
        ([torch.ones(2, 3), 1.5], "float"),
        ([torch.ones(2, 3), 1j], "complex"),
        ([torch.ones(2, 3).half(), 1], "float16"),
        ([torch.ones(3), 1], "rank 1"),
        ([torch.ones(2, 4), 1], "size 4 on axis 1"),
        ([torch.ones(3, 2).T, 1], "stride"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_wrong_inputs_are_refused(inputs, message, has_run, target):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1, 3], True) * fd.define_scalar(DataType.Int))
    if has_run:
        fd.execute([torch.ones(2, 3), 1])
    with pytest.raises(sf.Error, match=message):
        fd.execute(inputs)


def test_misuse_is_refused():
    x = torch.ones(2)
    with pytest.raises(NotImplementedError, match="nothing is defined"):
        FusionDefinition().execute([x])
    with FusionDefinition() as fd:
        tensor = fd.from_pytorch(x)
        with pytest.raises(sf.Error, match="is a scalar"):
            fd.add_output(tensor.size(0))
        with pytest.raises(sf.Error, match="negative"):
            fd.add_output(tensor, [-1])
        with pytest.raises(sf.Error, match="not an input"):
            fd.add_output(tensor, tensor + 1)
    with pytest.raises(NotImplementedError, match="no output"):
        fd.execute([x])
    with pytest.raises(sf.Error, match="no definition is open"):
        fd.ops.neg(tensor)
    with pytest.raises(sf.Error, match="is finished"):
        fd.define_scalar()
    with pytest.raises(sf.Error, match="another definition"), FusionDefinition():
        ops.neg(tensor)
    with pytest.raises(sf.Error, match="no option 'hurry'"):
        define(ops.neg, x).execute([x], _enable_options=["hurry"])
    with pytest.raises(sf.DeviceError, match="no device"):
        define(ops.neg, x).execute([x], device=99)
    with pytest.raises(sf.Error, match="mesh"):
        FusionDefinition(use_multidevice_executor=True)


def test_only_computed_axes_broadcast_when_they_are_one(target, device):
    x, y = torch.randn(6, device=device), torch.randn(3, device=device)
    fd = define(lambda a, b, end: ops.slice(a, [0], [end]) + b, x, y, 0)
    for end, other in ((3, y), (1, y), (1, y[:1]), (3, y)):
        assert_close(fd.execute([x, other, end]), [x[:end] + other])
    with pytest.raises(sf.ShapeError):
        fd.execute([x, y, 2])
    with pytest.raises(sf.ShapeError):
        define(ops.add, x, y).execute([x[:1], y])


@interpreted
def test_sizes_come_from_scalars_of_every_kind(target):
    x, y = torch.arange(12.0), torch.ones(4, 3)
    with FusionDefinition() as fd:
        flat, shape = fd.from_pytorch(x), fd.define_vector(2)
        fd.add_output(ops.reshape(flat, shape))
    for shape in ([3, 4], (-1, 2), [12, -1]):
        assert_close(fd.execute([x, shape]), [x.reshape(shape)])

    def by_share(flat, other, share):
        return ops.reshape(flat, [-1, 12 * ops.reciprocal(share)]) + ops.sum(other, [0])

    for share, wanted in ((4.0, x.view(4, 3) + 4), (12.0, x.view(12, 1) + y.sum(0))):
        assert_close(run(by_share, x, y, share), [wanted])
    width = define(lambda t: ops.pad(t, [ops.cast(ops.mul(2.5, 3), DataType.Int), 0]), x)
    assert width.execute([x])[0].shape == (19,)


@interpreted
def test_expanded_axes_are_squeezed_on_request(target):
    x = torch.randn(3, 1).expand(3, 5)
    assert_close(run(lambda t: ops.squeeze(ops.neg(t), [1], True), x), [-x[:, 0]])


def test_outputs_alias_inputs_and_repeat(target, device):
    x = torch.randn(4, 6, device=device)[:, ::2]
    before = x.clone()
    with FusionDefinition() as fd:
        tensor = fd.from_pytorch(x)
        doubled, shifted = tensor * 2, tensor + 1
        fd.add_output(doubled, tensor)
        for output in (shifted, doubled, shifted, tensor):
            fd.add_output(output)
    outputs = fd.validate([x])
    assert_close([x, *outputs], [before * 2, before + 1, before * 2, before + 1, before * 2])
    assert outputs[1].data_ptr() == outputs[3].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("target", ["interpreter", "cpu", "cuda"], indirect=True)
def test_a_rearranged_input_is_returned_as_a_view(target, device):
    def rearranged(t, count):
        wide = ops.broadcast_in_dim(ops.permute(t, [1, 0]), [-1, count, -1], [0, 2])
        return ops.reshape(t, [-1]), wide, ops.reshape(ops.permute(t, [1, 0]), [-1]), ops.set(t)

    for x in torch.randn(2, 3, device=device), torch.randn(0, 3, device=device):
        outputs = run(rearranged, x, 4)
        assert_close(outputs, [x.flatten(), x.T[:, None].expand(-1, 4, -1), x.T.flatten(), x])
        assert [y.data_ptr() == x.data_ptr() for y in outputs] == [
            True,
            True,
            False,
            False,
        ] or not len(x)

    x = torch.ones(2, 3, device=device)
    with FusionDefinition() as fd:
        tensor = fd.from_pytorch(x)
        fd.add_output(ops.reshape(tensor, [6]))
        fd.add_output(tensor + 1, tensor)
    assert (fd.execute([x])[0].sum(), x.sum()) == (6, 12)


@interpreted
def test_complex_scalars_conjugates_and_updates(target):
    z = torch.randn(3, dtype=torch.complex64)
    with FusionDefinition() as fd:
        tensor, scale = fd.from_pytorch(z), fd.define_scalar(DataType.ComplexDouble)
        fd.add_output(tensor * scale + fd.define_scalar(), tensor)
    wanted = z * 2j + 1
    assert fd.execute([z, 2j, 1]) == []
    assert_close(z, wanted)
    with pytest.raises(sf.Error, match="resolve_conj"):
        fd.execute([z.conj(), 2j, 1])
    assert_close(run(ops.imag, z.conj()), [-z.imag])


@interpreted
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_output_takes_its_stride_order(order, target):
    x = torch.randn(2, 3, 4)
    with FusionDefinition() as fd:
        fd.add_output(fd.from_pytorch(x) + 1, order)
    for each in (fd, replayed(fd)):
        (got,) = each.execute([x])
        assert_close(got, x + 1)
        assert nvfuser.compute_tensor_descriptor(got.shape, got.stride()) == ([True] * 3, [*order])


def test_a_cpu_scalar_joins_tensors_anywhere(target, device):
    x, scale = torch.randn(5, device=device), torch.tensor(3.0, dtype=torch.float64)
    assert_close(run(ops.mul, x, scale), [x * 3])


def slicing(kind):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        if kind == "vector":
            start, end = fd.define_vector(2), fd.define_vector(2)
        else:
            start, end = (kind(fd.define_scalar(DataType.Int) for _ in "xy") for _ in range(2))
        fd.add_output(fd.ops.slice(x, start=start, end=end) * 2)
    return fd


@pytest.mark.parametrize("kind", [list, tuple, "vector"])
def test_new_slice_bounds_build_nothing_new(kind, target, device):
    """A class is told by which axes are empty, single or whole, by the window's alignment, and on a
    CPU by the length of rows that share a vector."""
    x, fd, generator = torch.randn(20, 32, device=device), slicing(kind), random.Random(0)
    seen, bounds = set(), set()
    while len(bounds) < 100:
        bounds.add(
            (*(generator.randint(-24, 9) for _ in "xy"), *generator.choices(range(-9, 40), k=2))
        )
    for top, left, bottom, right in bounds:
        window, builds = x[top:bottom, left:right], sf.stats()["builds"]
        assert_close(fd.execute([x, [top, left], (bottom, right)]), [window * 2])
        rows, columns = window.shape
        alignment = (window.storage_offset() % 4 == 0, columns % 4 == 0)
        shared = columns if target == "cpu" and columns in (2, 4, 8) else 0
        kind_of_window = (min(rows, 2), min(columns, 2), columns == 32, alignment, shared)
        assert kind_of_window not in seen or sf.stats()["builds"] == builds
        seen.add(kind_of_window)
    assert len(seen) < 25


@interpreted
def test_slices_mix_kinds_and_take_steps(target):
    x = torch.randn(9, 11)
    with FusionDefinition() as fd:
        tensor, end, step = fd.from_pytorch(x), *fd.define_vector(2)
        start = fd.define_vector([1, tensor.size(1) - 8])
        fd.add_output(ops.slice(tensor, start, (end, 2**63 - 1), [step, 3]))
        fd.add_output(ops.slice(tensor, [0, 2], [99, end], manual_normalization=True))
    for end, step in ((7, 2), (11, 1), (2, 5)):
        assert_close(fd.execute([x, end, step]), [x[1:end:step, 3::3], x[:, 2:end]])
    for end, step in ((7, 0), (12, 1)):
        with pytest.raises(sf.ShapeError):
            fd.execute([x, end, step])


@pytest.mark.parametrize("end", [0, 7], ids=["at the call", "at the run"])
def test_a_failing_definition_leaves_nothing_behind(end, target, device):
    x = torch.randn(6, device=device)

    def sliced(end):
        return run(lambda t: ops.slice(t, [1], [end], manual_normalization=True), x)

    messages = []
    for _ in range(2):
        with pytest.raises(sf.ShapeError) as caught:
            sliced(end)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert FusionCache.get().num_fusions() == 0
    assert_close(sliced(4), [x[1:4]])


@interpreted
def test_the_source_of_every_operator_replays(target):
    for case in CASES:
        inputs = operands(case, case.dtypes[-1])
        fd = define(case.define, *inputs)
        again = replayed(fd)
        assert again.fusion == fd.fusion, case.name
        FusionCache.reset()
        assert_close(again.execute(inputs), fd.execute(inputs), rtol=0, atol=0, equal_nan=True)


@interpreted
def test_constants_replay_exactly(target):
    numbers = [0.1 + 0.2, -0.0, math.inf, math.nan, complex(1 / 3, -math.inf), 2**63 - 1, True]
    with FusionDefinition() as fd:
        for number in numbers:
            fd.add_output(ops.full([], number, python_scalar_to_nvfuser_dtype(number)))
    got = [x.item() for x in replayed(fd).execute([], device="cpu")]
    assert list(map(repr, got)) == list(map(repr, numbers))


@interpreted
def test_a_repro_script_runs(target, capsys):
    inputs = [torch.randn(4, 6)[:, ::2], torch.tensor([3, 1]), 2.0]
    fd = define(lambda x, i, scale: ops.index_select(x, i, 0) * scale, *inputs)
    with pytest.raises(AssertionError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute(inputs, save_repro_inputs=True, print_repro=True)
    assert fd.last_repro_script() == fd.repro_script_for(inputs) == capsys.readouterr().out[:-1]
    names = {}
    exec(fd.last_repro_script(), names)
    assert names["fd"].fusion == fd.fusion
    assert names["inputs"][0].stride() == (6, 2)
    assert "execute" not in fd.repro_script_for()


@interpreted
def test_validation_tells_right_from_wrong(target):
    x = torch.randn(3, 500)
    fd = define(lambda t: ops.sum(t, [1]), x)
    assert_close(fd.validate([x]), fd.validate([x], [x.double().sum(1)]))
    with pytest.raises(sf.Error, match="output 0 differs"):
        fd.validate([x], [x.sum(1) + 0.01])
    with pytest.raises(sf.Error, match="2 references"):
        fd.validate([x], [x, x])


@interpreted
def test_a_subclass_defines_itself_with_operators(target):
    class Legacy(FusionDefinition):
        def definition(self):
            a, b = (self.define_tensor([-1], dtype=DataType.Int) for _ in "ab")
            assert [a, b].index(b) == 1
            self.add_output(abs(-a) / b + (a % b) ** 2 - ((a << 2) ^ (b >> 1) | 1 & a))
            self.add_output((a == b) | (a < 3))

    a, b = torch.tensor([7, 2, 5]), torch.tensor([2, 3, 5])
    fd = Legacy()
    wanted = [a // b + (a % b) ** 2 - ((a << 2) ^ (b >> 1) | 1 & a), (a == b) | (a < 3)]
    assert_close(fd.execute([a, b]), wanted)
    assert f"def nvfuser_fusion_id{fd.id()}(" in repr(fd)
    assert replayed(fd).fusion == fd.fusion


def test_the_graph_can_be_read():
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1, 1]), fd.define_scalar()
        unused, y = ops.exp(x), ops.mul(x, scale)
        fd.add_output(y)
    assert (fd.fusion.inputs(), fd.fusion.outputs()) == ([x, scale], [y])
    assert fd.fusion.vals() == [x, scale, unused, y]
    assert "mul" in fd.fusion.print_math() and "exp" not in fd.fusion.print_math()
    assert (x.ndim, x.dtype(), x.is_tensor(), scale.is_tensor()) == (2, DataType.Float, True, False)


@interpreted
def test_caches_hold_one_entry_for_each_graph(target):
    x, cache = torch.ones(2), nvfuser.LRUCache(2)

    def fec(number):
        return cache.cache_compile(define(lambda t: t + number, x).fusion)

    one, two = fec(1), fec(2)
    assert fec(1) is one and fec(1.0) is not one
    assert fec(1) is one and fec(2) is not two
    assert cache.num_fusions() == 2 and "Hits: 2" in cache.stats()

    @nvfuser.LruFusionCache(max_fusions=4)
    def adding(number):
        return define(lambda t: t + number, x)

    traces = sf.stats()["traces"]
    for number in (1, 2, 1):
        assert_close(adding(number).execute([x]), [x + number])
        assert_close(run(ops.neg, x), [-x])
    assert (adding.num_fusions(), sf.stats()["traces"] - traces) == (2, 3)


@interpreted
def test_threads_define_side_by_side(target):
    x, barrier, results = torch.ones(2), threading.Barrier(2), {}

    def work(number):
        def add(t):
            barrier.wait(timeout=60)
            return ops.add(t, number)

        results[number] = run(add, x)[0].tolist()

    threads = [threading.Thread(target=work, args=[number]) for number in (1, 2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert results == {1: [2, 2], 2: [3, 3]}


def test_the_small_utilities():
    assert "0.2.9" < nvfuser.version() < "0.10"
    assert torch_dtype_to_nvfuser_dtype(torch.int32) is DataType.Int32
    assert torch_dtype_to_nvfuser_dtype(float) is DataType.Double
    assert getattr(nvfuser.MemoryType, "global") is nvfuser.MemoryType.global_
    attempts = []

    @retry_on_oom_or_skip_test
    def greedy():
        attempts.append(1)
        raise torch.OutOfMemoryError

    with pytest.raises(pytest.skip.Exception):
        greedy()
    assert len(attempts) == 2
