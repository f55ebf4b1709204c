"""Paper 3: EfficientNet-B0 under CKKS. It needs the `ckks` and `vision` extras.

Only the classifier is trained, on small images, so that it takes minutes without a GPU. The paper's
own setting is `size=224, frozen=0`; `MobileNetV2` and `ResNet50` take the same options.
"""

from functools import partial
from pathlib import Path

import wardsum as ws

weights = Path.home() / ".cache" / "wardsum" / "efficientnet-b0.safetensors"
if not weights.exists():
    weights.parent.mkdir(parents=True, exist_ok=True)
    ws.models.save_pretrained(ws.models.EfficientNetB0, weights)

study = ws.Study(
    name="paper-3",
    purpose="Grade diabetic retinopathy from photographs of the retina.",
    dataset="retina",
    label="label",
    model=partial(ws.models.EfficientNetB0, size=64, frozen=5),
    train=partial(ws.fit, learning_rate=0.03, momentum=0.9),
    starting_weights=weights,
    rounds=10,
    evaluations=2,
    encryption=ws.CKKS(),
)
