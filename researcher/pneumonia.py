"""A small convolutional network on chest X-rays."""

import wardsum as ws

study = ws.Study(
    name="pneumonia",
    purpose="Detect pneumonia in children's chest X-rays.",
    dataset="pneumonia",
    label="label",
    model=ws.models.CNN,
    class_weights="balanced",
    encryption=ws.Masks(),
)
