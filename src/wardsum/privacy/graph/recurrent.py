"""Recurrent layers, unrolled into allowed operations. The equations are those in torch's docs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The hidden state, and for an LSTM the cell state too.
Memory = tuple[Tensor, ...]
# Takes what the step's input and the hidden state each add to the gates.
Step = Callable[[Tensor, Tensor, Memory], Memory]

_PARTS_IN_A_CAT = 256


def _lstm_step(from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
    entry, forget, candidate, output = (from_input + from_hidden).chunk(4, 1)
    cell = forget.sigmoid() * memory[1] + entry.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
    gated = 2 * memory[0].shape[1]
    reset, update = (from_input + from_hidden)[:, :gated].sigmoid().chunk(2, 1)
    candidate = (from_input[:, gated:] + reset * from_hidden[:, gated:]).tanh()
    return (candidate + update * (memory[0] - candidate),)


def _plain_step(activate: Callable[[Tensor], Tensor]) -> Step:
    return lambda from_input, from_hidden, memory: (activate(from_input + from_hidden),)


def _one_direction(
    step: Step, x: Tensor, memory: Memory, weights: Sequence[Tensor], biased: bool, backward: bool
) -> tuple[Tensor, Memory]:
    """`x` is (sequences, steps, features). Steps lie side by side, where slices cost least."""
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias, *projection = rest if biased else (None, None, *rest)
    length = x.shape[1]
    from_inputs = functional.linear(x, input_weight, input_bias).flatten(1).chunk(length, 1)
    outputs = []
    for from_input in reversed(from_inputs) if backward else from_inputs:
        memory = step(from_input, functional.linear(memory[0], hidden_weight, hidden_bias), memory)
        if projection:
            memory = (functional.linear(memory[0], *projection), memory[1])
        outputs.append(memory[0])
    if backward:
        outputs.reverse()
    starts = range(0, length, _PARTS_IN_A_CAT)
    joined = torch.cat([torch.cat(outputs[i : i + _PARTS_IN_A_CAT], 1) for i in starts], 1)
    return joined.reshape(len(x), length, -1), memory


def _layers(step: Step, x: Tensor, start: Any, weights: Any, *settings: Any) -> tuple[Tensor, ...]:
    if isinstance(settings[0], list):
        raise ValueError("a packed sequence's shape depends on values. Pad it, and use a mask")
    biased, layers, dropout, training, bidirectional, batch_first = settings
    starts = [start] if isinstance(start, Tensor) else start
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    x = x if batch_first else x.transpose(0, 1)
    last = []
    for layer in range(layers):
        if layer:
            x = functional.dropout(x, dropout, training)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own, memory = (
                weights[index * each : (index + 1) * each],
                tuple(s[index] for s in starts),
            )
            output, memory = _one_direction(step, x, memory, own, biased, backward=direction == 1)
            outputs.append(output)
            last.append(memory)
        x = torch.cat(outputs, 2)
    return x if batch_first else x.transpose(0, 1), *map(torch.stack, zip(*last, strict=True))


def _cell(
    step: Step,
    x: Tensor,
    start: Any,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Tensor | Memory:
    memory = (start,) if isinstance(start, Tensor) else tuple(start)
    from_hidden = functional.linear(memory[0], hidden_weight, hidden_bias)
    memory = step(functional.linear(x, input_weight, input_bias), from_hidden, memory)
    return memory[0] if isinstance(start, Tensor) else memory


_STEPS = {
    "gru": _gru_step,
    "lstm": _lstm_step,
    "rnn_relu": _plain_step(torch.relu),
    "rnn_tanh": _plain_step(torch.tanh),
}
RECURRENT: dict[str, Callable[..., Any]] = {
    **{name: partial(_layers, step) for name, step in _STEPS.items()},
    **{f"{name}_cell": partial(_cell, step) for name, step in _STEPS.items()},
}
