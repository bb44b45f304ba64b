"""Times convolutional models on a CPU, as bundles and in eager, which has oneDNN.

    python convolutions.py

The weights are random. Needs torchvision. Every result is compared with eager's.
"""

import tempfile
from functools import partial

import torch
import torchvision
from kernels import seconds
from torch import nn

import shapefuse as sf


def whisper_stem() -> nn.Module:
    first, second = nn.Conv1d(80, 384, 3, padding=1), nn.Conv1d(384, 384, 3, stride=2, padding=1)
    return nn.Sequential(first, nn.GELU(), second, nn.GELU())


MODELS = {
    "resnet18": (torchvision.models.resnet18, (3, 224, 224)),
    "mobilenet_v2": (torchvision.models.mobilenet_v2, (3, 224, 224)),
    "whisper_stem": (whisper_stem, (80, 3000)),
}


@torch.no_grad()
def main() -> None:
    for name, (make, shape) in MODELS.items():
        model = make().eval()
        with tempfile.TemporaryDirectory() as folder:
            sf.export(model, (torch.randn(2, *shape),), f"{folder}/{name}")
            bundle = sf.load(f"{folder}/{name}")
        for batch in 1, 8:
            x = torch.randn(batch, *shape)
            want = model(x)
            if not (torch.from_numpy(bundle(x.numpy())) - want).norm() < 1e-4 * want.norm():
                raise SystemExit(f"the bundle of {name} is wrong at batch {batch}")
            calls = partial(bundle, x.numpy()), partial(model, x)
            own, eager = (1e3 * seconds(call, "cpu") for call in calls)
            print(f"{name:14}batch {batch}: bundle {own:6.1f} ms, eager {eager:6.1f} ms")


if __name__ == "__main__":
    main()
