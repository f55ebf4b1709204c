"""The quick products agree with torch's own, and round a row alike wherever it lies."""

import random

import torch
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from wardsum.privacy.graph.products import filter_gradients, shared_linear
from wardsum.privacy.graph.run import steady_arithmetic


def through(layer, x, gradient, weight, bias):
    x = x.clone().requires_grad_()
    result = layer(x, weight, bias)
    return torch.cat([result, *torch.autograd.grad(result, x, gradient)], -1)


def test_a_shared_linear_layer():
    torch.manual_seed(0)
    choose = random.Random(0).choice
    for _ in range(30):
        rows = choose([32, 64, 128]), *choose([(), (), (3,)])
        inputs, outputs = (choose([16, 48, 80, 256]) for _ in range(2))
        x, gradient = torch.randn(*rows, inputs), torch.randn(*rows, outputs)
        layer = torch.randn(outputs, inputs), choose([None, torch.randn(outputs)])
        order = torch.randperm(len(x))
        with steady_arithmetic():
            found = through(shared_linear, x, gradient, *layer)
            assert found[order].equal(through(shared_linear, x[order], gradient[order], *layer))
        wanted = through(functional.linear, x, gradient, *layer)
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)


def by_row(x, gradient, shape, window):
    with steady_arithmetic():
        found = filter_gradients(x.flatten(0, 1), gradient.flatten(0, 1), shape, len(x), window)
    return found.reshape(len(x), shape[0], *shape[2:], shape[1]).movedim(-1, 2)


def test_each_rows_gradient_of_a_filter():
    torch.manual_seed(0)
    choose = random.Random(0).choice
    for _ in range(60):
        groups, channels, side = choose([1, 1, 3]), choose([1, 3, 16]), choose([5, 13])
        shape = groups * choose([1, 2, 7]), channels, choose([1, 2, 3]), choose([1, 3])
        choices = {"stride": [1, 2, 9], "padding": [0, 1], "dilation": [1, 2]}
        window = {name: (choose(sizes), choose(sizes)) for name, sizes in choices.items()}
        window["groups"] = groups
        x = torch.randn(32, choose([1, 2]), groups * channels, side, side + 1)
        gradient = torch.randn(32, *torch.conv2d(x[0], torch.zeros(shape), **window).shape)
        found, order = by_row(x, gradient, shape, window), torch.randperm(32)
        assert found[order].equal(by_row(x[order], gradient[order], shape, window))
        wanted = conv2d_weight(x[-1], shape, gradient[-1], **window)
        torch.testing.assert_close(found[-1], wanted, atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(by_row(x[-1:], gradient[-1:], shape, window)[0], wanted)
