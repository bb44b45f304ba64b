"""Exports a decoding step of SmolLM2 for decode.c, and prints the token ids of a prompt.

python export_smollm2.py smollm2.sfb "The capital of France is"
"""

import sys

import torch
import transformers as hf

import shapefuse as sf

NAME, MOST_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
config = model.config
cache = hf.StaticCache(config, max_cache_len=MOST_TOKENS)
cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, "cpu")


def next_token(ids):
    """The cache and its length are updated in place, so they live in the loaded program."""
    return model(ids, past_key_values=cache, logits_to_keep=1).logits[0, -1].argmax()


path, prompt = sys.argv[1:]
example = torch.ones(1, 8, dtype=torch.long)
sf.mark_static(example, 0)
sf.mark_dynamic(example, 1, min=1, max=MOST_TOKENS)
sf.export(next_token, (example,), path)
print(*hf.AutoTokenizer.from_pretrained(NAME)(prompt).input_ids)
