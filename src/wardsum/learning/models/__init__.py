"""Ready models. Each takes `(inputs, classes)`, so a study can name it as its `model`."""

from wardsum.learning.models.images import CNN, PooledLogistic
from wardsum.learning.models.inputs import Inputs
from wardsum.learning.models.tables import MLP, RDBN, Autoencoder, Logistic

__all__ = ["CNN", "MLP", "RDBN", "Autoencoder", "Inputs", "Logistic", "PooledLogistic"]
