"""Paper 5: 64 averaged features an image, and Laplace noise at each hospital's own ε.

Each disease is a study of its own: `--data retina` runs the same one for retinopathy.
"""

import torch

import wardsum as ws

EPSILONS = [0.8, 0.9, 1.2, 0.7, 1.0, 0.85, 0.95, 1.1, 0.75, 1.05]


@ws.training_function
def train(model: torch.nn.Module, data: ws.Data, round: ws.Round) -> None:
    """One step on the shard's summed loss. The healthy are the fewer, so they weigh more."""
    weights = torch.ones(len(data.classes))
    weights[0] = 3
    torch.nn.functional.cross_entropy(model(data.x), data.y, weights, reduction="sum").backward()
    torch.optim.SGD(model.parameters(), lr=2).step()


study = ws.Study(
    name="paper-5",
    purpose="Screen images for one disease, with a privacy budget set by each hospital.",
    dataset="pneumonia",
    label="label",
    model=ws.models.PooledLogistic,
    train=train,
    rounds=1,
    privacy=ws.UpdateNoise(
        epsilon={f"data@hospital-{n:02}.example": each for n, each in enumerate(EPSILONS, 1)},
        mechanism="laplace",
        clip=20,
        shards=128,
        shard_seconds=0.25,  # A shard needs about 0.03 s of one core. A late one counts as zero.
    ),
)
