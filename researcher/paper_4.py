"""Paper 4: a federated VAE, then a random forest grown from summed histograms of its features."""

import wardsum as ws

study = ws.Study(
    name="paper-4",
    purpose="Detect pneumonia in chest X-rays, learning the features without labels.",
    dataset="pneumonia",
    label="label",
    model=ws.models.VAEForest,
    labelled=1,  # 0.1 grows the forest from a tenth of the labels.
    encryption=ws.Masks(),
)
