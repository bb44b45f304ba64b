"""The operators of nn.LSTM, nn.GRU and nn.RNN.

Called whole, one trace serves every length. A bundle cannot call them, and holds their steps.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

WHOLE = frozenset((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input))


def like_results(x: Tensor, state: Tensor | Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """PyTorch has no fake kernel for these, other than their loop."""
    *_, is_bidirectional, _ = settings
    states = [state] if isinstance(state, Tensor) else state
    width = states[0].shape[-1] * (1 + is_bidirectional)
    return x.new_empty([*x.shape[:-1], width]), *(x.new_empty(each.shape) for each in states)


def lstm_layer(x: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    """One direction of one layer, which PyTorch leaves to oneDNN. The last result is scratch."""
    from_input, from_hidden, *biases, hidden, cell, is_reversed = operands[:7]
    has_biases = operands[11]
    steps = F.linear(x, from_input, biases[0] + biases[1] if has_biases else None).unbind()
    outputs = []
    for step in reversed(steps) if is_reversed else steps:
        admit, keep, new, show = (step + F.linear(hidden, from_hidden)).chunk(4, -1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
        hidden = show.sigmoid() * cell.tanh()
        outputs.append(hidden.reshape(x.shape[1], -1))
    return torch.stack(outputs[::-1] if is_reversed else outputs), hidden, cell, x.new_empty(0)
