"""PyTorch's modes and settings, around a call of an sf.jit function and inside it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same
from jit_targets import traced_only, traced_or_on_gpu
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shapefuse as sf

pytestmark = pytest.mark.usefixtures("target")
r = torch.randn
STATE = torch.get_rng_state()


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def default_dtype(dtype):
    return setting(torch.get_default_dtype, torch.set_default_dtype, dtype)


def precision(name):
    return setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, name)


def deterministic():
    return setting(
        torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms, True
    )


@traced_or_on_gpu
@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_reaches_the_parts_of_composites(is_inside, device):
    def composites(x, y):
        return (
            torch.einsum("ij,kj->ik", x, y),
            torch.tensordot(x, y, ([1], [1])),
            torch.inner(x, y),
            torch.linalg.multi_dot([x, y.t()]),
            F.cross_entropy(x.bfloat16(), y.argmax(1)),
            F.cosine_similarity(x.bfloat16(), y.bfloat16()),
            F.normalize(x.bfloat16()),
            F.interpolate(x.bfloat16()[None], scale_factor=2, mode="linear"),
            F.interpolate(x.bfloat16()[None, None], size=(4, 4)),
            F.max_pool1d(x.bfloat16(), 2),
        )

    cast, args = torch.autocast(device, torch.bfloat16), r(2, 3, 8, device=device)
    fast = sf.jit(cast(composites)) if is_inside else cast(sf.jit(composites))
    assert_same(fast(*args), cast(composites)(*args), tolerance=(3e-2, 3e-2))


@traced_only
class TestInside:
    def test_a_default_dtype(self):
        def fn(x):
            with default_dtype(torch.float64):
                wide = torch.ones(2), x / 3, x.sqrt()
            return wide, x / 3

        assert_same(sf.jit(fn)(torch.arange(3)), fn(torch.arange(3)))

    @pytest.mark.slow
    def test_a_checkpoint(self):
        x = r(3, requires_grad=True)
        y = sf.jit(lambda x: checkpoint(torch.sin, x, use_reentrant=False))(x)
        assert_same(torch.autograd.grad(y.sum(), x), x.cos())

    def test_inference_mode(self):
        def fn(x):
            with torch.inference_mode():
                scale = x.exp()
            return x + scale

        x = r(3, requires_grad=True)
        assert torch.autograd.grad(sf.jit(fn)(x).sum(), x)[0].tolist() == [1] * 3

    def test_enable_grad_works_within_no_grad_and_is_refused_under_it(self):
        fast, x = sf.jit(torch.enable_grad()(lambda x: x.sin())), r(3, requires_grad=True)
        assert sf.jit(torch.no_grad()(lambda x: fast(x)))(x).requires_grad
        with torch.no_grad():
            assert_same(fast(x.detach()), x.sin())
            with pytest.raises(sf.Error, match="enable_grad"):
                fast(x)

    @torch.no_grad()
    def test_a_look_at_requires_grad(self):
        fast = sf.jit(lambda x: x.requires_grad)
        assert [fast(r(2, requires_grad=flag)) for flag in (False, True)] == [False, True]

    def test_attention_runs_the_kernel_that_was_chosen(self):
        def fn(x):
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return F.scaled_dot_product_attention(x, x, x)

        fast, x = sf.jit(fn), r(1, 2, 5, 8)
        for around in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
            with sdpa_kernel(around):
                assert torch.equal(fast(x), fn(x))
                assert torch.backends.cuda.math_sdp_enabled() == (around == SDPBackend.MATH)

    def test_a_precision_is_refused_where_it_is_not_the_caller_s(self):
        def fn(x):
            with precision("highest"):
                return x @ x

        fast, x = sf.jit(fn), r(3, 3)
        with precision("highest"):
            assert_same(fast(x), x @ x)
        with precision("high"), pytest.raises(sf.Error, match="precision of float32"):
            fast(x)

    @pytest.mark.parametrize(
        ("change", "name"),
        [
            (lambda: torch.manual_seed(0), "manual_seed"),
            (lambda: torch.get_rng_state(), "get_state"),
            (lambda: torch.set_rng_state(STATE), "set_state"),
            (lambda: torch.rand(2, generator=torch.Generator()), "Generator"),
            (lambda: torch.set_default_dtype(torch.float64), "default_dtype"),
            (lambda: torch.set_grad_enabled(False), "grad_enabled"),
            (lambda: torch.inference_mode(False)(torch.ones)(2), "inference_mode"),
        ],
    )
    def test_what_later_calls_would_not_do_is_refused(self, change, name):
        torch.manual_seed(0)
        with default_dtype(torch.float32), torch.enable_grad(), pytest.raises(sf.Error, match=name):
            sf.jit(lambda x: (change(), torch.rand_like(x))[1])(r(2))


@traced_only
class TestAround:
    def test_deterministic_algorithms_select_a_trace(self):
        fast, x, places = sf.jit(lambda x, i: x.index_add(0, i, x)), r(3), torch.tensor([0, 0, 1])
        sf.reset_stats()
        for mode in (contextlib.nullcontext, deterministic) * 2:
            with mode():
                assert_same(fast(x, places), x.index_add(0, places, x))
        assert sf.stats()["traces"] == 2

    def test_the_default_device_selects_a_trace(self):
        fast, x = sf.jit(lambda x: torch.ones(x.shape)), r(3)
        fast(x)
        with torch.device("cpu"):
            assert_same(fast(x), torch.ones(3))
        with torch.device("meta"), pytest.raises(sf.Error, match="work on meta"):
            fast(x)

    def test_tracing_draws_no_random_numbers(self):
        fast, x = sf.jit(lambda x: F.dropout(x) + torch.rand_like(x)), torch.ones(32)
        first, second = ((torch.manual_seed(0), fast(x))[1] for _ in range(2))
        assert torch.equal(first, second)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_a_gpu_as_the_default_device():
    made, added = sf.jit(lambda n: torch.arange(n) * 2), sf.jit(lambda x: torch.ones(x.shape))
    x = r(3, device="cuda")
    for device in ("cpu", "cuda", "cpu"):
        with torch.device(device):
            assert_same((made(4), added(x)), (torch.arange(4) * 2, torch.ones(3)))


@traced_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("record", [torch.jit.trace, lambda fn, x: make_fx(fn)(x)])
def test_pytorchs_tracers_see_the_operators(record):
    fast, x = sf.jit(lambda x: x.sin() * 2), r(3)
    fast(x)
    assert_same(record(lambda x: fast(x) + 1, r(3))(x), x.sin() * 2 + 1)


@traced_only
def test_a_dispatch_mode_sees_the_operators():
    fast, x = sf.jit(lambda x: (x @ x).relu(), use_libraries=False), r(3, 3)
    fast(x)
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 3**3
