"""The ready models that need torch."""

from wardsum.learning.models.images import CNN, PooledLogistic
from wardsum.learning.models.inputs import Inputs
from wardsum.learning.models.pretrained import save_pretrained
from wardsum.learning.models.probe import Probe
from wardsum.learning.models.segmentation import Slicewise, UNet
from wardsum.learning.models.tables import MLP, RDBN, Autoencoder, Linear, Logistic
from wardsum.learning.models.vae import VAEForest
from wardsum.learning.models.vision import EfficientNetB0, MobileNetV2, ResNet50

__all__ = [
    "CNN",
    "MLP",
    "RDBN",
    "Autoencoder",
    "EfficientNetB0",
    "Inputs",
    "Linear",
    "Logistic",
    "MobileNetV2",
    "PooledLogistic",
    "Probe",
    "ResNet50",
    "Slicewise",
    "UNet",
    "VAEForest",
    "save_pretrained",
]
