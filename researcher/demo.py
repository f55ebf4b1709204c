"""The study of `wardsum demo`: a ready model, and a training function for the owners to review."""

import torch

import wardsum as ws


@ws.training_function
def train(model: torch.nn.Module, data: ws.Data, round: ws.Round) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=getattr(model, "learning_rate", 1e-3))
    for _ in range(3):
        for x, y in data.batches(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()


study = ws.Study(
    name="demo",
    purpose="Show how hospitals train one diagnostic model without sharing a record.",
    dataset="breast-cancer",
    label="diagnosis",
    model=ws.models.Logistic,
    train=train,
)
