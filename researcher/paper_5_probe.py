"""Paper 5's hospitals, each adding noise at its own ε, with a probe in place of its 64 features.

It needs the `vision` extra. The noise is Gaussian, so unlike the paper's it has a δ.
"""

import wardsum as ws

EPSILONS = [0.8, 0.9, 1.2, 0.7, 1.0, 0.85, 0.95, 1.1, 0.75, 1.05]

study = ws.Study(
    name="paper-5-probe",
    purpose="Screen images for one disease, with a privacy budget set by each hospital.",
    dataset="pneumonia",
    label="label",
    model=ws.models.Probe,
    privacy=ws.DPSGD(
        epsilon={f"data@hospital-{n:02}.example": each for n, each in enumerate(EPSILONS, 1)},
        delta=1e-5,
    ),
)
