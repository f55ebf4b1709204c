"""Paper 4's model: a convolutional VAE, whose latent features a random forest classifies."""

import math

import torch
from torch import Tensor, nn

from wardsum.errors import WardsumError
from wardsum.learning import imaging
from wardsum.learning.models.inputs import Inputs, image_shape
from wardsum.learning.models.unlabelled import minimise

_GRID = 7
_SIZES = 28, 56, 112, 224
# Twice the variance of a pixel about its reconstruction, which weighs the ELBO's two terms.
_DIVERGENCE_WEIGHT = 0.1


class VAEForest(nn.Module):
    """Paper 4's model for images: a VAE learns features without labels, and a forest classifies.

    `forward` gives the forest's features, not logits. The latent space is grids of 7 by 7, since
    trees split best on features that each describe one region.

    Args:
        inputs: An image's channels, height and width. The study gives them.
        classes: The number of outputs, which the study also gives.
        size: The side to which images are resized: 28, 56, 112 or 224.
        maps: How many grids the latent space has.
        width: The channels of the encoder's first convolution.
        equalise: Whether each image's histogram is equalised first.
        trees: How many trees the forest has.
        depth: The most levels of a tree, and so of the forest's rounds.
        bins: How many equal bins of each feature a split chooses between.
    """

    rounds = 0
    pretraining_rounds = 10
    learning_rate = 0.003
    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        inputs: Inputs,
        classes: int,
        *,
        size: int = 28,
        maps: int = 3,
        width: int = 16,
        equalise: bool = False,
        trees: int = 50,
        depth: int = 10,
        bins: int = 8,
    ) -> None:
        super().__init__()
        channels, _, _ = image_shape(inputs, self)
        if size not in _SIZES:
            raise WardsumError(f"VAEForest cannot work at size {size}.", f"Use one of {_SIZES}.")
        self.size, self.equalise = size, equalise
        self.latent = 2 * maps * _GRID**2
        self.forest = {"trees": trees, "depth": depth, "bins": bins}
        halvings = _SIZES.index(size) + 2
        self.encoder = nn.Sequential(nn.Conv2d(channels, width, 4, 2, 1), nn.ReLU())
        self.decoder = nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(width, channels, 4, 2, 1))
        for before in [width] + [2 * width] * (halvings - 2):
            self.encoder += nn.Sequential(nn.Conv2d(before, 2 * width, 4, 2, 1), nn.ReLU())
            self.decoder.insert(0, nn.ConvTranspose2d(2 * width, before, 4, 2, 1))
            self.decoder.insert(0, nn.ReLU())
        self.encoder.append(nn.Conv2d(2 * width, 2 * maps, 3, padding=1))
        self.decoder.insert(0, nn.Conv2d(maps, 2 * width, 3, padding=1))
        self.register_buffer("centre", torch.zeros(self.latent))
        self.register_buffer("spread", torch.ones(self.latent))

    def forward(self, x: Tensor) -> Tensor:
        scores = (self._means(x) - self.centre) / self.spread.clamp(min=1e-3)
        # This makes normal scores uniform, so the forest's even bins fill evenly.
        return torch.erf(scores / math.sqrt(2))

    def pretraining_plan(self) -> list[list[str]]:
        return [list(self.state_dict())]

    def pretrain(self, step: int, x: Tensor) -> None:
        if not len(x):
            return
        parameters = list(self.parameters())
        minimise(
            self._loss, parameters, x, learning_rate=self.learning_rate, batch_size=32, epochs=1
        )
        with torch.no_grad():
            means = torch.cat([self._means(rows.to(self.centre)) for rows in torch.split(x, 256)])
        self.spread, self.centre = torch.std_mean(means, 0, correction=0)

    def _prepare(self, x: Tensor) -> Tensor:
        x = imaging.stretch(imaging.blur(imaging.resize(x, self.size), sigma=0.5))
        return imaging.equalise(x) if self.equalise else x

    def _means(self, x: Tensor) -> Tensor:
        """Of the whole image, and of its centre, whose contrast no bright margin can flatten."""
        rows, columns = x.shape[2:]
        top, left = rows // 9, columns // 9
        views = x, x[..., top : rows - top, left : columns - left]
        means = [self.encoder(self._prepare(view)).chunk(2, dim=1)[0] for view in views]
        return torch.cat(means, 1).flatten(1)

    def _loss(self, x: Tensor) -> Tensor:
        """The negative evidence lower bound (Kingma and Welling, 2014)."""
        x = imaging.augment(self._prepare(x), flip=True)
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        rebuilt = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        loss: Tensor = (rebuilt - x).square().sum() + _DIVERGENCE_WEIGHT * divergence
        return loss / len(x)
