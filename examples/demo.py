"""Runs DistilGPT-2 through torch.compile on batches of many shapes, beside eager PyTorch."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers

import shapefuse as sf

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "The ferry leaves at dawn, so pack your bag tonight and set the",
    "She counted the stairs twice and still came up one",
    "A compiler turns a program that people can read into one that a machine can",
    "It was raining",
    "After the long winter, the river rose over its banks, carried off the old wooden bridge, "
    "and left the two halves of the village to shout their news across the",
    "Bread needs only flour, water, salt and",
    "The museum's oldest map shows an island that no sailor has ever been able to",
    "When the orchestra stopped, nobody in the hall dared to",
    "To find the area of a rectangle, multiply its width by its",
]
BATCHES = [(0, 3), (3, 5), (5, 9), (1, 3), (0, 9), (6, 8), (4, 5), (3, 4)]  # slices of SENTENCES
LARGEST_ERROR = 1e-4  # as a share of the largest logit


def load() -> tuple[torch.nn.Module, Callable[[str], list[int]], Callable[[int], str]]:
    """The model, and functions from text to tokens and from a token to text."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError:
        print(f"{MODEL} cannot be downloaded, so this uses random weights and a token a byte.")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        return model, lambda text: list(text.encode()), lambda token: f"<{token}>"
    return model, tokenizer.encode, tokenizer.decode


def padded(rows: list[list[int]], device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and a mask of the real ones."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1)
    return ids.clamp(min=0).to(device), (ids >= 0).long().to(device)


def milliseconds(run: Callable[..., torch.Tensor], *inputs: torch.Tensor, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run(*inputs)[0, 0, 0].item()  # waits for a GPU
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, encode, decode = load()
    model.to(device).eval()

    def eager(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, attention_mask=mask, use_cache=False).logits

    fast = torch.compile(eager, backend="shapefuse", dynamic=True)
    print(f"DistilGPT-2 on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    print("batch length   error  traces  built  launches  first ms  then ms  eager ms  next word")
    errors = []
    for start, stop in BATCHES:
        rows = [encode(sentence) for sentence in SENTENCES[start:stop]]
        inputs, before = padded(rows, device), sf.stats()
        first = milliseconds(fast, *inputs, repeats=1)
        traces, built, launches = (
            sf.stats()[count] - before[count] for count in ("traces", "builds", "launches")
        )
        got, want = fast(*inputs), eager(*inputs)
        errors.append(((got - want).abs().max() / want.abs().max()).item())
        ours, theirs = (milliseconds(run, *inputs, repeats=5) for run in (fast, eager))
        word = decode(int(got[0, len(rows[0]) - 1].argmax()))
        print(
            f"{len(rows):5}{got.shape[1]:7}{errors[-1]:8.0e}{traces:8}{built:7}{launches:10}"
            f"{first:10.0f}{ours:9.1f}{theirs:10.1f}  ...{SENTENCES[start][-20:]} [{word.strip()}]",
            flush=True,
        )
    print("The error is a share of the largest logit. PyTorch's tracer repeats for a batch of one.")
    for name, count in sf.stats().items():
        print(f"{name}: {count}")
    if not all(error <= LARGEST_ERROR for error in errors) or sf.stats()["fallbacks"]:
        sys.exit("The logits differ from eager's, or an operator fell back.")


if __name__ == "__main__":
    main()
