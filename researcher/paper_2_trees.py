"""Paper 2's patients, noise and shares, with boosted trees in place of its network."""

import wardsum as ws

study = ws.Study(
    name="paper-2-trees",
    purpose="Predict which patients with diabetes are readmitted within 30 days.",
    dataset="diabetes-130",
    label="readmitted == '<30'",
    model=ws.models.BoostedTrees,
    encryption=ws.Shares(),
    privacy=ws.DPSGD(epsilon=1, delta=1e-5, noise="shared"),
)
