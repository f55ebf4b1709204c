"""Kernels run on many rows at once, and must give each row what it would get alone."""

import itertools
import random

import pytest
import torch

from wardsum.privacy.graph.kernels import KERNELS
from wardsum.privacy.graph.operations import RULES
from wardsum.privacy.graph.spec import Call, result_shape
from wardsum.privacy.graph.specimen import specimen
from wardsum.privacy.graph.stacking import stack_shape, stacked_kernel

# Sides equal to the number of rows let a wrong broadcast pass silently.
ROWS = 2
SHAPES = [shape for rank in range(5) for shape in itertools.product((1, ROWS), repeat=rank)]
SHAPES += [(16,), (1, 16), (2, 16), *[(16, 16)] * 5]
EXAMPLES = {node.operation: node for node in specimen().training if isinstance(node, Call)}


def valid_calls(operation, chance):
    example = EXAMPLES[operation]
    for _ in range(3000):
        inputs = chance.choices(SHAPES, k=len(example.inputs))
        if operation == "linear":
            inputs[2] = inputs[1][:1]
        dim, shape = chance.randrange(4), chance.choice(SHAPES)
        varied = {
            "dim": (dim,) if isinstance(example.options.get("dim"), tuple) else dim,
            "dims": tuple(chance.sample(range(len(inputs[0])), len(inputs[0]))),
            "groups": chance.choice((1, 2)),
            "shape": shape,
            "size": shape,
        }
        options = {name: varied.get(name, value) for name, value in example.options.items()}
        call = Call(operation=operation, inputs=tuple(range(len(inputs))), options=options)
        try:
            result = result_shape(call, inputs)
        except ValueError:
            continue
        yield call, [*inputs, result] if operation == "dropout" else inputs, result


@pytest.mark.parametrize("operation", RULES)
def test_each_row_of_a_stack_gets_its_own_result(operation):
    torch.manual_seed(0)
    calls = list(itertools.islice(valid_calls(operation, random.Random(0)), 30))
    assert len(calls) > 10
    for call, inputs, result in calls:
        values = [2 * torch.rand(ROWS, *shape) for shape in inputs]
        for stacked in filter(any, itertools.product((False, True), repeat=len(inputs))):
            parts = list(zip(values, stacked, strict=True))
            found = stacked_kernel(call, inputs, list(stacked), result, ROWS)(
                *(x.reshape(stack_shape(x.shape[1:], ROWS)) if own else x[0] for x, own in parts)
            )
            alone = [
                KERNELS[operation](*(x[row if own else 0] for x, own in parts), **call.options)
                for row in range(ROWS)
            ]
            wanted = torch.stack(alone).reshape(stack_shape(result, ROWS))
            torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
