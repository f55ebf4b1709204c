"""Paper 2's patients, noise and shares, with boosted trees in place of its network.

Every column costs budget, so it reads only the kinds that clinical scores of readmission use.
"""

import wardsum as ws

study = ws.Study(
    name="paper-2-trees",
    purpose="Predict which patients with diabetes are readmitted within 30 days.",
    dataset="diabetes-130",
    label="readmitted == '<30'",
    features=[
        "age",
        "admission_type",
        "discharge_disposition",
        "time_in_hospital",
        "number_emergency",
        "number_inpatient",
        "number_diagnoses",
        "diag_1",
    ],
    model=ws.models.BoostedTrees(trees=160),
    encryption=ws.Shares(),
    privacy=ws.DPSGD(epsilon=1, delta=1e-5, noise="shared"),
)
