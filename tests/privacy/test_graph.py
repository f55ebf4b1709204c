"""A site gets the graph as JSON, from someone who need not have used the tracer."""

import base64
import json
import math
import random

import pytest
import torch
from pydantic import ValidationError

from tests.privacy.zoo import built
from wardsum.errors import WardsumError
from wardsum.privacy.gradients import PatientGradients, warm_up
from wardsum.privacy.graph.kernels import KERNELS
from wardsum.privacy.graph.operations import RULES
from wardsum.privacy.graph.run import ChunkRunner, Program, predict
from wardsum.privacy.graph.spec import MAX_CONSTANT_VALUES, MAX_NODES, Graph, problems
from wardsum.privacy.graph.specimen import specimen
from wardsum.privacy.graph.stacking import repeated, stack_shape
from wardsum.privacy.graph.trace import trace

X, WEIGHT = {"kind": "x"}, {"kind": "state", "name": "weight"}


def call(operation, *inputs, **options):
    return {"kind": "call", "operation": operation, "inputs": inputs, "options": options}


def constant(values, shape):
    return {
        "kind": "constant",
        "shape": shape,
        "data": base64.b64encode(bytes(4 * values)).decode(),
    }


def logistic(**changes):
    return json.dumps(json.loads(trace(*built("logistic"), 3).to_bytes()) | changes)


def predicting(*nodes):
    """Node 0 is the row, of shape (1, 6), and node 1 a weight of shape (3, 6)."""
    return {"prediction": [X, WEIGHT, *nodes, call("linear", 0, 1)]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version"),
        ({"code": "print()"}, "Extra inputs"),
        ({"training": []}, "at least 1"),
        ({"training": [X] * (MAX_NODES + 1)}, "at most 2048"),
        ({"input_shape": [1] * 7}, "at most 6"),
        ({"input_shape": [-1]}, "greater than"),
        ({"classes": 10**30}, "less than"),
        (predicting({"kind": "python"}), "does not match any of the expected tags"),
        (predicting(call("a" * 201, 0)), "at most 200"),
        (predicting(call("cat", *[0] * 257, dim=0)), "at most 256"),
        (predicting(call("pow", 0, exponent=math.nan)), "finite"),
        (predicting(call("reshape", 0, shape=[[[6]]])), "valid integer"),
    ],
)
def test_malformed_json_does_not_parse(changes, message):
    with pytest.raises(ValidationError, match=message):
        Graph.model_validate_json(logistic(**changes))


def test_deep_nesting_does_not_parse():
    with pytest.raises(ValidationError, match="recursion limit"):
        Graph.model_validate_json('{"training":' + "[" * 10**6)


WINDOW = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "groups": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            (predicting(call(name, 0)), "not allowed")
            for name in ("from_file", "add_", "nonzero", "batch_norm", "rand_like", "__class__")
        ),
        (predicting(call("neg", 2)), "not an earlier node"),
        (predicting(call("neg", -1)), "not an earlier node"),
        (predicting(call("neg", 0, 0)), "Unexpected positional"),
        (predicting(call("neg", 0, out=1)), "Unexpected keyword"),
        (predicting(call("sum", 0, dim=[-1])), "greater than or equal to 0"),
        (predicting(call("add", 0, 1), call("matmul", 2, 1)), "do not fit"),
        (predicting(call("expand", 0, size=[2**24, 6])), "too large"),
        (predicting(*[call("expand", 0, size=[2**22, 6])] * 11), "a row takes over"),
        (
            predicting(
                call("expand", 0, size=[1, 1, 2**15, 6]),
                call("expand", 0, size=[1, 1, 2**14, 6]),
                call("conv2d", 2, 3, **WINDOW),
            ),
            "a row takes over",
        ),
        (predicting(constant(1, [2])), "data do not fit"),
        (predicting(constant(MAX_CONSTANT_VALUES + 1, [MAX_CONSTANT_VALUES + 1])), "constants"),
        (predicting({"kind": "state", "name": "other"}), "not in the state"),
        (predicting({"kind": "y"}), "reads the label"),
        (predicting(call("dropout", 0, p=0.5)), "has dropout"),
        ({"prediction": [X]}, "ends in shape"),
        ({"training": [X]}, "ends in shape"),
        ({"trainable": {}}, "no trainable"),
        ({"trainable": {"weight": [6, 3]}}, "not in the state with that shape"),
        ({"state": {"weight": [3, 6], "bias": [3], "more": [2**24]}}, "has over"),
    ],
)
def test_an_unsafe_graph_is_never_run(changes, message):
    graph = Graph.model_validate_json(logistic(**changes))
    with pytest.raises(WardsumError, match=message):
        PatientGradients(graph)
    with pytest.raises(WardsumError, match=message):
        predict(graph, built("logistic")[0].state_dict(), torch.ones(1, 6))


def test_names_in_problems_cannot_drive_a_terminal():
    (problem,) = problems(Graph.model_validate_json(logistic(**predicting(call("\x1b[2J", 0)))))
    assert "[2J" in problem
    assert problem.isprintable()


def test_warming_up_runs_every_operation():
    assert specimen().operations == sorted(RULES)
    warm_up()


def mutated(chance):
    graph = json.loads(specimen().to_bytes())
    calls = [(i, node) for i, node in enumerate(graph["training"]) if node["kind"] == "call"]
    position, node = chance.choice([pair for pair in calls if pair[1]["operation"] != "add"])
    if node["options"] and chance.random() < 0.7:
        name = chance.choice(list(node["options"]))
        old = node["options"][name]
        new = [chance.randint(0, 4) for _ in range(6)]
        node["options"][name] = new[: len(old)] if isinstance(old, list) else new[0]
    else:
        node["inputs"][chance.randrange(len(node["inputs"]))] = chance.randrange(7)
    # The loss is then whatever that node gives, summed.
    graph["training"][position + 1 :] = []
    return graph


def test_a_graph_that_passes_has_the_inferred_shapes_and_raises_on_no_value():
    chance, passed = random.Random(0), 0
    extremes = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 1e-45, 0, -7])
    x = torch.stack([extremes.roll(shift).repeat(4) for shift in range(3)]).view(3, 2, 4, 4)
    y, patients = torch.tensor([-1, 0, 2**40]), torch.tensor([0, 1, 1])
    for _ in range(300):
        data = mutated(chance)
        graph = Graph.model_validate_json(json.dumps(data))
        try:
            program = Program(graph, graph.training)
        except ValueError:
            continue
        passed += 1
        state = {name: torch.ones(shape) for name, shape in graph.state.items()}
        masks = {
            i: repeated(torch.ones(program.shapes[i]), 3)
            for i, node in enumerate(data["training"])
            if node.get("operation") == "dropout"
        }
        result = ChunkRunner(program, 3)(state, {"x": x, "y": y.float()}, masks)
        shapes = [result(i).shape for i in range(len(program.nodes))]
        assert shapes == [stack_shape(shape, 3) for shape in program.shapes]
        last = len(shapes) - 1
        data["training"] += [
            call("reshape", last, shape=[math.prod(program.shapes[-1])]),
            call("sum", last + 1, dim=[0]),
            call("reshape", last + 2, shape=[]),
        ]
        gradients = PatientGradients(Graph.model_validate_json(json.dumps(data)))
        assert abs(gradients.clipped_sum(state, x, y, patients, 1, 100)).max() <= 200
    assert passed > 100


@pytest.mark.parametrize("count", [1, 7, 2**24 + 256, 2**25])
def test_an_index_never_passes_the_end_of_its_table(count):
    table = torch.zeros(1, 1).expand(1, count)
    hostile = torch.tensor([[-1e9, count - 1, count, 1e9, math.inf, -math.inf, math.nan]])
    assert KERNELS["gather"](table, hostile, dim=1).shape == hostile.shape


def test_a_dimension_that_operations_build_up_is_bounded():
    long = predicting(
        constant(1, [1, 1]),
        call("expand", 2, size=[1, 2**16 + 1]),
        call("cat", *[3] * 256, dim=1),
    )
    assert "a dimension is outside" in " ".join(
        problems(Graph.model_validate_json(logistic(**long)))
    )
