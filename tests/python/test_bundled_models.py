"""Bundles of published architectures, run where PyTorch and the compilers cannot be reached."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import shapefuse as sf

hf = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)]

SERVE = """
import sys
sys.modules["torch"] = None
import numpy as np
import shapefuse as sf

model = sf.load(sys.argv[1])
for path in sys.argv[2:]:
    np.save(path + ".npy", model(*np.load(path).values()))
assert model.target and not sf.stats()["builds"]
"""


def text(batch, length):
    lengths = torch.randint(1, length + 1, (batch, 1))
    return torch.randint(30000, (batch, length)), (torch.arange(length) < lengths).long()


def minilm():
    config = hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return hf.BertModel(config), text, [(2, 16), (1, 1), (7, 131)], {0: (1, 64), 1: (1, 512)}


def distilgpt2():
    model = hf.GPT2Model(hf.GPT2Config(n_layer=6, use_cache=False))
    return model, text, [(2, 16), (1, 1), (3, 201)], {0: (1, 64), 1: (1, 1024)}


def resnet18():
    config = hf.ResNetConfig(depths=[2] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512])
    sizes = [(2, 3, 64, 96), (1, 3, 224, 224), (5, 3, 75, 131)]
    bounds = {0: (1, 64), 2: (64, 512), 3: (64, 512)}
    return hf.ResNetModel(config), lambda *size: [torch.randn(size)], sizes, bounds


def whisper_encoder():
    sizes = [(2, 80, 3000), (1, 80, 3000), (3, 80, 3000)]
    encoder = hf.WhisperModel(hf.WhisperConfig()).encoder
    return encoder, lambda *size: [torch.randn(size)], sizes, {0: (1, 16)}


@pytest.mark.parametrize("architecture", [minilm, distilgpt2, resnet18, whisper_encoder])
@torch.no_grad()
def test_a_bundle_matches_eager_at_other_sizes(architecture, device, tmp_path):
    torch.manual_seed(0)
    model, inputs, (exported, *others), bounds = architecture()

    def states(x, mask=None):
        return model(x, **({} if mask is None else {"attention_mask": mask})).last_hidden_state

    example = [x.to(device) for x in inputs(*exported)]
    for x in example:
        sf.mark_static(x, [axis for axis in range(x.dim()) if axis not in bounds])
        for axis, (least, most) in bounds.items():
            sf.mark_dynamic(x, axis, min=least, max=most)
    model.eval().to(device)
    sf.export(states, tuple(example), tmp_path / "model.sfb")

    calls = {tmp_path / f"{i}.npz": inputs(*size) for i, size in enumerate(others)}
    for path, arguments in calls.items():
        np.savez(path, *(x.numpy() for x in arguments))
    bare = {"PYTHONPATH": os.pathsep.join(sys.path), "SHAPEFUSE_CACHE_MAX_MB": "0"}
    bare |= dict.fromkeys(["SHAPEFUSE_CC", "SHAPEFUSE_NVRTC"], "absent")
    line = [sys.executable, "-c", SERVE, tmp_path / "model.sfb", *calls]
    subprocess.run(line, env=os.environ | bare, check=True)
    model.cpu()
    for path, arguments in calls.items():
        got = torch.from_numpy(np.load(f"{path}.npy"))
        torch.testing.assert_close(got, states(*arguments), rtol=1e-4, atol=1e-4)
