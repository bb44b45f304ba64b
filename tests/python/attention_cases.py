"""What the tests of attention share: seeded masks and score functions, and a check of gradients."""

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode


def positions(q, k):
    query, key = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return query[:, None], key


def random_integer(seeded, depth):
    """Source text over query, key, head, rows, columns, lengths and shift."""
    if not depth:
        return seeded.choice(["query", "key", "query", "key", "rows", "columns", "(query - key)"])
    a, b = (random_integer(seeded, seeded.randrange(depth)) for _ in range(2))
    n = seeded.choice([2, 7, 50, 128, 150])
    return seeded.choice(
        [f"({a} + {b})", f"({a} - {b})", f"({a} - {n})", f"({a} // {n})", f"({a} % {n})", f"(-{a})",
         f"{a}.abs()", f"torch.minimum({a}, {b})", f"({a} * {b})", f"({a} + shift)",
         f"({a} - lengths)", f"({a} + {n} * head)", f"{a}.to(torch.int8).long()",
         f"({a} * {2**61 + n})", f"torch.where({a} < {n}, {b}, {n})"]
    )  # fmt: skip


def random_mask(seeded, depth):
    if not depth:
        test = seeded.choice(["<", "<=", ">", ">=", "<", "==", "!="])
        a, b = (random_integer(seeded, seeded.randrange(3)) for _ in range(2))
        return f"({a} {test} {seeded.choice([b, b, 'lengths', 100])})"
    a, b = (random_mask(seeded, seeded.randrange(depth)) for _ in range(2))
    return seeded.choice(
        [f"({a} & {b})", f"({a} & {b})", f"({a} | {b})", f"({a} ^ {b})", f"(~{a})"]
    )


SCORES = [
    "s * 0.2",
    "8 * torch.tanh(s / 20)",
    "s / 5 - (query - key).abs() * 0.00390625",
    "s * 0.1 + bias",
    "torch.where(key < 9, s / 4, s.relu() / 8)",
    "(s * 0.3).sigmoid() * 3",
    "(s * bias).sin() + bias * 0.5",
    "s * 0.25 - (query - key).abs().float().log1p()",
    "s * 0.3 * torch.exp(-(query - key).abs() / (40 + 9 * head))",
    "s * 0.2 + bias.detach()[:, 0, (query - key + shift).clamp(-20, 30)]",
    "(s * 0.25).clamp(-1.5, 1.5) + torch.cos((query - key) * 0.125)",
]


def random_functions(seeded):
    """Two of `q, k, bias, rows, columns, lengths`: the scores, and where they are hidden."""
    names = "s, query, key, head, shift, bias, rows, columns, lengths"
    texts = seeded.choice(SCORES), f"~{random_mask(seeded, 2)}"

    def function(text):
        inner = eval(f"lambda {names}: {text}", {"torch": torch})

        def of_operands(q, k, *rest):
            head = torch.arange(q.shape[1], device=q.device)[:, None, None]
            return inner(q @ k.mT, *positions(q, k), head, k.shape[-2] - q.shape[-2], *rest)

        return of_operands

    return map(function, texts)


class _Matmuls(TorchDispatchMode):
    """Notes those that PyTorch computes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "mm" in op.__name__ or "attention" in op.__name__:
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


def _leaves(args, dtype=None):
    return [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in args]


def _gradients(output, args, seed):
    wanted = [x for x in args if x.requires_grad]
    return torch.autograd.grad(output, wanted, seed.to(output.dtype), materialize_grads=True)


def _results(function, leaves, seed):
    output = function(*leaves)
    return output, *_gradients(output, leaves, seed)


def _largest(x):
    return x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0


def check_gradients(function, compiled, *args, may_round=False):
    """Compares those of all the floats with float64, and returns them. Nothing larger than an
    argument may be saved, and no matmul left to PyTorch. Scores that may round as in eager, as they
    do before a sine, may have twice its error."""
    own, saved = _leaves(args), []
    compiled(*own)
    with saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        output = compiled(*own)
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    with _Matmuls() as matmuls:
        found = _gradients(output, own, seed)
    tolerance = 1e-5 if output.dtype is torch.float32 else 1.6e-2
    exact = _results(function, _leaves(args, torch.float64), seed)
    eager = _results(function, _leaves(args), seed) if may_round else exact
    for got, wanted, theirs in zip((output, *found), exact, eager, strict=True):
        allowed = max(tolerance * max(1, _largest(wanted)), 2 * _largest(theirs - wanted))
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=allowed, equal_nan=True)
    assert not matmuls.seen
    assert max(saved) <= max(x.numel() for x in (output, *args))
    return found
