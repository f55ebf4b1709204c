"""From a model and its loss to a graph, with no data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from wardsum.errors import refuse_all
from wardsum.privacy.graph.builder import Builder, memory
from wardsum.privacy.graph.operations import Shape
from wardsum.privacy.graph.recorder import MUTATION, Recorder, ValueWatcher
from wardsum.privacy.graph.spec import MAX_NODES, Graph, Node, Source, Weight, problems
from wardsum.record import explained

Loss = Callable[[Tensor, Tensor], Tensor]
Finish = Callable[[Tensor], Tensor]

_HEADING = "The model cannot be trained with DP-SGD:"
_REMEDY = "Change the model as each line says, or use UpdateNoise, which takes any code."


def trace(
    model: nn.Module,
    input_shape: Sequence[int],
    classes: int,
    loss: Loss | None = None,
    finish: Finish = lambda output: output,
    label: Tensor | None = None,
) -> Graph:
    """Record `model` and `loss(logits, y)`, cross-entropy by default, on one made-up row.

    `finish` turns the model's output into logits; a given `loss` takes the output as it is.
    `label` is one row's `y`, by default a class number.
    The model is left as it was. One error lists everything that stands in the way.
    """
    shape = (1, *input_shape)
    found = [
        f"{name or 'The model'} keeps running statistics. "
        "Use GroupNorm in place of BatchNorm, and leave track_running_stats off."
        for name, module in model.named_modules()
        if getattr(module, "track_running_stats", False)
    ]
    loss = loss or (lambda output, y: nn.functional.cross_entropy(finish(output), y))
    label = torch.zeros(1, dtype=torch.int64) if label is None else label
    training = _form(model, shape, label, classes, finish, loss, found)
    prediction = _form(model, shape, label, classes, finish, None, found)
    refuse_all(_HEADING, list(dict.fromkeys(found)), _REMEDY)
    trained = {node.name for node in training if isinstance(node, Weight)}
    read = trained | {node.name for node in prediction if isinstance(node, Weight)}
    with explained("The model's graph", "Use a smaller model."):
        graph = Graph(
            input_shape=shape[1:],
            label_shape=label.shape[1:],
            classes=classes,
            state={name: tuple(t.shape) for name, t in _state(model).items() if name in read},
            trainable={
                name: tuple(parameter.shape)
                for name, parameter in model.named_parameters()
                if parameter.requires_grad and name in trained
            },
            training=training,
            prediction=prediction,
        )
    refuse_all(_HEADING, problems(graph), _REMEDY)
    return graph


def _form(
    model: nn.Module,
    shape: Shape,
    label: Tensor,
    classes: int,
    finish: Finish,
    loss: Loss | None,
    found: list[str],
) -> tuple[Node, ...]:
    """The training form if there is a loss, else the prediction form. Adds to `found`."""
    builder = Builder()
    x, y = torch.zeros(shape), torch.zeros_like(label)
    builder.bind(x, builder.append(Source(kind="x"), shape))
    builder.bind(y, builder.append(Source(kind="y"), tuple(y.shape)))
    for name, tensor in _state(model).items():
        builder.bind(tensor, builder.append(Weight(name=name), tuple(tensor.shape)))
    tensors = [*model.named_parameters(), *model.named_buffers()]
    recorder = Recorder(builder, {memory(tensor): name for name, tensor in tensors})
    try:
        with (
            _borrowed(model, loss is not None, found),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(),
            ValueWatcher(recorder),
            recorder,
        ):
            output = model(x)
            if not isinstance(output, Tensor) or finish(output).shape != (1, classes):
                found.append(f"The model must return logits of shape (1, {classes}) for one row.")
                return ()
            if loss is None:
                output = finish(output)
            else:
                output = loss(output, y)
                if not isinstance(output, Tensor) or output.numel() != 1:
                    found.append("The loss must return a tensor that holds one number.")
                    return ()
        form = builder.form(builder.reshape(output, () if loss else (1, classes)))
        if len(form) > MAX_NODES:
            found.append(
                f"It takes over {MAX_NODES:,} operations for one row. Use fewer layers or, "
                "before a recurrent layer, shorten the sequence with a strided convolution."
            )
        return form
    except Exception as error:
        # After one problem the run is on made-up results, and its failure may mean nothing.
        if not recorder.problems:
            found.append(f"It fails on one row of shape {shape}: {type(error).__name__}: {error}")
        return ()
    finally:
        found += recorder.problems


def _state(model: nn.Module) -> dict[str, Tensor]:
    """The state_dict's tensors; one that is tied to several names keeps the first."""
    stored = model.state_dict().keys()
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in tensors if name in stored}


@contextmanager
def _borrowed(model: nn.Module, training: bool, found: list[str]) -> Iterator[None]:
    """Set the model's mode, and afterwards put back its modes and any buffer that it replaced."""
    before = [
        (path, module, module.training, dict(module.named_buffers(recurse=False)))
        for path, module in model.named_modules()
    ]
    model.train(training)
    try:
        yield
    finally:
        for path, module, mode, buffers in before:
            module.training = mode
            for name, buffer in buffers.items():
                if getattr(module, name) is not buffer:
                    found.append(MUTATION.format(f"{path}.{name}".lstrip(".")))
                    setattr(module, name, buffer)
