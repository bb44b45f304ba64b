"""sf.export and sf.load."""

import collections
import inspect
import math
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shapefuse as sf

STORED = Path(__file__).parent / "stored" / "version_1.sfb"
Pair = collections.namedtuple("Pair", "low high")
WEIGHT = np.float32([1, 2, 3])


def bounded(x, most=4):
    """Few sizes need few kernels."""
    sf.mark_static(x, range(1, x.ndim))
    sf.mark_dynamic(x, 0, max=most)
    return x


def rows(count):
    return np.arange(3 * count, dtype=np.float32).reshape(count, 3)


def scaled(x):
    return x * WEIGHT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.sfb"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "scaled.sfb"
    sf.export(scaled, (bounded(rows(2)),), path)
    return path


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_a_module_serves_other_sizes_without_building(path, device):
    model = torch.nn.Linear(3, 5).to(device)
    model.weight.data = model.weight.data.t().contiguous().t()
    sf.export(model, (bounded(torch.ones(2, 3, device=device)),), path)
    loaded = sf.load(path)
    sf.reset_stats()
    for count in range(5):
        x = torch.randn(3, count, device=device).t()
        expected = model(x).detach()
        torch.testing.assert_close(loaded(input=x), expected)
        np.testing.assert_allclose(loaded(x.cpu().numpy()), expected.cpu(), atol=1e-5)
    assert sf.stats()["builds"] == sf.stats()["cache_hits"] == 0
    with pytest.raises(sf.ShapeError):
        loaded(torch.ones(5, 3, device=device))


def test_it_runs_without_pytorch_or_a_compiler(exported):
    script = f"""
import sys
sys.modules["torch"] = None
import numpy as np, shapefuse as sf
print(sf.load({str(exported)!r})(np.ones((1, 3), np.float32)))"""
    bare = {"PATH": "", "PYTHONPATH": str(Path(sf.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", script], env=bare, capture_output=True, text=True)
    assert done.stdout == "[[1. 2. 3.]]\n", done.stderr


def test_the_weights_are_safetensors(exported):
    weights = pytest.importorskip("safetensors.numpy").load_file(exported)
    assert weights["WEIGHT"].tolist() == [1, 2, 3]


def test_the_command_takes_a_bundle(exported, shapefuse, monkeypatch):
    np.save("x.npy", rows(3))
    shapefuse("run", exported, "x=x.npy", "-o", ".")
    assert np.array_equal(np.load("output.npy"), scaled(rows(3)))
    assert "pointwise" in shapefuse("explain", exported).stdout
    monkeypatch.setenv("SHAPEFUSE_CC", "absent")
    assert "a call (median)" in shapefuse("bench", exported, "x=x.npy", "--seconds=0").stdout


def test_arguments_and_results_nest(path):
    def function(parts, factor, count, *, mode):
        y = parts["x"] * factor + parts["more"][0] + count
        return {"pair": Pair(y, parts["x"].shape[0]), "mode": [mode, None]}

    parts = {"x": bounded(rows(2)), "more": [np.float32(1)]}
    sf.export(function, (parts, 2.0, 3), path, kwargs={"mode": "a"})
    loaded, parts = sf.load(path), {"more": [np.float32(5)], "x": rows(4)}
    result = loaded(parts, count=7, factor=0.5)
    assert np.array_equal(result["pair"].low, rows(4) * 0.5 + 12)
    assert (result["pair"].high, result["mode"]) == (4, ["a", None])
    for args, kwargs, message in [
        ((parts, 1.0, 1), {"mode": "b"}, "fixed at a"),
        ((parts, 1.0), {}, "'count' is missing"),
        ((parts, 1.0, 1), {"other": 1}, "the bundle takes"),
        (({"x": rows(1)}, 1.0, 1), {}, "entries"),
        ((parts, 1.0, 1.5), {}, "64-bit int"),
    ]:
        with pytest.raises(sf.Error, match=message):
            loaded(*args, **kwargs)


def test_a_float_divisor_of_zero_raises_as_in_python(path):
    sf.export(lambda x: 1 / x, (2.0,), path)
    assert sf.load(path)(4) == 0.25
    with pytest.raises(ZeroDivisionError):
        sf.load(path)(0.0)


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total.add_(x)
        x.zero_()
        return self.total


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_state_lives_in_each_loaded_program(path, device):
    model = Total().to(device)
    sf.export(model, (torch.ones(3, device=device),), path)
    one, other, x = sf.load(path), sf.load(path), np.ones(6, np.float32)
    first, second = one(x[::2]), one(WEIGHT.copy())
    assert (first.tolist(), second.tolist(), x.tolist()) == ([2] * 3, [3, 4, 5], [0, 1] * 3)
    one.reset()
    assert one(WEIGHT.copy()).tolist() == other(WEIGHT.copy()).tolist() == [2, 3, 4]
    assert model.total.tolist() == [1, 1, 1]


def test_an_exported_program_is_taken(path):
    program = torch.export.export(Total(), (torch.ones(3),))
    sf.export(program, (torch.ones(3),), path)
    assert sf.load(path)(WEIGHT.copy()).tolist() == [2, 3, 4]


class Prefix(torch.nn.Module):
    def forward(self, x):
        count = (x > 1).sum().item()
        torch._check(count <= 2)
        return x.double()[:count]


def test_the_assertions_of_an_exported_program_are_shipped(path):
    sf.export(torch.export.export(Prefix(), (torch.ones(3),)), (torch.ones(3),), path)
    assert sf.load(path)(WEIGHT).tolist() == [1, 2]
    with pytest.raises(sf.ShapeError, match="<= 2"):
        sf.load(path)(WEIGHT + 1)


class Holder:
    def __init__(self):
        self.kept = torch.ones(3)


def _selects(x):
    return x.kthvalue(1).values


def _draws(x):
    return x + torch.rand_like(x)


def _branches(x, factor):
    return x if factor > 1 else -x


def _grows(x, holder):
    holder.kept = torch.cat([holder.kept, x])


@pytest.mark.parametrize(
    ("function", "more", "cause"),
    [(_selects, (), "aten.kthvalue"), (_draws, (), "random"), (_branches, (2.0,), "from a float")],
)
def test_what_needs_python_is_refused_by_name_and_line(path, function, more, cause):
    line = inspect.getsourcelines(function)[1] + 1
    with pytest.raises(sf.Error, match=f"(?s){cause}.*line {line}"):
        sf.export(function, (torch.ones(3), *more), path)
    assert not os.listdir(path.parent)


def test_a_cache_that_grows_is_refused(path):
    with pytest.raises(sf.Error, match="assignment to 'kept'"):
        sf.export(_grows, (torch.ones(3), Holder()), path)


def test_each_side_of_a_branch_on_a_size_is_traced_and_they_share_state(path):
    total = np.zeros(3, np.float32)

    def function(x, count):
        if x.shape[0] > 1:
            total[...] += count
        return total * (2 if count > 5 else 1)

    sf.export(function, (bounded(rows(2)), 3), path)
    loaded = sf.load(path)
    results = [loaded(rows(n), count)[0] for n, count in [(4, 1), (1, 1), (0, 9), (2, 6)]]
    assert results == [1, 1, 2, 14]


def test_sizes_of_one_and_zero_are_not_special(path):
    def function(a, b):
        return (a + b).shape[0] + (1 if b.shape[0] else 2)

    sf.export(function, (np.ones(1), np.ones(3)), path)
    assert [sf.load(path)(np.ones(a), np.ones(b)) for a, b in [(1, 4), (5, 5), (1, 0)]] == [5, 6, 2]


def test_sizes_at_which_a_view_has_no_meaning_are_not_traced(path):
    def function(x, mask):
        return x.shape[0] + (1 if mask.view(x.shape[0], -1).shape[1] < x.shape[1] else 2)

    sf.reset_stats()
    sf.export(function, (torch.ones(2, 7), torch.ones(2, 7)), path)
    assert sf.stats()["traces"] == 2
    assert [sf.load(path)(np.ones((3, 4), "f"), np.ones((3, n), "f")) for n in (2, 4)] == [4, 5]


@pytest.mark.parametrize("largest", [True, False])
def test_sorting_is_generated(path, largest):
    x = torch.tensor([[1, torch.nan, torch.inf, 1, -torch.inf], [-torch.inf] * 5, [5, 2, 9, 4, 3]])
    sf.export(lambda x, k: (*x.topk(k, largest=largest), x.argsort()), (x[:2, :3].clone(), 2), path)
    values, places, order = sf.load(path)(x, 4)
    assert torch.equal(order, x.argsort(stable=True))
    stable = x.sort(descending=largest, stable=True)
    torch.testing.assert_close(values, stable.values[:, :4], equal_nan=True)
    assert torch.equal(places, stable.indices[:, :4])


@pytest.mark.slow
@pytest.mark.parametrize("bias", [True, False])
def test_a_recurrent_layer_is_unrolled(path, bias):
    model, x = torch.nn.LSTM(3, 4, 2, bias, True, bidirectional=True), torch.randn(3, 2, 3)
    sf.export(model, (bounded(x[:2]),), path)
    torch.testing.assert_close(sf.load(path)(x), model(x))


def test_conversions_and_rounded_ratios_leave_a_size_free(path):
    def function(x):
        n = len(x)
        return math.ceil(n / 3), int(n * 0.75), math.floor(-n / 2.0), int(n), 1 / float(n + 1)

    sf.reset_stats()
    sf.export(function, (torch.ones(5),), path)
    loaded = sf.load(path)
    assert all(loaded(np.ones(n, "f")) == function(range(n)) for n in range(50))
    assert sf.stats()["traces"] == 1


def test_sizes_that_cannot_be_traced_are_not_left_out_in_silence(path):
    def function(x):
        return x if x.shape[0] > 1 or x.sum() > 0 else -x

    with pytest.raises(sf.ShapeError, match="other sizes cannot be traced"):
        sf.export(function, (bounded(torch.ones(3)),), path)


def test_a_call_that_no_case_serves_is_told_of_the_examples_guard(path):
    def function(x):
        assert x.shape[0] < 9
        return x.shape[0] * (2 if x.shape[0] < 3 else 3)

    def outer(x):
        return x.shape[0] if x.shape[0] == 1 else function(x)

    sf.export(outer, (np.ones(5),), path)
    assert [sf.load(path)(np.ones(n)) for n in (1, 2, 8)] == [1, 4, 24]
    with pytest.raises(sf.GuardError, match="x_0 <= 8"):
        sf.load(path)(np.ones(9))


def test_a_branch_far_from_its_guards_numbers_is_found(path):
    sf.export(lambda x: x.shape[0] * (2 if x.shape[0] // 3 == 17 else 1), (np.ones(5),), path)
    assert [sf.load(path)(np.ones(n)) for n in (50, 52, 54)] == [50, 104, 54]


def _loops(x):
    return sum(range(x.shape[0]), start=x.shape[1])


def test_a_loop_over_a_marked_size_is_refused(path):
    with pytest.raises(sf.ShapeError, match="the marks allow more"):
        sf.export(_loops, (bounded(rows(2), 100),), path)


def test_a_loop_over_an_unmarked_size_is_a_warning_and_then_an_error(path):
    with pytest.warns(UserWarning, match="may refuse calls unless"):
        sf.export(_loops, (rows(3),), path)
    assert sf.load(path)(rows(3)) == 6
    with pytest.raises(sf.GuardError):
        sf.load(path)(rows(50))


def test_a_failed_export_keeps_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(sf.DeviceError, match="no target 'sm_9'"):
        sf.export(scaled, (rows(2),), path, targets=["sm_9"])
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")


def test_a_gpu_is_not_needed_to_export_for_one(path):
    try:
        sf.export(scaled, (bounded(rows(2)),), path, targets=["sm_80"])
    except sf.ToolchainError:
        pytest.skip("needs NVRTC")
    with pytest.raises(sf.DeviceError, match="its targets are sm_80"):
        sf.load(path, "cpu")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86's levels")
def test_the_best_level_that_the_processor_has_is_chosen(path, monkeypatch):
    sf.export(scaled, (bounded(rows(2)),), path, targets=["x86-64", "x86-64-v2"])
    loaded = sf.load(path)
    assert loaded.target == "x86-64-v2"
    assert np.array_equal(loaded(rows(3)), scaled(rows(3)))
    if "avx512" not in Path("/proc/cpuinfo").read_text():
        sf.export(scaled, (bounded(rows(2)),), path, targets=["x86-64-v4"])
        assert np.array_equal(sf.load(path)(rows(3)), scaled(rows(3)))
        monkeypatch.setenv("SHAPEFUSE_CC", "absent")
        with pytest.raises(sf.DeviceError, match="x86-64-v4: this processor is x86-64-v"):
            sf.load(path)


def test_damage_anywhere_is_found(exported, path):
    whole = exported.read_bytes()
    ends = [*range(0, 200, 7), *range(len(whole) - 140, len(whole), 3)]
    for at in [*ends, *range(0, len(whole), 4099)]:
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(sf.Error, match=r"truncated|altered|not a bundle|newer"):
                sf.load(path)
    path.write_bytes(whole[:-16] + struct.pack("<I", 2) + whole[-12:])
    with pytest.raises(sf.Error, match="version 2 of the format, which is newer"):
        sf.load(path)


def test_a_bundle_of_version_1_is_built_again(monkeypatch):
    """Its function adds the sums of `x @ weight * factor` to a total, and returns both."""
    loaded = sf.load(STORED)
    assert loaded.target is None
    loaded(rows(1), factor=1.0)
    result = loaded(rows(2), 2.0)
    assert result["y"].tolist() == [[20, 26], [56, 80]]
    assert result["total"].tolist() == [86, 119]
    monkeypatch.setenv("SHAPEFUSE_CC", "absent")
    with pytest.raises(sf.Error, match=r"another release's|this processor is"):
        sf.load(STORED)


@pytest.mark.parametrize(
    "target", [pytest.param("cpu", marks=pytest.mark.slow), "cuda"], indirect=True
)
def test_convolution_and_attention_serve_other_lengths(path, device):
    layers = torch.nn.Conv1d(4, 4, 3, padding=1), torch.nn.TransformerEncoderLayer(16, 2, 24)
    model = torch.nn.Sequential(*layers).eval()
    example = bounded(torch.ones(2, 4, 16, device=device), 9)
    sf.export(model.to(device), (example,), path)
    loaded, model = sf.load(path), model.cpu()
    for length in 1, 5, 9:
        x = torch.randn(length, 4, 16)
        torch.testing.assert_close(loaded(x), model(x).detach(), atol=1e-4, rtol=1e-4)


def _llama():
    hf = pytest.importorskip("transformers")
    config = hf.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    cache = hf.StaticCache(config, max_cache_len=12)
    cache.early_initialization(1, 2, 8, torch.float32, "cpu")
    return hf.LlamaForCausalLM(config).eval(), cache


@pytest.mark.slow
def test_a_decoder_keeps_its_cache(path):
    model, cache = _llama()
    ids = torch.randint(50, (1, 9))
    sf.mark_static(ids, 0)
    sf.mark_dynamic(ids, 1, min=1, max=12)
    sf.export(model, (ids,), path, kwargs={"past_key_values": cache})
    loaded = sf.load(path)
    logits = [loaded(part).logits for part in ids.split([5, 1, 1, 2], 1)]
    torch.testing.assert_close(torch.cat(logits, 1), model(ids).logits.detach())
