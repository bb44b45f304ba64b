"""Gradients of sf.jit functions, which come from differentiating the graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same
from jit_targets import traced_only, traced_or_on_gpu
from test_jit import small_inputs
from torch import nn
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS

import shapefuse as sf
from shapefuse import _C
from shapefuse._builder import Builder, parameter
from shapefuse._dtypes import FLOAT64
from shapefuse._jit.core.builder import GuardingBuilder
from shapefuse._torch.host import framework

pytestmark = pytest.mark.usefixtures("target")


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    sf.reset_stats()


def leaf(*size, low=-1.0, high=1.0):
    return torch.empty(size, dtype=torch.float64).uniform_(low, high).requires_grad_()


def gradients(fn, args):
    """The results, and each argument's gradient under fixed seeds."""
    args = [
        x.detach().requires_grad_() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
        for x in args
    ]
    results = fn(*args)
    tracked = [y for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.requires_grad]
    seeds = [torch.linspace(-1, 2, y.numel()).to(y).reshape(y.shape) for y in tracked]
    torch.autograd.backward(tracked, seeds)
    return results, [x.grad for x in args if isinstance(x, torch.Tensor)]


def assert_same_gradients(fn, *calls, tolerance=None):
    fast = sf.jit(fn)
    for args in calls:
        assert_same(gradients(fast, args), gradients(fn, args), tolerance, strides=False)


UNARY = """neg abs floor ceil trunc round reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
    sigmoid sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc erfinv lgamma"""
BINARY = "add sub mul div remainder fmod pow maximum minimum atan2 copysign"
ROWS, PLACES = torch.tensor([2, 0, 2, -1]), torch.tensor([[1, 1, 0], [2, 0, 0]])
# By the primitive that each exercises, on two [2, 3] tensors of values from 0.1 to 0.9.
PRIMITIVES = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    "mod": torch.remainder,
    "rem": torch.fmod,
    "floor_div": lambda x, y: torch.div(x, y, rounding_mode="floor") * x,
    "acosh": lambda x, y: torch.acosh(x + 1),
    "lgamma far": lambda x, y: (torch.lgamma(-x - 2), torch.lgamma(y * 40)),
    "copysign negative": lambda x, y: torch.copysign(x - 0.5, y - 0.5),
    "cast": lambda x, y: x * y.long().add(2).double(),
    "select": lambda x, y: torch.where(x > y, x * y, y.exp()),
    "reshape": lambda x, y: x.reshape(3, 2) * y.reshape(-1)[:2],
    "permute": lambda x, y: x[None].permute(2, 0, 1) * 2,
    "expand": lambda x, y: x[:, None, :1].expand(2, 4, 3) * y[0],
    "slice": lambda x, y: (x[1:, ::2] * 2, y[:, 1:] * 3, x.flatten()[1::3] * 4),
    "strided": lambda x, y: (x * y).flatten().unfold(0, 3, 2) * 2,
    "layout": lambda x, y: (x * y).as_strided((2, 2), (1, 2), 1) * 2,
    "pad": lambda x, y: F.pad(x, (2, -1, 0, 1), value=3.0) ** 2,
    "cat": lambda x, y: torch.cat([x, y[:, :2], x], 1) ** 2,
    "gather": lambda x, y: (x[:, ROWS], y.gather(1, PLACES[:, :1]), y[PLACES[0, :2] - 1, 1]),
    "gather one from each row": lambda x, y: (x.gather(1, PLACES[:, :1]), y[:, PLACES[0, 2] - 1]),
    "scatter": lambda x, y: x.scatter(1, PLACES[:, 1:] + torch.tensor([[0], [1]]) * 0, y)[0],
    **{
        f"scatter {how}": lambda x, y, how=how: x.scatter_reduce(1, PLACES, y, how)
        for how in ("sum", "prod", "amax", "amin")
    },
    "reduce": lambda x, y: (x.sum(0), y.sum(), x.prod(1), x.amax(1), y.amin((0, 1))),
    "scan": lambda x, y: (x.cumsum(1), y.cumprod(0)),
    "call": lambda x, y: x.kthvalue(2).values,
    "sort": lambda x, y: x.sort().values,
    "logaddexp": lambda x, y: (x * y).logcumsumexp(1),
    "checked": lambda x, y: F.binary_cross_entropy(x, y),
    "matmul": lambda x, y: x @ y.t(),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], (x * y)[None]),
    "convolution": lambda x, y: F.conv1d(x[None], y[None, :, :2]),
}
NO_GRADIENT = """input scalar constant size iota copy bitcast not and or xor shift_left shift_right
    random_bits eq ne lt le arg_reduce item result attention_backward convolution_backward
    scaled_matmul chebyshev_u hermite_h hermite_he laguerre legendre"""
NOT_IN_FLOAT64 = {"grouped_matmul"}  # test_special_matmuls.py has its gradients


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_every_primitive_is_covered():
    assert set(_C.OPS) - set(PRIMITIVES) - NOT_IN_FLOAT64 == set(NO_GRADIENT.split())


@traced_only
@pytest.mark.parametrize("name", PRIMITIVES)
def test_gradcheck(name):
    inputs = leaf(2, 3, low=0.1, high=0.9), leaf(2, 3, low=0.1, high=0.9)
    assert torch.autograd.gradcheck(sf.jit(PRIMITIVES[name]), inputs)


# No PyTorch operator in the table leads to these.
BUILT = {
    "running maximum": lambda x, fill: x.scan("maximum", 1),
    "running minimum": lambda x, fill: x.scan("minimum", 0),
    "backward slices": lambda x, fill: x.slice(1, -2, None, -1).slice(0, None, None, -2),
    "a pad's fill": lambda x, fill: x.pad([1, -1], [0, 2], fill),
}


@traced_only
@pytest.mark.parametrize("name", BUILT)
def test_gradcheck_of_built_graphs(name):
    def build(builder: Builder):
        x = builder.input(parameter(0), "x", FLOAT64, [3, 4], None)
        fill = builder.input(parameter(1), "fill", FLOAT64, [], None)
        return [x, fill], BUILT[name](x, fill)

    def compiled(builder, count, outputs):
        returns = [builder.capture(None) if y is None else builder.output(y) for y in outputs]
        cpu = framework(torch.device("cpu"))
        return builder.compile_part(builder.whole, builder.sources, cpu, count, returns, {})

    first, second = GuardingBuilder(sf.ShapeEnv()), GuardingBuilder(sf.ShapeEnv())
    forward = compiled(first, 2, [build(first)[1]])
    xs, y = build(second)
    seed = second.input(parameter(2), "seed", FLOAT64, y.shape, None)
    backward = compiled(second, 3, second.gradients([y], [seed], xs))

    class Built(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs = inputs
            return forward(*inputs)[0]

        @staticmethod
        def backward(ctx, gradient):
            return backward(*ctx.inputs, gradient)

    assert torch.autograd.gradcheck(Built.apply, (leaf(3, 4), leaf()))


TIES = torch.tensor([[0.0, 0.0, 0.0, 0.0], [1.0, -1.0, 1.0, 0.0], [2.0, 0.0, 6.0, -100.0]])
AT_KINKS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "abs": torch.abs,
    "clamp": lambda x: (x.clamp(0, 1), x.clamp_min(0), x.clamp_max(x[1])),
    "clamp between": lambda x: (x[::2].clamp(x[0], x[2].abs()), x.clamp(0, 0), x.clamp(x[1, 0])),
    "maximum": lambda x: torch.maximum(x, x[1]),
    "amax": lambda x: (x.amax(1), x.max()),
    "max": lambda x: (x.max(1).values, x.min(0, keepdim=True).values),
    "max_pool": lambda x: F.max_pool2d(x[None], 2, 1),
    "norm": lambda x: (x.norm(dim=1), x.norm(1, dim=1), x.norm(0.5, dim=1), x.std(1)),
    "prod": lambda x: (x.prod(1), x.prod(0), x.cumprod(1), x.cumprod(0)),
    "pow": lambda x: (x**0, x**2, x.abs() ** 2.5),
    "far": lambda x: (F.elu(-x * 2), F.softplus(-x * 2), F.logsigmoid(x), F.silu(x), F.mish(x)),
    "masked softmax": lambda x: x.masked_fill(x > 1, -torch.inf).softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "sort": lambda x: (x.sort(stable=True).values, (x + torch.arange(4) / 9).topk(2).values),
    "losses": lambda x: (F.smooth_l1_loss(x, x[1].expand(3, 4)), F.mse_loss(x, x * 2)),
    "no slope": lambda x: (x.sign(), x.clone().zero_(), torch.ones_like(x), x.norm(0)),
    "filled twice": lambda x: x.index_fill(0, torch.tensor([1, 1]), x[2, 2]),
    "all masked": lambda x: torch.ops.aten._safe_softmax(x.masked_fill(x == 0, -torch.inf), 1),
    "one hot": lambda x: x * F.one_hot(torch.tensor([3, 0, 1]), 4) * F.one_hot(x.argmax(1) * 0 + 3),
    "kron": lambda x: torch.kron(x, x),
    "fixed sizes": lambda x: torch.gradient(x, dim=1)[0],
    "no spread": lambda x: (x[0].std(keepdim=True), *torch.std_mean(x, 1)),
    "no distance": lambda x: torch.cdist(x / 4, x / 4, compute_mode="use_mm_for_euclid_dist"),
    "hard": lambda x: (F.hardsigmoid(x * 3), F.hardswish(x * 3)),
    "fmax": lambda x: (x.fmax(x[1]), x.fmin(x[1])),
    "truncated": lambda x: x.div(x[1], rounding_mode="trunc"),
    "xlogy": lambda x: (x.xlogy(x[1] + 2), torch.special.xlog1py(x, x[1] + 2), x.xlogy(3)),
    "saturated": lambda x: [
        F.binary_cross_entropy((x * 20).sigmoid(), torch.eye(3, 4), weight, reduction=reduction)
        for weight, reduction in ((None, "mean"), (x[1].detach() + 2, "sum"), (None, "none"))
    ],
    "borders": lambda x: [
        F.grid_sample(x[None, None], x.view(1, 2, 3, 2), "bilinear", padding, True)
        for padding in ("border", "reflection")
    ],
    "unrecorded write": lambda x: (y := x - x.detach().mul(99).exp(), y.detach().clamp_(min=-5))[0],
    "padding row": lambda x: F.embedding(torch.tensor([0, 1, 1]), x, padding_idx=1),
}


@traced_only
@pytest.mark.parametrize("name", AT_KINKS)
def test_ties_zeros_and_far_values_match_eager(name):
    assert_same_gradients(AT_KINKS[name], (TIES,))


@traced_only
def test_a_float_argument_as_a_bound_of_clamp_is_a_number():
    assert_same_gradients(lambda x, bound: x.clamp(max=bound), (TIES, 0.0), (TIES, 1.0))
    assert sf.stats()["traces"] == 1


@traced_only
def test_an_empty_batch_leaves_running_statistics_alone():
    norm, eager = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    fast = sf.jit(lambda x: norm(x))
    for rows in (4, 0, 5):
        x = torch.randn(rows, 3)
        assert_same(gradients(fast, [x]), gradients(eager, [x]))
        assert_same((norm.state_dict(), norm.weight.grad), (eager.state_dict(), eager.weight.grad))


@traced_only
def test_a_size_that_only_a_matmul_of_the_backward_pass_has():
    def fn(x, keys):
        return torch.einsum("ij,kj->ik", x, keys.detach())

    assert_same_gradients(fn, (leaf(5, 9), leaf(4, 9)), (leaf(2, 3), leaf(6, 3)))
    assert sf.stats()["traces"] == 1


@traced_or_on_gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_from_one_trace(name, device):
    calls = [small_inputs(name, device, i) for i in (0, 1, 2)]
    widened = [
        [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in c]
        for c in calls
    ]
    assert_same_gradients(WORKLOADS[name].fn, *widened, tolerance=(1e-4, 1e-4))
    assert sf.stats()["traces"] == 1


@pytest.mark.parametrize(("name", "most"), [("add_rms_norm", 2), ("cross_entropy", 1)])
def test_a_backward_pass_is_fused_and_saves_no_large_tensor(name, most, device):
    inputs = small_inputs(name, device, 2)
    assert_same_gradients(WORKLOADS[name].fn, inputs)
    for x in inputs:
        x.requires_grad_(x.is_floating_point())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results = tree_leaves(sf.jit(WORKLOADS[name].fn)(*inputs))
    y, given = results[0], {x.data_ptr() for x in (*inputs, *results)}
    assert all(x.data_ptr() in given or x.numel() <= len(inputs[0]) for x in saved)
    sf.reset_stats()
    y.backward(torch.ones_like(y))
    assert 0 < sf.stats()["launches"] <= most


@traced_only
class TestAutograd:
    def test_detach_and_no_grad_stop_gradients(self):
        def fn(x, y):
            with torch.no_grad():
                scale = y.exp()
            z = x * y
            with torch.no_grad():
                z2 = z + 0
            return x * scale + (x * y).detach() * y + y.data + z2, scale, x > 0, x.shape[0]

        assert_same_gradients(fn, (leaf(3), leaf(3)))
        assert [y.requires_grad for y in sf.jit(fn)(leaf(3), leaf(3))[:3]] == [True, False, False]

    def test_a_view_as_another_dtype_stops_gradients(self):
        def fn(x):
            return (x * 2).view(torch.int64).view(x.dtype) * x

        assert_same_gradients(fn, (leaf(3),))

    def test_updates_of_intermediates(self):
        def fn(x, y):
            z = x * 2
            z[1:] *= y[1:].detach()
            z[0] = y[0]
            with torch.no_grad():
                z.clamp_(max=0.1)
            return z + z.sum()

        assert_same_gradients(fn, (leaf(4), leaf(4)), (leaf(2), leaf(2)))

    def test_an_update_of_an_input_joins_its_history(self):
        def update(z, y):
            z.add_(y.sin())
            return z * y

        def around(inner):
            return lambda x, y: (inner(z := x * 2, y), z)

        args = leaf(3), leaf(3)
        assert_same(gradients(around(sf.jit(update)), args), gradients(around(update), args))
        with pytest.raises(RuntimeError, match="leaf Variable"):
            sf.jit(update)(*args)

    def test_the_backward_pass_sees_a_buffer_as_it_was(self):
        def fn(x, count):
            y = x * count.clone()
            count += 1
            return y

        x, count = leaf(3), torch.full((3,), 2.0, dtype=torch.float64)
        sf.jit(fn)(x, count).sum().backward()
        assert (x.grad.tolist(), count.tolist()) == ([2] * 3, [3] * 3)

    def test_an_input_changed_before_the_backward_pass_is_an_error(self):
        x, y = leaf(3), torch.ones(3)
        result = sf.jit(torch.mul)(x, y)
        y += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()

    @pytest.mark.parametrize(
        "fn",
        [
            lambda x, w: x.clone() @ w,
            lambda x, w: (x - 1).t().contiguous().t() @ w,
            lambda x, w: (x + w[0]).sin(),
            lambda x, w: x.float().square() * w[0],
            lambda x, w: (x * 2).exp() + x.softmax(0) + x.relu() + w,
            lambda x, w: x.as_strided((2, 2), (1, 2)).clone() * w[0, 0],
        ],
    )
    @pytest.mark.parametrize("requires_grad", [False, True])
    def test_an_input_that_eager_does_not_keep_may_be_overwritten(self, fn, requires_grad):
        def reusing(fn):
            def run(x, w):
                given = x.clone() if requires_grad else x.detach().clone()
                y = fn(given, w)
                given.detach().zero_()
                return y

            return run

        args = leaf(3, 3), leaf(3, 3)
        assert_same(
            gradients(reusing(sf.jit(fn)), args), gradients(reusing(fn), args), (1e-6, 1e-6)
        )

    def test_a_result_that_eager_keeps_is_checked(self):
        y = sf.jit(torch.exp)(leaf(3))
        y.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    def test_a_detached_alias_has_a_history_of_its_own(self):
        def fn(x, y):
            z = x * 2
            alias = z.detach()
            alias[1:].mul_(y[1:])
            before = alias * 3
            z[0] = y[0] * 3
            return z * 1, before, alias * 2, alias

        assert_same_gradients(fn, (leaf(3), leaf(3)), (leaf(5), leaf(5)))

    @pytest.mark.parametrize("used", [(0,), (1,), (0, 1), (1, 2)])
    def test_a_result_that_is_not_used_adds_nothing(self, used):
        def fn(x, w):
            y = x * 2
            return y, (y.sqrt() @ w).sum(0).log(), w.exp()

        def found(fn):
            leaves = torch.zeros(3, 3, requires_grad=True), torch.ones(3, 3, requires_grad=True)
            results = fn(*leaves)
            return torch.autograd.grad(
                sum(results[i].sum() for i in used), leaves, allow_unused=True
            )

        assert_same(found(sf.jit(fn)), found(fn), strides=False)

    def test_requires_grad_and_grad_mode_are_guarded(self):
        fast, x = sf.jit(torch.sin), leaf(3)
        for _ in range(2):
            assert not fast(x.detach()).requires_grad
            assert fast(x).requires_grad
            with torch.no_grad():
                assert not fast(x).requires_grad
            with torch.inference_mode():
                assert_same(fast(x), x.sin())

    def test_sizes_and_numbers_reach_the_backward_pass(self):
        def fn(x, start, scale):
            kept = x[start:]
            return kept[kept > 0].exp() * scale, x.mean()

        assert_same_gradients(fn, (leaf(9), 2, 0.5), (leaf(4), -1, 3.0), (leaf(3), 7, 1.0))
        assert sf.stats()["traces"] == 1

    def test_dropout_draws_the_same_mask_again(self):
        x = leaf(200, low=1, high=2)
        y = sf.jit(lambda x: F.dropout(x, 0.25))(x)
        y.sum().backward()
        assert_same(x.grad, (y != 0).double() / 0.75, tolerance=(1e-6, 0))

    def test_an_optimiser_step_on_leaves(self):
        @sf.jit
        @torch.no_grad()
        def step(weights, grads, rate):
            torch._foreach_add_(weights, grads, alpha=-rate)

        weight, grad = leaf(3), torch.ones(3, dtype=torch.float64)
        expected = weight.detach() - 0.75
        step([weight], [grad], 0.5), step([weight], [grad], 0.25)
        assert_same(weight.detach(), expected)
        assert weight.is_leaf

    def test_what_cannot_be_differentiated_is_refused(self):
        with pytest.raises(sf.Error, match="is_leaf"):
            sf.jit(lambda x: (x * 2).is_leaf)(leaf(2))
        with pytest.raises(sf.Error, match="first derivatives"):
            torch.autograd.grad(sf.jit(torch.sin)(x := leaf()), x, create_graph=True)

    def test_sixteen_bit_gradients_round_once(self):
        x = torch.randn(3, 8).bfloat16()
        _, (got,) = gradients(sf.jit(lambda x: x.softmax(-1)), [x])
        seed = torch.linspace(-1, 2, 24).bfloat16().reshape(3, 8).float()
        (want,) = torch.autograd.grad((wide := x.float().requires_grad_()).softmax(-1), wide, seed)
        assert_same(got, want.bfloat16(), tolerance=(2**-7, 0))


@traced_or_on_gpu
@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (
            lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
            [(2, 3, 8), (3, 5, 8)],
        ),
        (
            lambda: nn.Sequential(
                nn.Conv2d(2, 4, 3, padding=1),
                nn.BatchNorm2d(4),
                nn.ReLU(inplace=True),
                nn.MaxPool2d(2),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
                nn.Linear(4, 3),
                nn.RMSNorm(3),
            ),
            [(2, 2, 6, 6), (3, 2, 4, 8)],
        ),
    ],
)
def test_modules_train_as_in_eager(make, shapes, device):
    eager = make().to(device, torch.float64)
    fast = sf.jit(copy.deepcopy(eager))
    for shape in shapes:
        x = leaf(*shape).detach().to(device).requires_grad_()
        for model in (eager, fast):
            model.zero_grad()
            model(x).sin().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        assert_same(dict(fast.state_dict()), dict(eager.state_dict()))
    assert sf.stats()["traces"] == 1


@traced_or_on_gpu
def test_autocast(device):
    def fn(x, weight):
        with torch.autocast(device, enabled=False):
            exact = x @ weight
        return F.linear(x, weight.t()).softmax(-1), exact

    args = torch.randn(3, 8, device=device), torch.randn(8, 4, device=device)
    under_autocast = torch.autocast(device, torch.bfloat16)
    got, want = (gradients(under_autocast(each), args) for each in (sf.jit(fn), fn))
    assert_same(got, want, tolerance=(2e-2, 2e-2), strides=False)
