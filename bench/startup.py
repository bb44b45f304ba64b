"""Times a new process from its first call until it has answered four batches of different shapes.

    python startup.py eager inductor shapefuse:compile shapefuse:jit [--only minilm]

contenders.py explains the names. Each runs twice with caches of its own: cold, and after a restart.
Importing the model's library and loading its weights are not counted; importing the compiler is.
Models have their published sizes and random weights. The last batch has one row. Every result is
compared with eager's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

# kernels.py, beside this script, would hide the `kernels` package that transformers imports.
sys.path.append(sys.path.pop(0))

SHAPES = [(4, 33), (2, 70), (7, 12), (1, 50)]
CACHES = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "SHAPEFUSE_CACHE_DIR"]
MODELS = ["minilm", "gpt2", "resnet"]


def build(name: str, device: str) -> tuple[Any, list[dict[str, Any]]]:
    import torch
    import transformers as hf

    torch.manual_seed(0)
    if name == "resnet":
        model = hf.ResNetModel(
            hf.ResNetConfig(depths=[2] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512])
        )
        batches = [{"pixel_values": torch.randn(b, 3, 64 + n, 96 + n)} for b, n in SHAPES]
    else:
        small_bert = hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        model = (
            hf.BertModel(small_bert)
            if name == "minilm"
            else hf.GPT2Model(hf.GPT2Config(use_cache=False))
        )
        batches = [
            {
                "input_ids": torch.randint(30000, (b, n)),
                "attention_mask": (torch.arange(n) < n - torch.arange(b)[:, None]).long(),
            }
            for b, n in SHAPES
        ]
    return model.eval().to(device), [
        {k: v.to(device) for k, v in batch.items()} for batch in batches
    ]


def child(name: str, contender: str) -> None:
    import torch
    from contenders import compile_for

    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    model, batches = build(name, "cuda" if torch.cuda.is_available() else "cpu")
    start = time.perf_counter()
    fast = compile_for(contender, model, reset=False)
    results = [fast(**batch).last_hidden_state.cpu() for batch in batches]
    taken = time.perf_counter() - start
    for got, batch in zip(results, batches, strict=True):
        torch.testing.assert_close(
            got, model(**batch).last_hidden_state.cpu(), rtol=2e-3, atol=2e-3
        )
    print(taken)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    for name in options.only:
        for contender in options.contenders:
            with tempfile.TemporaryDirectory() as folder:
                environment = os.environ | {variable: f"{folder}/{variable}" for variable in CACHES}
                command = [sys.executable, __file__, "--child", name, contender]
                cold, warm = (
                    float(subprocess.check_output(command, env=environment).split()[-1])
                    for _ in range(2)
                )
            print(f"{name:8}{contender:20}cold {cold:6.2f} s  restarted {warm:6.2f} s", flush=True)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
