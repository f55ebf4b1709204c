"""Paper 1: a residual deep belief network under Paillier, over ten hospitals."""

import torch

import wardsum as ws


@ws.training_function
def train(model: torch.nn.Module, data: ws.Data, round: ws.Round) -> None:
    ws.fit(model, data, round, epochs=5, batch_size=64, learning_rate=1e-3, anneal=False)


study = ws.Study(
    name="paper-1",
    purpose="Diagnose skin diseases with a deep belief network that the hospitals train together.",
    dataset="dermatology",
    label="disease",
    model=ws.models.RDBN,
    train=train,
    rounds=100,
    encryption=ws.Paillier(bits=2048),
)
