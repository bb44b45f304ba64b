"""Exports the MiniLM sentence embedder for embed.c, and prints the token ids of a sentence.

python export_minilm.py minilm.sfb "A sentence to embed."
"""

import sys

import torch
import transformers as hf

import shapefuse as sf

NAME = "sentence-transformers/all-MiniLM-L6-v2"
encoder = hf.AutoModel.from_pretrained(NAME).eval()


def embed(ids, mask):
    states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


path, sentence = sys.argv[1:]
example = torch.ones(2, 16, dtype=torch.long), torch.ones(2, 16, dtype=torch.long)
for x in example:
    sf.mark_dynamic(x, 0, min=1, max=256)
    sf.mark_dynamic(x, 1, min=1, max=512)
sf.export(embed, example, path)
print(*hf.AutoTokenizer.from_pretrained(NAME)(sentence).input_ids)
