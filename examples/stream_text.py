"""Streams a chat model's answer, with one compiled program for the prompt and for every token.

    python examples/stream_text.py "Why is the sky blue?" [--weights int4] [--check]

The model is HuggingFaceTB/SmolLM2-135M-Instruct (270 MB, from Hugging Face), or any other of
Llama's architecture that --model names. Needs PyTorch and transformers.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import shapefuse as sf

GROUP = 32  # the 4-bit weights that share a scale


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        scale = weight.float().abs().amax(1).clamp(min=1e-8) / 127
        self.levels = nn.Buffer((weight / scale[:, None]).round().to(torch.int8))
        self.scale = nn.Buffer(scale.to(weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.levels.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """Each group's weight of largest magnitude becomes level -8."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups = weight.float().unflatten(1, (-1, GROUP))
        scale = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
        levels = ((groups / scale).nan_to_num().round() + 8).clamp(0, 15).byte().flatten(1)
        self.pairs = nn.Buffer(levels[:, ::2] | levels[:, 1::2] << 4)
        self.scale = nn.Buffer(scale.to(weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        levels = torch.stack([self.pairs & 15, self.pairs >> 4], -1).flatten(1).to(x.dtype) - 8
        return F.linear(x, (levels.unflatten(1, (-1, GROUP)) * self.scale).flatten(1))


def quantise(model: nn.Module, kind: type[Int8Linear | Int4Linear]) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and child.bias is None:
                setattr(parent, name, kind(child.weight))


class Step(nn.Module):
    """Takes in some tokens of one text, and gives the likeliest next one and its position."""

    def __init__(self, model: Any, capacity: int) -> None:
        super().__init__()
        self.model, self.head = model, model.config.head_dim
        like = model.model.norm.weight
        shape = (capacity, model.config.num_key_value_heads, self.head)
        self.caches = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in model.model.layers]
        self.places = torch.arange(capacity, device=like.device)
        self.cos, self.sin = (x[0] for x in model.model.rotary_emb(like, self.places[None]))

    def forward(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        def heads(x: Tensor) -> Tensor:
            return x.unflatten(1, (-1, self.head))

        def rotated(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return (
                x * self.cos[positions, None]
                + torch.cat([-high, low], -1) * self.sin[positions, None]
            )

        body, visible = self.model.model, self.places <= positions[:, None, None, None]
        x = body.embed_tokens(tokens)
        for layer, (keys, values) in zip(body.layers, self.caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            keys[positions] = rotated(heads(attention.k_proj(normed)))
            values[positions] = heads(attention.v_proj(normed))
            queries = rotated(heads(attention.q_proj(normed)))[:, :, None]
            past = (each.transpose(0, 1).expand(x.shape[0], -1, -1, -1) for each in (keys, values))
            seen = F.scaled_dot_product_attention(queries, *past, visible, enable_gqa=True)
            x = x + attention.o_proj(seen.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(body.norm(x[-1:])).argmax(-1), positions[-1:] + 1


def stream(model: Any, prompt: Tensor, count: int) -> Iterator[int]:
    step = sf.jit(Step(model, len(prompt) + count))
    tokens, positions = prompt, torch.arange(len(prompt), device=prompt.device)
    for _ in range(count):
        tokens, positions = step(tokens, positions)
        yield int(tokens)


def floor(model: Any) -> float:
    """The tokens a second at which the weights are read as fast as a large copy moves bytes."""
    parts = (*model.model.layers.state_dict().values(), *model.lm_head.state_dict().values())
    source = torch.ones(1 << 26, device=model.device)
    target, times = source.clone(), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)[0].item()
        times.append(time.perf_counter() - start)
    return 2 * source.nbytes / min(times) / sum(part.nbytes for part in parts)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", choices=["float", "bfloat16", "int8", "int4"], default="float")
    parser.add_argument("--tokens", type=int, default=100, help="the most to write")
    parser.add_argument("--check", action="store_true", help="compare with eager greedy decoding")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_half = options.weights == "bfloat16" or (options.weights != "float" and device == "cuda")
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(options.model)
    model: Any = hf.LlamaForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16 if is_half else torch.float32
    )
    model.to(device)
    if options.weights in ("int8", "int4"):
        quantise(model, Int8Linear if options.weights == "int8" else Int4Linear)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = prompt.to(device)

    written, times = [], [time.perf_counter()]
    streamer = hf.TextStreamer(tokenizer, skip_special_tokens=True)
    for token in stream(model, prompt.input_ids[0], options.tokens):
        times[-1] = time.perf_counter() - times[-1]
        written.append(token)
        streamer.put(torch.tensor([token]))
        if token == tokenizer.eos_token_id:
            break
        times.append(time.perf_counter())
    streamer.end()

    # The first two calls compile: for the prompt, and for one token.
    if steady := times[2 : len(written)]:
        rate = len(steady) / sum(steady)
        print(f"\n{rate:.0f} tokens a second on {device}; the memory allows {floor(model):.0f}.")
    if options.check:
        eager = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
        if eager[0, prompt.input_ids.shape[1] :].tolist() != written:
            raise SystemExit("The tokens differ from eager's.")
        print(f"All {len(written)} tokens equal eager's.")


if __name__ == "__main__":
    main()
