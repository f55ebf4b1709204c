"""A study changed by the short names that commands take."""

from typing import Any

from wardsum.errors import WardsumError
from wardsum.learning.outcomes.label import Segmentation
from wardsum.study.definition import Study
from wardsum.study.settings import CKKS, DPSGD, Masks, Paillier, Shares

MODELS = {
    "linear": "Linear",
    "logistic": "Logistic",
    "mlp": "MLP",
    "rdbn": "RDBN",
    "autoencoder": "Autoencoder",
    "boosted-trees": "BoostedTrees",
    "random-forest": "RandomForest",
    "cnn": "CNN",
    "unet": "UNet",
    "vae-forest": "VAEForest",
    "probe": "Probe",
    "pooled-logistic": "PooledLogistic",
    "efficientnet-b0": "EfficientNetB0",
    "mobilenet-v2": "MobileNetV2",
    "resnet-50": "ResNet50",
}
# As DP-SGD does, these take the place of a study's training function.
_WITHOUT_TRAINING_FUNCTION = {"vae-forest", "boosted-trees", "random-forest", "probe"}
ENCRYPTIONS = {"paillier": Paillier, "masks": Masks, "ckks": CKKS, "shares": Shares}


def with_choices(
    study: Study | None,
    images: bool,
    model: str | None,
    encryption: str | None,
    epsilon: float | None,
    **fields: Any,
) -> Study:
    """Whatever is None stays as the study has it. Without a study, a ready model is trained."""
    changes = {name: value for name, value in fields.items() if value is not None}
    if model or study is None:
        from wardsum.learning import models

        has_masks = isinstance(changes.get("label"), Segmentation)
        model = model or ("unet" if has_masks else "cnn" if images else "logistic")
        changes["model"] = getattr(models, _chosen(MODELS, model, "model"))
        if model.lower() in _WITHOUT_TRAINING_FUNCTION:
            changes["train"] = None
    if study and "rounds" in changes and (study.evaluations or 0) > changes["rounds"] > 0:
        changes["evaluations"] = changes["rounds"]
    if encryption:
        changes["encryption"] = _chosen(ENCRYPTIONS, encryption, "encryption")()
    study = study.changed(**changes) if study else Study(name=str(model), dataset="data", **changes)
    return study if epsilon is None else with_epsilon(study, epsilon)


def with_epsilon(study: Study, epsilon: float) -> Study:
    """The study's own kind of noise if it has one, and otherwise DP-SGD in place of its code."""
    if study.privacy:
        return study.changed(privacy=study.privacy.changed(epsilon=epsilon))
    return study.changed(privacy=DPSGD(epsilon=epsilon), train=None)


def _chosen(choices: dict[str, Any], name: str, what: str) -> Any:
    if name.lower() not in choices:
        raise WardsumError(f"There is no {what} {name!r}.", f"Choose from: {', '.join(choices)}.")
    return choices[name.lower()]
