"""Small real models, forward and backward, at three shapes each."""

import copy

import pytest
import torch
from against_eager import fresh_compiler, significant_strides  # noqa: F401

import shapefuse as sf

TEXT = [(3, 11), (2, 24), (5, 7)]  # batch, and length or side
SHAPES = {
    **dict.fromkeys(["gpt2", "llama", "qwen3", "mixtral", "bert", "t5", "whisper_encoder"], TEXT),
    "vit": [(3, 40), (2, 27), (4, 48)],
    "swin": [(3, 36), (2, 36), (4, 28)],
    "resnet18": [(5, 64), (4, 71), (6, 40)],
    "convnext": [(3, 64), (2, 77), (4, 96)],
    "mamba": [(3, 5), (2, 5), (4, 6)],  # its scan is unrolled, so each length is a trace
    "dlrm": TEXT,
    "kv_decode": TEXT,
}
EVERY_RUN = {"gpt2", "dlrm", "kv_decode"}


def cases():
    for name in SHAPES:
        for target in ("cpu", "cuda-emulated", "cuda"):
            quick = name in EVERY_RUN and target != "cuda-emulated"
            yield pytest.param(name, target, marks=[] if quick else [pytest.mark.slow])


def fix_the_side(_model, inputs):
    """PyTorch takes minutes to trace Swin's windows over a symbolic side."""
    sf.mark_static(inputs[0], [1, 2, 3])


def step(model, run, inputs):
    """Everything that one call, and its backward, makes or changes."""
    inputs = [x.clone() for x in inputs]
    model.zero_grad()
    output = run(*inputs)
    if output.requires_grad:
        weights = torch.linspace(-1, 2, output.numel(), device=output.device)
        output.backward(weights.view(output.shape).sin())
    return {
        "output": output.detach(),
        **{f"input {i}": x for i, x in enumerate(inputs)},
        **dict(model.named_buffers()),
        **{f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None},
    }


def compare(name, device, shapes, mark=None, front_end=None):
    from zoo import ZOO  # takes seconds

    model, make_inputs = ZOO[name]()
    for module in model.to(device).modules():  # batch statistics, but no dropout
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    twin = copy.deepcopy(model)
    fast = front_end(twin) if front_end else torch.compile(twin, backend="shapefuse", dynamic=True)
    if mark:
        fast.register_forward_pre_hook(mark)
    for shape in shapes:
        inputs = [x.to(device) for x in make_inputs(*shape)]
        got, want = step(twin, fast, inputs), step(model, model, inputs)
        assert got.keys() == want.keys()
        # A gradient that is zero but for rounding is judged on the scale of the others.
        floor = 1e-6 * max(x.abs().max() for key, x in want.items() if "input" not in key)
        for key, expected in want.items():
            assert (got[key].shape, got[key].dtype) == (expected.shape, expected.dtype), key
            assert significant_strides(got[key]) == significant_strides(expected), key
            if not expected.is_floating_point():
                assert torch.equal(got[key], expected), key
                continue
            error = (got[key] - expected).abs().max()
            assert error <= 2e-4 * expected.abs().max() + floor, (key, shape)
    assert sf.stats()["fallbacks"] == {} or (front_end and name in ("vit", "dlrm"))
    assert sf.stats()["traces"] > 0


@pytest.mark.parametrize(("name", "target"), list(cases()), indirect=["target"])
def test_model_matches_eager(name, target, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    compare(name, device, SHAPES[name], fix_the_side if name == "swin" else None)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_swin_with_a_symbolic_side(target, device):
    compare("swin", device, SHAPES["swin"][:2])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["interpreter", "cuda"], indirect=True)
@pytest.mark.parametrize("name", [name for name in SHAPES if name != "mixtral"])
def test_model_matches_eager_under_jit(name, target, device, monkeypatch):
    """Mixtral's loop over its experts has a length that comes from data."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    compare(name, device, SHAPES[name], front_end=sf.jit)
    assert sf.stats()["traces"] == 1 or name in ("vit", "swin", "mamba")  # which branch on sizes
