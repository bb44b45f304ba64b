"""Times the real MiniLM sentence embedder on a CPU, as a service would run it.

    python embed.py eager onnxruntime bundle shapefuse:jit

`onnxruntime` runs the published ONNX file, and `bundle` what `sf.export` wrote. contenders.py
explains the other names. Needs the model hub. Every result is compared with eager's.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from contenders import compile_for

# kernels.py, beside this script, would hide the `kernels` package that transformers imports.
sys.path.append(sys.path.pop(0))

import transformers as hf
from huggingface_hub import hf_hub_download

import shapefuse as sf

SHAPES = [(8, 40), (1, 12), (32, 101), (3, 250)]


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return pooled(self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state, mask)


def pooled(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(
        (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    )


def batch(rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows from the full length down to about half of it."""
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] * length // (2 * rows)
    return torch.randint(1000, 30000, (rows, length)) * mask, mask.long()


def build(contender: str, model: Embedder) -> Callable[..., Any]:
    if contender == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options
        )

        def call(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            feed = {
                "input_ids": ids.numpy(),
                "attention_mask": mask.numpy(),
                "token_type_ids": np.zeros_like(ids.numpy()),
            }
            return pooled(torch.from_numpy(session.run(None, feed)[0]), mask)

        return call
    if contender == "bundle":
        with tempfile.TemporaryDirectory() as folder:
            sf.export(model, batch(*SHAPES[0]), f"{folder}/minilm")
            loaded = sf.load(f"{folder}/minilm")
        return lambda ids, mask: torch.from_numpy(loaded(ids.numpy(), mask.numpy()))
    return compile_for(contender, model)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contenders", nargs="+")
    model, batches = Embedder(), [batch(*shape) for shape in SHAPES]
    for contender in parser.parse_args().contenders:
        call, medians = build(contender, model), []
        for args in batches:
            torch.testing.assert_close(call(*args), model(*args), rtol=1e-3, atol=1e-4)
            times = []
            for _ in range(11):
                start = time.perf_counter()
                call(*args)
                times.append(time.perf_counter() - start)
            medians.append(1e3 * statistics.median(times))
        cells = "".join(f"{ms:8.2f}" for ms in medians)
        print(f"{contender:16}{cells}   geomean {statistics.geometric_mean(medians):.2f} ms")
        del call


if __name__ == "__main__":
    main()
