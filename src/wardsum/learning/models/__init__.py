"""Ready models. Each takes `(inputs, classes)`, so a study can name it as its `model`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wardsum.learning.methods.trees.settings import BoostedTrees, RandomForest

if TYPE_CHECKING:
    from wardsum.learning.models.networks import (
        CNN,
        MLP,
        RDBN,
        Autoencoder,
        EfficientNetB0,
        Inputs,
        Linear,
        Logistic,
        MobileNetV2,
        PooledLogistic,
        Probe,
        ResNet50,
        Slicewise,
        UNet,
        VAEForest,
        save_pretrained,
    )

__all__ = [
    "CNN",
    "MLP",
    "RDBN",
    "Autoencoder",
    "BoostedTrees",
    "EfficientNetB0",
    "Inputs",
    "Linear",
    "Logistic",
    "MobileNetV2",
    "PooledLogistic",
    "Probe",
    "RandomForest",
    "ResNet50",
    "Slicewise",
    "UNet",
    "VAEForest",
    "save_pretrained",
]


def __getattr__(name: str) -> Any:
    """Trees need no torch, which takes a second to load."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.networks"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
