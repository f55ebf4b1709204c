"""Paper 2: noise shared among 100 sites, and sums split over three auxiliary aggregators."""

from functools import partial

import wardsum as ws

study = ws.Study(
    name="paper-2",
    purpose="Predict which patients with diabetes are readmitted within 30 days.",
    dataset="diabetes-130",
    label="readmitted == '<30'",
    model=partial(ws.models.MLP, hidden=(64, 24)),
    rounds=50,
    encryption=ws.Shares(),  # ws.Shares(encryption=ws.Paillier()) also encrypts each share.
    privacy=ws.DPSGD(epsilon=1, delta=1e-5, noise="shared", learning_rate=6),
)
