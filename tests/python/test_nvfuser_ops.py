"""The operators of shapefuse.nvfuser: their values against PyTorch, and their errors."""

import itertools
import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import nvfuser_cases as cases  # noqa: E402
from nvfuser_cases import CASES, LAYOUTS, as_list, define, operands, run  # noqa: E402

import shapefuse as sf  # noqa: E402
from shapefuse.nvfuser import DataType, FusionDefinition, ops  # noqa: E402
from shapefuse.nvfuser._ops import OPERATORS  # noqa: E402

interpreted = pytest.mark.parametrize("target", ["interpreter"], indirect=True)

# Eager rounds a 16-bit sum or product at each step, and Shapefuse only at the end.
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
RANDOM = {"uniform", "normal", "rand_like", "randn_like"}


def assert_close(got, wanted, context=""):
    assert len(got) == len(wanted)
    for x, y in zip(got, wanted, strict=True):
        tolerance = TOLERANCES.get(y.dtype)
        torch.testing.assert_close(
            x, y, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m: f"{context}: {m}"
        )


def check(case, dtype, layout, device):
    inputs = operands(case, dtype, layout, device)
    wanted = as_list(case.reference(*inputs))
    assert_close(run(case.define, *inputs), wanted, f"{dtype}, {layout.__name__}")


def test_every_operator_has_a_case():
    assert {case.name for case in CASES} | RANDOM == set(OPERATORS)


@interpreted
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_over_dtypes_and_layouts(case, target):
    for dtype, layout in itertools.product(case.dtypes, LAYOUTS):
        check(case, dtype, layout, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_compiled_values_over_dtypes_and_layouts(case, target, device):
    for dtype, layout in zip(case.dtypes, itertools.cycle(LAYOUTS)):
        check(case, dtype, layout, device)


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        ("erfcinv nextafter lerp clamp threshold frac isfinite silu", torch.float32),
        ("logical_right_shift gcd pow mod clamp", torch.int32),
        ("mul div abs sqrt sum cat", torch.complex64),
        ("var_mean welford", torch.float64),
        ("take_along_axis pad triu iota matmul", torch.bfloat16),
    ],
    ids=str,
)
def test_compiled_values(names, dtype, target, device):
    """The operators that this front end composes itself, several to a definition."""
    chosen = [next(case for case in CASES if case.name == name) for name in names.split()]
    inputs = [operands(case, dtype, cases.transposed, device) for case in chosen]
    with FusionDefinition() as fd:
        for case, tensors in zip(chosen, inputs, strict=True):
            for result in as_list(case.define(*map(fd.from_pytorch, tensors))):
                fd.add_output(result)
    wanted = [as_list(case.reference(*xs)) for case, xs in zip(chosen, inputs, strict=True)]
    assert_close(fd.execute(inputs), list(itertools.chain(*wanted)))


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 1e-30, 1e20, -1e20, math.inf, -math.inf, math.nan]


# A cast of these to an integer has no defined result.
ON_FLOATS = [
    case
    for case in cases.POINTWISE
    if torch.float32 in case.dtypes and len(case.shapes) <= 2 and case.name != "cast"
]


@interpreted
@pytest.mark.parametrize("case", ON_FLOATS, ids=lambda case: case.name)
def test_special_values(case, target):
    values = torch.tensor(SPECIAL)
    inputs = [values[:, None].repeat(1, len(values)), values][: len(case.shapes)]
    wanted = as_list(case.reference(*inputs))
    if case.name in ("fmod", "remainder"):
        # PyTorch gives NaN where the quotient overflows float32. The remainder is exact in float64.
        wanted = [case.reference(*(x.double() for x in inputs)).float()]
    assert_close(run(case.define, *inputs), wanted)


@interpreted
@pytest.mark.parametrize("name", cases.COMPLEX_FUNCTIONS.split())
def test_complex_functions_near_zero_and_on_their_cuts(name, target):
    parts = torch.tensor([0.0, -0.0, 1e-9, -1e-3, 0.5, -0.5, 2, -2, 30], dtype=torch.float64)
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    z = z[z != 0]
    (got,) = run(getattr(ops, name), z)
    torch.testing.assert_close(got, getattr(torch, name)(z), rtol=1e-7, atol=1e-14)


EDGES = [0.0, 1e-320, 1e-160, 0.5, 1, 2, 4, 710, 1e5, 1e200, 1.7e308, math.inf]
IN_ANNEX_G = "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp log log2 log10 sqrt"


def complex_grid(sizes):
    parts = torch.tensor([*sizes, *(-x for x in sizes), math.nan], dtype=torch.float64)
    return torch.complex(*torch.meshgrid(parts, parts, indexing="ij")).flatten()


def assert_as_in_c(name, z, got):
    """NumPy calls the C library, which leaves some signs open where a part is not finite."""
    z = z.numpy()
    with np.errstate(all="ignore"):
        wanted = getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)(z)
    phase = z.real if name in ("sin", "cos", "tan") else z.imag
    is_periodic = name.removesuffix("h") in ("sin", "cos", "tan", "exp")
    is_open = np.isnan(z) | (~np.isfinite(phase) & is_periodic)
    for ours, theirs in (got.real.numpy(), wanted.real), (got.imag.numpy(), wanted.imag):
        agrees = np.isclose(abs(ours), abs(theirs), rtol=1e-12, atol=1e-307, equal_nan=True)
        agrees &= is_open | np.isnan(theirs) | (np.signbit(ours) == np.signbit(theirs))
        assert agrees.all(), (name, z[~agrees], ours[~agrees], theirs[~agrees])


@interpreted
@pytest.mark.parametrize("name", IN_ANNEX_G.split())
def test_complex_functions_of_special_values(name, target):
    z = complex_grid(EDGES)
    assert_as_in_c(name, z, *run(getattr(ops, name), z))


def test_compiled_complex_functions_of_special_values(target, device):
    z, names = complex_grid(EDGES), ["acosh", "atan", "exp", "sin", "tanh"]
    found = run(lambda x: tuple(getattr(ops, name)(x) for name in names), z.to(device))
    for name, got in zip(names, found, strict=True):
        assert_as_in_c(name, z, got.cpu())


@interpreted
@pytest.mark.parametrize("name", ["mul", "div", "pow"])
def test_complex_arithmetic_on_special_values(name, target):
    z = complex_grid([0.0, 1, 2, math.inf])
    a, b = (x.flatten().numpy() for x in torch.meshgrid(z, z, indexing="ij"))
    if name == "pow":  # NumPy takes zero bases and whole exponents apart from C
        a, b = (x[(a != 0) & (b.imag != 0)] for x in (a, b))
    (got,) = run(getattr(ops, name), torch.tensor(a), torch.tensor(b))
    with np.errstate(all="ignore"):
        wanted = {"mul": np.multiply, "div": np.divide, "pow": np.power}[name](a, b)
    assert_close([got.real, got.imag], [torch.tensor(wanted.real), torch.tensor(wanted.imag)])


@interpreted
def test_max_norm_rescales_the_weight_itself(target):
    ids, table = torch.tensor([[3, 0], [3, 1]]), torch.arange(20.0).reshape(5, 4)

    def twice(embed, ids, table):
        return embed(ids, table, max_norm=9.0), embed(ids + 1, table, max_norm=20.0)

    changed = table.clone()
    wanted = twice(torch.nn.functional.embedding, ids, changed)
    got = run(lambda *xs: twice(ops.embedding_fwd, *xs), ids, table)
    assert_close([*got, table], [*wanted, changed])


ALONG_AN_AXIS = {
    "argsort": (lambda x, i: ops.argsort(x, -1), lambda x, i: x.argsort(-1)),
    "topk": (lambda x, i: ops.topk(x, 1, -1), lambda x, i: tuple(x.topk(1, -1))),
    "cumsum": (lambda x, i: ops.cumsum(x, -1), lambda x, i: x.cumsum(-1)),
    "cumprod": (lambda x, i: ops.cumprod(x, 0), lambda x, i: x.cumprod(0)),
    "cummax": (lambda x, i: ops.cummax(x, 0), lambda x, i: x.cummax(0).values),
    "sum": (lambda x, i: ops.sum(x, [0], True), lambda x, i: x.sum(0, True)),
    "prod": (lambda x, i: ops.prod(x, 0), lambda x, i: x.prod(0)),
    "max": (lambda x, i: ops.max(x, [-1]), lambda x, i: x.amax(-1)),
    "var_mean": (
        lambda x, i: ops.var_mean(x, [-1], 0),
        lambda x, i: torch.var_mean(x, -1, correction=0),
    ),
    "welford": (lambda x, i: ops.welford(x, [-1])[0], lambda x, i: x.mean(-1)),
    "gather": (lambda x, i: ops.gather(x, i, -1), lambda x, i: x.gather(-1, i)),
    "take_along_axis": (lambda x, i: ops.take_along_axis(x, i, -1), lambda x, i: x.gather(-1, i)),
    "scatter": (lambda x, i: ops.scatter(x, i, x + 1, -1), lambda x, i: x.scatter(-1, i, x + 1)),
    "index_select": (
        lambda x, i: ops.index_select(x, ops.sum(i), -1),
        lambda x, i: x.index_select(-1, i.sum()),
    ),
}


@interpreted
@pytest.mark.filterwarnings("ignore:var_mean")
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_rank_zero_and_empty_tensors(name, target):
    ours, theirs = ALONG_AN_AXIS[name]
    for shape in (), (0, 1):
        inputs = torch.full(shape, 2.5), torch.zeros(shape, dtype=torch.int64)
        assert_close(run(ours, *inputs), as_list(theirs(*inputs)), shape)


@interpreted
def test_edges_of_the_composed_functions(target):
    tiny = torch.tensor([1e-300, 1e-30, 1e-5, 9e-4, 2 - 1e-9], dtype=torch.float64)
    torch.testing.assert_close(run(ops.erfcinv, tiny)[0], cases.erfcinv(tiny), rtol=1e-12, atol=0)

    pell = [1, 2]
    while 2 * pell[-1] + pell[-2] < 2**63:
        pell.append(2 * pell[-1] + pell[-2])
    pairs = [
        (pell[-2], pell[-1]),
        (7540113804746346429, 4660046610375530309),
        (-(2**63), 6),
        (0, 0),
    ]
    a, b = torch.tensor(pairs).unbind(1)
    assert run(ops.gcd, a, b)[0].tolist() == [math.gcd(*pair) for pair in pairs]

    bases = torch.tensor([2, 1, -1, -1])
    assert run(ops.pow, bases, torch.tensor([-1, -3, -3, -2]))[0].tolist() == [0, 1, -1, 1]

    x = torch.tensor([0.0, 0.0, 1.0, -1.0])
    towards = torch.tensor([1.0, -1.0, 2.0, 0.0])
    assert run(ops.nextafter, x, towards)[0].equal(x.nextafter(towards))


@interpreted
def test_empty_axes_give_the_identity(target):
    x = torch.zeros(2, 0)
    got = run(lambda t: [getattr(ops, name)(t, [1]) for name in ("sum", "prod", "max", "min")], x)
    assert [each.tolist() for each in got] == [[0, 0], [1, 1], [-math.inf] * 2, [math.inf] * 2]


@interpreted
def test_unsigned_integers_move_and_convert(target):
    x = torch.tensor([-1, 5]).view(torch.uint64)
    moved, converted = run(lambda t: (ops.add(t, 1), ops.cast(t, DataType.Double)), x)
    assert moved.dtype is torch.uint64
    assert (moved.tolist(), converted.tolist()) == ([0, 6], [2.0**64, 5.0])


@pytest.mark.parametrize(
    ("left", "right", "wanted"),
    [
        ("Half", "Half", "Float"),
        ("Half", "BFloat16", "Float"),
        ("Half", "scalar Double", "Float"),
        ("Float", "rank0 Double", "Float"),
        ("rank0 Float", "scalar Double", "Float"),
        ("Int32", "scalar Int", "Int32"),
        ("Int32", "rank0 Int", "Int32"),
        ("Int", "scalar Double", "Double"),
        ("Int", "rank0 Half", "Float"),
        ("Bool", "scalar Int32", "Int32"),
        ("Double", "ComplexFloat", "ComplexDouble"),
        ("Float", "scalar ComplexDouble", "ComplexFloat"),
        ("Int", "scalar ComplexDouble", "ComplexDouble"),
        ("scalar Int", "scalar Float", "Float"),
    ],
)
def test_promotion(left, right, wanted):
    def declare(description):
        *kind, name = description.split()
        if kind == ["scalar"]:
            return fd.define_scalar(DataType[name])
        return fd.define_tensor([] if kind else [-1], dtype=DataType[name])

    with FusionDefinition() as fd:
        a, b = declare(left), declare(right)
        assert ops.add(a, b).dtype() is ops.add(b, a).dtype() is DataType[wanted]


@interpreted
@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "div",
        "mod",
        "remainder",
        "minimum",
        "maximum",
        "eq",
        "lt",
        "ge",
        "logical_and",
        "bitwise_xor",
    ],
)
def test_scalars_compute_as_tensors_do(name, target):
    function = getattr(ops, name)

    def filled(a, b):
        return ops.full([1], function(a, b), DataType.Int)

    at_run_time = define(filled, 0, 0)
    for a, b in itertools.product([-7, 0, 7], [-2, 0, 2]):
        (wanted,) = run(function, torch.tensor([a]), torch.tensor([b]))
        with FusionDefinition() as constant:
            constant.add_output(filled(a, b))
        for got in at_run_time.execute([a, b], device="cpu"), constant.execute([], device="cpu"):
            assert got[0].item() == wanted.item(), (a, b)


def draw(name, dtype=DataType.Float, **state):
    return lambda x: getattr(ops, name)(2.0, 5.0, x.shape(), dtype=dtype, **state)


def test_random_numbers_have_their_distributions(target, device):
    x = torch.empty(200, 200, device=device)
    uniform, normal, like, normal_like = run(
        lambda t: (draw("uniform")(t), draw("normal")(t), ops.rand_like(t), ops.randn_like(t)), x
    )
    for drawn, mean, std in (
        (uniform, 3.5, 3 / 12**0.5),
        (normal, 2, 5),
        (like, 0.5, 12**-0.5),
        (normal_like, 0, 1),
    ):
        assert drawn.mean().item() == pytest.approx(mean, abs=std / 40)
        assert drawn.std().item() == pytest.approx(std, rel=0.02)
    assert 2 <= uniform.min() < 2.01 < 4.99 < uniform.max() <= 5
    together = torch.stack([uniform, normal, like, normal_like]).flatten(1).corrcoef()
    assert (together - torch.eye(4, device=device)).abs().max() < 0.03


@pytest.mark.parametrize("target", ["interpreter", "cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [DataType.Half, DataType.Float, DataType.Double])
@pytest.mark.parametrize("name", ["uniform", "normal"])
def test_random_numbers_follow_their_seed(name, dtype, target, device):
    x = torch.empty(50, device=device)
    stateful = define(draw(name, dtype), x)
    torch.manual_seed(3)
    first, second = stateful.execute([x])[0], stateful.execute([x])[0]
    torch.manual_seed(3)
    assert stateful.validate([x])[0].equal(first)
    assert not first.equal(second)

    seeded = define(lambda t, s, o: draw(name, dtype, rng_seed=s, rng_offset=o)(t), x, 0, 0)
    a, again, b, c = (seeded.execute([x, *state])[0] for state in ((3, 1), (3, 1), (3, 2), (4, 1)))
    assert a.equal(again) and not a.equal(b) and not a.equal(c)
    assert device == "cpu" or a.equal(second)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_each_replay_of_a_cuda_graph_draws_anew(target):
    x = torch.empty(1000, device="cuda")
    fd = define(lambda t: (ops.rand_like(t), draw("uniform")(t)), x)
    fd.execute([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [*fd.execute([x]), *fd.execute([x])]

    def replayed():
        graph.replay()
        return torch.stack(outputs)

    torch.manual_seed(3)
    first, second = replayed(), replayed()
    torch.manual_seed(3)
    assert replayed().equal(first)
    together = torch.cat([first, second]).corrcoef()
    assert (together - torch.eye(8, device="cuda")).abs().max() < 0.2


@interpreted
def test_attention_drops_the_same_weights_both_ways(target):
    q = torch.zeros(1, 1, 6, 6, dtype=torch.float64)
    identity = torch.eye(6, dtype=torch.float64)[None, None]

    def both_ways(q, v):
        output, logsumexp, *state = ops.sdpfa_fwd(q, q, v, dropout_p=0.5)
        return output, ops.sdpfa_bwd(v, q, q, v, output, logsumexp, 0.5, None, None, *state)[2]

    weights, gradient = run(both_ways, q, identity)
    assert weights.mul(3).round().unique().tolist() == [0, 1]
    torch.testing.assert_close(gradient, weights.mT)


@interpreted
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_keeps_running_statistics(training, target):
    x, mean, variance = torch.randn(4, 3, 5), torch.randn(3), torch.rand(3) + 1
    theirs = [mean.clone(), variance.clone()]
    wanted = torch.nn.functional.batch_norm(x, *theirs, training=training, momentum=0.3)
    (got,) = run(
        lambda *ts: ops.batch_norm(ts[0], None, None, *ts[1:], 0.3, 1e-5, training)[0],
        *(x, mean, variance),
    )
    assert_close([got, mean, variance], [wanted, *theirs])


# Each mistake is made on `x`, a Float [3, 4]; `i`, an Int [3, 4]; and `z`, a ComplexFloat [3, 4].
MISTAKES = {
    "add(x, permute(x, [1, 0]))": "must be equal|axis",
    "bitwise_and(x, x)": "bool or integer",
    "bitwise_left_shift(x, 1)": "integer",
    "gcd(x, i)": "integer",
    "mod(x, 2)": "integer",
    "nextafter(i, i)": "Float or Double",
    "lt(z, z)": "real, signed",
    "erf(z)": "real, signed",
    "floor(z)": "real, signed",
    "lt(cast(i, DataType.UInt64), 1)": "real, signed",
    "clamp(z, 0, 1)": "real, signed",
    "threshold(z, 0, 1)": "real, signed",
    "imag(x)": "complex",
    "complex(x, cast(x, DataType.Double))": "the parts are",
    "where(i, x, x)": "not Bool",
    "cast(x, DataType.Null)": "names no type",
    "cast(x, DataType.Float8_e8m0fnu)": "out of Shapefuse's scope",
    "cutlass_nvfp4_grouped_mm(x, x, i)": "out of Shapefuse's scope",
    "nv_block_quantize(x)": "out of Shapefuse's scope",
    "sum(x, [])": "empty",
    "sum(x, [2])": "axis 2 is out of range",
    "prod(x, [0, -2])": "twice",
    "max(x, [0], False, DataType.Double)": "dtype is not accepted",
    "min(z)": "real, signed",
    "var(x, [0], -1)": "correction",
    "var_mean(cast(x, DataType.Half), [0])": "Cast to Float",
    "welford(x, [3])": "out of range",
    "cumsum(x, -3)": "out of range",
    "cummax(z, 0)": "real, signed",
    "batch_norm(x, None, None, None, None, 0.1, 0.1, False)": "running statistics",
    "argsort(x, 2)": "out of range",
    "topk(x, 5)": "must not exceed",
    "size(x, 2)": "out of range",
    "at(shape(x), 2)": "out of range",
    "broadcast(x, [True, False])": "False entries",
    "broadcast_in_dim(x, [3, 4, 5], [0])": "one for each axis",
    "broadcast_in_dim(x, [3, 4], [0, 0])": "twice",
    "broadcast_in_dim(x, [3, 4], [0, 2])": "out of range",
    "expand(x, [6, 4])": "axis 0",
    "expand(x, [4])": "cannot expand",
    "reshape(x, [-1, -1])": "more than one",
    "reshape(x, [5, -1])": "as many",
    "reshape(x, [0, -1])": "not 0",
    "reshape(x, [-2, -6])": "negative",
    "permute(x, [0])": "one for each axis",
    "permute(x, [1, 1])": "twice",
    "squeeze(x, [0])": "not a broadcast axis",
    "squeeze(broadcast_in_dim(x, [2, 3, 4], [1, 2]), [0])": "squeeze_expanded",
    "stride_order(x, [0, 0])": "name each",
    "slice(x, [0], [1, 1])": "one for each axis",
    "slice(x, [-1, 0], [1, 1])": "cannot be negative",
    "slice(x, [2, 0], [1, 1])": "before the start",
    "slice(x, [0, 0], [1, 1], [1, 0])": "1 or more",
    "slice(x, [1, 0], [9, 1], manual_normalization=True)": "must lie in the axis",
    "pad(x, [1])": "pair",
    "pad(x, [1] * 6)": "pair",
    "pad(x, [-3, -3])": "negative",
    "pad(i, [1, 1], 0.5)": "cannot pad",
    "cat([])": "empty",
    "cat([x, i])": "Cast them alike",
    "cat([x, sum(x, [0])])": "ranks",
    "cat([x, permute(x, [1, 0])])": "axis 1",
    "cat([x, x], manual_padding=True)": "result of a pad",
    "triu(sum(x, [0]))": "two axes",
    "index_select(x, i, 0)": "rank 0 or 1",
    "select(x, 3, 0)": "must lie in the axis",
    "gather(x, x, 0)": "integer",
    "gather(x, cat([i, i]), 1)": "no longer",
    "take_along_axis(x, sum(i, [0]), 0)": "rank 2",
    "scatter(x, i, slice(x, [0, 0], [1, 1]), 0)": "the source",
    "index_put_accumulate(x, x, x)": "integer",
    "embedding_fwd(i, sum(x, [0]))": "one row for each",
    "full([-1], 0, DataType.Float)": "negative",
    "iota(3, 0.5)": "the start is",
    "iota(3, 0, 0)": "step is 0",
    "iota(3, float('inf'), 1.0, DataType.Float)": "finite",
    "iota(3, dtype=DataType.Bool)": "integer or float",
    "uniform(0, 1, [2], dtype=DataType.Int)": "float",
    "normal(0, 1, [2], rng_seed=1)": "both or neither",
    "rand_like(i)": "float",
    "randn_like(z)": "float",
    "matmul(x, x)": "equal sizes",
    "matmul(x, z)": "Cast them alike",
    "linear(x, x, x)": "the bias",
    "sdpfa_fwd(x, x, permute(x, [1, 0]))": "equal sizes",
}


def attempt(source, **more):
    with FusionDefinition() as fd:
        kinds = {"x": DataType.Float, "i": DataType.Int, "z": DataType.ComplexFloat}
        tensors = {name: fd.define_tensor([3, 4], dtype=dtype) for name, dtype in kinds.items()}
        eval(source, {**vars(ops), **tensors, "DataType": DataType, **more})


@pytest.mark.parametrize(("source", "message"), MISTAKES.items(), ids=list(MISTAKES))
def test_a_mistake_is_refused_at_the_call(source, message):
    with pytest.raises(sf.Error, match=message):
        attempt(source)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_wrong_kind_of_argument_is_a_type_error(name):
    operator = OPERATORS[name]
    needed = len(operator.signature.parameters) - len(operator.defaults)
    for arguments in (["text"] * needed, [], [1] * 12):
        with pytest.raises(TypeError, match=name) as caught:
            attempt(f"{name}(*arguments)", arguments=arguments)
        assert not isinstance(caught.value, sf.Error)


@interpreted
def test_an_index_out_of_range_is_an_error(target):
    with pytest.raises(sf.OutOfRangeError):
        run(lambda x, i: ops.index_select(x, i, 0), torch.zeros(3), torch.tensor([3]))
