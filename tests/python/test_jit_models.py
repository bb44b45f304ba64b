"""Unmodified models under sf.jit: their caches, their output classes, and other tracers."""

import contextvars
import copy
import pickle
import threading
import types

import pytest
import torch
from against_eager import assert_same
from jit_targets import traced_only, traced_or_on_gpu
from torch.nn.utils import prune

import shapefuse as sf

pytestmark = pytest.mark.usefixtures("target", "_nothing_counted")
CLOSE = (1e-3, 1e-4)


@pytest.fixture
def _nothing_counted():
    torch.manual_seed(0)
    sf.reset_stats()


def tiny(name, device):
    import transformers as hf  # takes seconds

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    more = {
        "llama": {"intermediate_size": 24, "num_key_value_heads": 1},
        "mistral": {"intermediate_size": 24, "num_key_value_heads": 1, "sliding_window": 6},
        "mixtral": {"intermediate_size": 24, "num_key_value_heads": 1, "num_local_experts": 4},
        "bert": {"intermediate_size": 24},
        "t5": {"d_kv": 8, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    }
    config = hf.AutoConfig.for_model(name, **sizes, **more.get(name, {}))
    kinds = {"bert": hf.AutoModelForMaskedLM, "t5": hf.AutoModelForSeq2SeqLM}
    return kinds.get(name, hf.AutoModelForCausalLM).from_config(config).to(device).eval()


def batch(rows, length, device):
    mask = torch.arange(length) >= torch.arange(rows)[:, None]
    ids = torch.randint(3, 50, (rows, length))
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@traced_or_on_gpu
@pytest.mark.parametrize("name", ["llama", *slow("bert", "gpt2", "bloom", "mixtral", "t5")])
def test_one_trace_trains_on_every_batch(name, device):
    model = tiny(name, device)
    fast = sf.jit(model)
    for shape in (1, 5), (3, 7):
        given = batch(*shape, device)
        got, want = (run(**given, labels=given["input_ids"]) for run in (fast, model))
        assert (type(got), list(got)) == (type(want), list(want))
        assert_same(got.logits, want.logits, CLOSE)
        gradients = [torch.autograd.grad(x.loss, list(model.parameters())) for x in (got, want)]
        assert_same(*gradients, CLOSE, strides=False)
    assert sf.stats()["traces"] == 1


@traced_or_on_gpu
@pytest.mark.parametrize("cache", ["dynamic", *slow("static")])
@pytest.mark.parametrize("name", ["llama", *slow("gpt2", "mistral", "t5")])
def test_generating_with_a_cache(name, cache, device):
    model = tiny(name, device)
    twin = copy.deepcopy(model)
    twin.forward = sf.jit(twin.forward)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    for shape in (2, 4), (3, 5):
        given = batch(*shape, device) | options | {"cache_implementation": cache}
        got, want = (m.generate(**given, min_new_tokens=4, max_new_tokens=4) for m in (twin, model))
        assert_same(got.logits, want.logits, CLOSE)
    if name != "mistral":  # which branches on its window
        assert sf.stats()["traces"] <= (2 if cache == "dynamic" else 3)


@traced_only
@torch.no_grad()
def test_a_returned_cache_serves_the_next_call():
    model = tiny("llama", "cpu")
    ids = batch(2, 6, "cpu")["input_ids"]
    fast = sf.jit(model)
    cache = fast(ids[:, :3]).past_key_values
    for position in range(3, 6):
        made = fast(ids[:, position, None], past_key_values=cache)
        assert made.past_key_values is cache
    assert_same(made.logits[:, 0], model(ids).logits[:, -1], CLOSE, strides=False)
    assert sf.stats()["traces"] == 2


@traced_only
@pytest.mark.parametrize("name", ["llama", *slow("bert", "gpt2", "t5")])
@pytest.mark.filterwarnings("error:the function changed")
@torch.no_grad()
def test_sf_compile_infers_without_dynamo(name):
    torch.compile(torch.neg, backend="eager")(torch.ones(1))  # from now on it watches new modules
    model = tiny(name, "cpu")
    fast, graphs = sf.compile(model), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for shape in (3, 7), (1, 5):
        given = batch(*shape, "cpu")
        given["labels"] = given["input_ids"]
        assert_same(fast(**given).logits, model(**given).logits, CLOSE)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
    assert sf.stats()["traces"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize("rows", [(1, 3), (3, 1)])
def test_sf_compile_trains_on_a_batch_of_one_with_no_second_trace(rows):
    torch.compiler.reset()
    model = tiny("llama", "cpu")
    fast = sf.compile(model)
    for count in rows:
        given = batch(count, 6, "cpu") | {"use_cache": False}
        assert_same(fast(**given).logits, model(**given).logits, CLOSE)
    assert sf.stats()["traces"] == 2  # one for each pass


@traced_or_on_gpu
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("LSTM", {"proj_size": 2}),
        ("GRU", {"bias": False}),
        ("RNN", {"nonlinearity": "relu"}),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_one_trace_of_a_recurrent_layer_serves_every_length(kind, options, trains, device):
    model = getattr(torch.nn, kind)(3, 4, **options).to(device)
    fast = sf.jit(model)
    for shape in (2, 5), (1, 1), (6, 3):
        x = torch.randn(*shape, 3, device=device)
        with torch.set_grad_enabled(trains):
            got, want = fast(x), model(x)
        assert_same(got, want, CLOSE, strides=False)
        if trains:
            found = [torch.autograd.grad(y.sum(), list(model.parameters())) for y, _ in (got, want)]
            assert_same(*found, CLOSE, strides=False)
    assert sf.stats()["traces"] == 1


@traced_only
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_pytorchs_transformer_takes_its_masks():
    model = torch.nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    fast = sf.jit(model)
    for rows, length, is_causal in (2, 4, True), (1, 6, False):
        x, y = torch.randn(rows, length, 8), torch.randn(rows, 3, 8)
        is_padding = torch.arange(length) > torch.arange(rows)[:, None] + 1
        masks = dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], is_padding)
        causal = model.generate_square_subsequent_mask(3)
        masks["tgt_mask"] = causal if is_causal else causal.t().contiguous()
        assert_same(fast(x, y, **masks), model(x, y, **masks), CLOSE, strides=False)
    assert sf.stats()["traces"] == 1


@traced_only
@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize(
    "hook",
    [
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_weight_that_a_hook_works_out_follows_its_parameters(hook):
    def made():
        torch.manual_seed(0)
        return hook(torch.nn.Linear(3, 4))

    ours, theirs = made(), made()
    fast = sf.jit(ours)
    for rows in 2, 5, 1:
        x = torch.randn(rows, 3)
        got, want = fast(x), theirs(x)
        assert_same(got, want, CLOSE)
        for model, y in (ours, got), (theirs, want):
            y.sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
    assert sf.stats()["traces"] == 1


@traced_only
@pytest.mark.parametrize("wrap", [sf.jit, sf.compile])
@torch.no_grad()
def test_a_copy_of_a_compiled_module_has_its_own_weights(wrap):
    fast, x = wrap(torch.nn.Linear(3, 4, bias=False)), torch.randn(2, 3)
    before = fast(x)
    for twin in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        twin.weight.mul_(2)
        twin.precompile(x)
        assert_same((twin(x), fast(x)), (2 * before, before))


@traced_only
def test_a_higher_order_operator_is_refused_by_name():
    def function(x):
        return torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with pytest.raises(sf.ArgumentError, match="higher-order operator cond"):
        sf.jit(function)(torch.ones(2))


@traced_only
def test_asking_for_the_gradient_that_a_tensor_has_changes_nothing():
    """As transformers does to its embeddings for checkpointing."""
    fast, x = sf.jit(lambda x: (x * 2).requires_grad_().sum()), torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(fast(x), x)[0].tolist() == [2, 2]
    with pytest.raises(sf.ArgumentError, match="requires_grad_"):
        fast(x.detach())


@traced_only
def test_an_inferred_size_loses_the_factors_that_cancel():
    seen = []

    def heads(x):
        seen.append(repr(x.view(*x.shape[:2], -1, 4).shape[2]))
        seen.append(repr(x.flatten(0, 1).unflatten(0, (-1, x.shape[1])).shape[0]))
        return x + 1

    x = torch.ones(3, 5, 8)
    sf.mark_static(x, 2)
    with pytest.warns(UserWarning, match="changed 'seen"):
        sf.jit(heads)(x)
    assert seen == ["2", "x_0"]


@traced_only
def test_only_the_tracing_thread_is_told_that_it_compiles():
    elsewhere = []

    def ask():
        started.acquire(timeout=60)
        elsewhere.append(torch.compiler.is_compiling())
        asked.release()

    started, asked = threading.Lock(), threading.Lock()
    started.acquire(), asked.acquire()
    thread = threading.Thread(target=ask)
    thread.start()

    def function(x):
        started.release()
        asked.acquire()
        return x + torch.compiler.is_compiling()

    assert sf.jit(function)(torch.zeros(())) == 1
    thread.join()
    assert elsewhere == [False]


@traced_only
def test_a_threads_own_value_stays_its_own():
    class Variable:
        def __init__(self):
            self.own, self.shared = contextvars.ContextVar("own"), None

        def set(self, value):
            if torch.compiler.is_compiling():
                self.shared = value
            else:
                self.own.reset(self.own.set(value))

    variable = Variable()
    sf.jit(lambda x: (variable.set(1), x + 1)[1])(torch.zeros(2))
    assert variable.shared is None


@traced_only
class TestLentObjects:
    @staticmethod
    def append(x, cache):
        cache.rows = torch.cat([cache.rows, x + cache.length])
        cache.length += x.shape[0]
        cache.is_used = True
        return cache.rows.sum() / cache.rows.shape[0]

    @staticmethod
    def new_cache():
        return types.SimpleNamespace(rows=torch.zeros(2, 3), length=0, is_used=True)

    def test_every_call_stores(self):
        fast, ours, theirs = sf.jit(self.append), self.new_cache(), self.new_cache()
        for rows in (2, 1, 4):
            x = torch.randn(rows, 3)
            assert_same(fast(x, ours), self.append(x, theirs))
            assert_same(vars(ours), vars(theirs))
            ours.is_used = False
        assert sf.stats()["traces"] == 1

    def test_one_object_given_twice(self):
        def both(x, a, b):
            return self.append(x, a) + self.append(x, b)

        fast, x, ours, theirs = sf.jit(both), torch.ones(2, 3), self.new_cache(), self.new_cache()
        fast(x, self.new_cache(), self.new_cache())
        assert_same(fast(x, ours, ours), both(x, theirs, theirs))

    def test_lists_and_removals(self):
        def push(x, held):
            held.stack.insert(0, x * 2)
            del held.spare

        fast, held = sf.jit(push), types.SimpleNamespace(stack=[])
        for value in (1.0, 2.0):
            held.spare = 0
            fast(torch.tensor(value), held)
        assert vars(held) == {"stack": [4, 2]}

    def test_slots_are_refused(self):
        class Slotted:
            __slots__ = ("rows",)

        with pytest.raises(sf.ArgumentError, match=r"stores a traced value in 'held\.rows'"):
            sf.jit(lambda x, held: setattr(held, "rows", x + 1))(torch.ones(2), Slotted())

    def test_tracing_alone_stores_nothing(self):
        cache = self.new_cache()
        sf.jit(self.append).precompile(torch.ones(2, 3), cache)
        assert_same(vars(cache), vars(self.new_cache()))


@traced_only
@pytest.mark.parametrize("mode", ["pointwise", "generic"])
def test_associative_scan(mode):
    from torch._higher_order_ops.associative_scan import associative_scan

    fast = sf.jit(lambda x: associative_scan(lambda a, b: a + b, x, 1, True, mode))
    for length in (5, 7):
        x = torch.randn(2, length)
        assert_same(fast(x), x.flip(1).cumsum(1).flip(1), strides=False)
    assert sf.stats()["traces"] == (1 if mode == "pointwise" else 2)


def finish(x):
    return x.softmax(-1) * x.shape[0]


class Net(torch.nn.Module):
    finish = staticmethod(finish)

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, shift):
        self.calls += 1
        with torch.no_grad():
            offset = shift.float() * self.calls
        return {"y": self.finish(self.linear(x).reshape(x.shape[0], 2, 2)) + offset}


def export(net, strict=False):
    shapes = {"x": {0: torch.export.Dim("rows", max=50)}, "shift": None}
    given = (torch.randn(5, 3),), {"shift": torch.ones(2)}
    return torch.export.export(net, *given, dynamic_shapes=shapes, strict=strict)


@traced_only
@pytest.mark.parametrize("unwrap", [lambda program: program, lambda program: program.module()])
def test_an_exported_program_is_traced_once(unwrap):
    net = Net()
    fast = sf.jit(unwrap(export(copy.deepcopy(net))))
    for rows in (5, 1, 9):
        x, shift = torch.randn(rows, 3), torch.randn(2)
        assert_same(fast(x, shift=shift), net(x, shift=shift))
    assert sf.stats()["traces"] == 1
    with pytest.raises((AssertionError, RuntimeError), match="50"):
        fast(torch.randn(51, 3), shift=shift)


@traced_only
@pytest.mark.parametrize("tracer", ["export", *slow("strict", "compile")])
def test_inside_pytorchs_tracers(tracer):
    net = Net()
    fast = sf.jit(finish)

    class Twin(Net):
        finish = sf.jit(lambda self, x: fast(x))

    twin = Twin()
    twin.load_state_dict(net.state_dict())
    twin.linear = sf.jit(twin.linear)
    twin.finish(twin.linear(torch.randn(4, 3)).view(4, 2, 2))  # so that they have traces
    if tracer == "compile":
        outer = torch.compile(twin, backend="shapefuse", fullgraph=True)
    else:
        outer = export(twin, tracer == "strict").module()
    x, shift = torch.randn(7, 3), torch.randn(2)
    assert_same(outer(x, shift=shift), net(x, shift=shift))
