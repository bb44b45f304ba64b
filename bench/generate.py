"""Times Hugging Face's own `generate` on a model of Llama 3.2 1B's sizes, with its static cache.

    python generate.py eager inductor shapefuse

Only the back end's name is changed from what `generate` does by default. Needs a GPU.
"""

import sys
import time

import torch
from contenders import turn

# kernels.py, beside this script, would hide the `kernels` package that transformers imports.
sys.path.append(sys.path.pop(0))

import transformers as hf

NEW_TOKENS = 128


def measure(model: hf.LlamaForCausalLM, contender: str) -> str:
    compiled = {
        "cache_implementation": "static",
        "compile_config": hf.CompileConfig(backend=contender),
    }

    def run() -> float:
        prompt, start = torch.randint(50000, (1, 100), device="cuda"), time.perf_counter()
        model.generate(
            prompt,
            max_new_tokens=NEW_TOKENS,
            min_new_tokens=NEW_TOKENS,
            do_sample=False,
            pad_token_id=0,
            **({} if contender == "eager" else compiled),
        ).tolist()
        return time.perf_counter() - start

    torch.compiler.reset()
    with turn(alone=False):
        first, _ = run(), run()
    with turn(alone=True):
        return f"first {first:5.1f} s  {1e3 * run() / NEW_TOKENS:5.2f} ms a token"


def main() -> None:
    config = hf.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with turn(alone=False), torch.device("cuda"):
        model = hf.LlamaForCausalLM(config).bfloat16().eval()
    for contender in sys.argv[1:]:
        print(f"{contender:16}{measure(model, contender)}", flush=True)


if __name__ == "__main__":
    main()
