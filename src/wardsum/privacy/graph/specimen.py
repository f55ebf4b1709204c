"""A small graph that uses every allowed operation."""

from wardsum.privacy.graph.operations import BINARY, UNARY
from wardsum.privacy.graph.spec import Call, Constant, Graph, Node, Option, Source, Weight


def specimen() -> Graph:
    image = (1, 2, 4, 4)
    state = {"filter": (2, 2, 1, 1), "table": (3, 1), "weight": (2, 32), "bias": (2,)}
    nodes: list[Node] = [Source(kind="x"), Constant(shape=(), data=bytes(4))]
    nodes += [Weight(name=name) for name in state]
    x, zero, kernel, table, weight, bias = range(len(nodes))

    def call(operation: str, *inputs: int, **options: Option) -> int:
        nodes.append(Call(operation=operation, inputs=inputs, options=options))
        return len(nodes) - 1

    h = call("conv2d", x, kernel, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1)
    branches = [call(name, h) for name in UNARY] + [call(name, h, x) for name in BINARY]
    branches += [call(name, h, dim=1) for name in ("log_softmax", "softmax")]
    branches += [call(name, h, dim=(1,)) for name in ("amax", "mean")]
    branches += [
        call(name, h, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1))
        for name in ("avg_pool2d", "max_pool2d")
    ]
    branches += [
        call("adaptive_avg_pool2d", h, output_size=(1, 1)),
        call("expand", call("slice", h, dim=1, start=0, end=1, step=1), size=image),
        call("gather", h, x, dim=1),
        call("gelu", h, approximate="none"),
        call("layer_norm", h, eps=1e-5),
        call("matmul", h, call("permute", h, dims=(0, 1, 3, 2))),
        call("pow", h, exponent=2),
        call("reshape", call("embedding", table, x), shape=image),
        call("sum", call("cat", h, x, dim=1), dim=(1,)),
        call("where", x, h, zero),
    ]
    for branch in branches:
        h = call("add", h, branch)
    logits = call("linear", call("reshape", h, shape=(1, 32)), weight, bias)
    prediction = tuple(nodes)
    nodes.append(Source(kind="y"))
    label = call("reshape", len(nodes) - 1, shape=(1, 1))
    call("reshape", call("gather", call("dropout", logits, p=0.5), label, dim=1), shape=())
    return Graph(
        input_shape=image[1:],
        classes=2,
        state=state,
        trainable=state,
        training=tuple(nodes),
        prediction=prediction,
    )
