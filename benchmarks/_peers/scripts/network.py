"""Paper 1's network and its local training, in plain torch. Every system runs this same code."""

import torch
from torch import nn

INPUTS, CLASSES = 34, 6


class Network(nn.Module):
    def __init__(self, inputs=INPUTS, classes=CLASSES):
        super().__init__()
        self.first = nn.Linear(inputs, 256)
        self.rest = nn.ModuleList(nn.Linear(256, 256) for _ in range(4))
        self.dropout = nn.Dropout(0.5)
        self.output = nn.Linear(256, classes)

    def forward(self, x):
        x = self.dropout(self.first(x).relu())
        for layer in self.rest:
            x = x + self.dropout(layer(x).relu())
        return self.output(x)


def five_steps(model, x, y):
    optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-3, fused=True)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
