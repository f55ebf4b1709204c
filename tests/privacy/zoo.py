"""Models for the tests, and plain autograd to compare with."""

import torch
from torch import nn
from torch.nn import functional as f

from wardsum.learning.models import CNN, MLP, RDBN


class Custom(nn.Module):
    """`forward(self, x)` over the given layers and parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def around(function, width=6):
    """A function of a hidden layer of 6 values, which returns `width` values."""
    return Custom(lambda m, x: m.b(function(m.a(x))), a=nn.Linear(6, 6), b=nn.Linear(width, 3))


def residual(m, x):
    h = m.a(x).relu_()
    h = h + f.relu(m.b(h))
    h += 1
    return m.c(h)


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    return model


def frozen():
    model = around(torch.tanh)
    model.a.weight.requires_grad_(False)
    model.b.bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(4))
    return model


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 2, groups=2, bias=False), nn.SiLU(), nn.AvgPool2d(2, 1)),
        *(nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten(), nn.Linear(12, 3)),
    )


def ready_cnn():
    model = CNN((1, 12, 12), 3)
    model[-2].p = 0  # Dropout's masks are secret, so autograd could not repeat them.
    return model


def signal():
    return nn.Sequential(
        *(nn.Conv1d(2, 4, 3, stride=2, dilation=2), nn.InstanceNorm1d(4, affine=True)),
        *(nn.MaxPool1d(2), nn.Conv1d(4, 4, 3, padding="same"), nn.AvgPool1d(2, 1)),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3)),
    )


def recurrent(layer, width):
    """Reads every step's output and every final state."""

    def forward(m, x):
        steps, last = m.layer(x if m.layer.batch_first else x.transpose(0, 1))
        states = last if isinstance(last, tuple) else [last]
        return m.out(torch.cat([part.reshape(1, -1) for part in (steps, *states)], 1))

    return Custom(forward, layer=layer, out=nn.Linear(width, 3))


MODELS = {
    "lstm": (lambda: recurrent(nn.LSTM(2, 4, batch_first=True), 20), (3, 2)),
    "logistic": (lambda: nn.Linear(6, 3), (6,)),
    "mlp": (lambda: MLP(6, 3, dropout=0), (6,)),
    "rdbn": (lambda: RDBN(34, 3, dropout=0), (34,)),
    "ready cnn": (ready_cnn, (1, 12, 12)),
    "residual": (
        lambda: Custom(residual, a=nn.Linear(6, 7), b=nn.Linear(7, 7), c=nn.Linear(7, 3)),
        (6,),
    ),
    "frozen": (frozen, (6,)),
    "tied": (tied, (6,)),
    "twice": (
        lambda: Custom(lambda m, x: m.b(m.a(m.a(x).tanh())), a=nn.Linear(6, 6), b=nn.Linear(6, 3)),
        (6,),
    ),
    "positions": (lambda: Custom(lambda m, x: m.a(x).mean(1), a=nn.Linear(6, 3)), (4, 6)),
    "penalised": (
        lambda: Custom(lambda m, x: m.a(x) * m.a.weight.square().sum(), a=nn.Linear(6, 3)),
        (6,),
    ),
    "layer norm": (
        lambda: nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)),
        (6,),
    ),
    "embedding": (
        lambda: Custom(
            lambda m, x: m.b(m.a((x.abs() * 2).long().clamp(max=4)).flatten(1)),
            a=nn.Embedding(5, 2, padding_idx=1),
            b=nn.Linear(12, 3),
        ),
        (6,),
    ),
    "cnn": (cnn, (2, 8, 8)),
    "frames": (
        lambda: Custom(
            lambda m, x: m.b(m.a(x.view(3, 2, 5, 5)).tanh().reshape(1, -1)),
            a=nn.Conv2d(2, 4, 3, stride=2, groups=2),
            b=nn.Linear(48, 3),
        ),
        (6, 5, 5),
    ),
    "enlarging": (
        lambda: nn.Sequential(
            nn.ConvTranspose2d(2, 3, (3, 2), stride=(2, 3), padding=(1, 0), output_padding=1),
            *(nn.Upsample(scale_factor=(2, 1)), nn.Flatten(), nn.Linear(3 * 12 * 6, 3)),
        ),
        (2, 3, 2),
    ),
    "signal": (signal, (2, 20)),
}


def built(name):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    return build(), shape


def rows(count, shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, *shape, generator=generator)
    return x, torch.randint(3, (count,), generator=generator)


def autograd_sum(model, names, x, y, patients, clip, loss=f.cross_entropy):
    parameters = [model.get_parameter(name) for name in names]
    total = 0
    for patient in patients.unique():
        own = (patients == patient).nonzero()
        mean = sum(loss(model(x[row]).float(), y[row]).sum() for row in own) / len(own)
        parts = torch.autograd.grad(mean, parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts]).double()
        total = total + gradient * (clip / gradient.norm()).clamp(max=1)
    return total.numpy()
