"""Scans as the slices that a 2-D network takes. Each scan is treated alone."""

import torch
from torch import Tensor, nn

_FAINTEST = 1e-10  # variance
# The weight of the whole image's spread, which counts where the bright part has none.
_OF_THE_WHOLE = 0.01


def standardised(x: Tensor) -> Tensor:
    """Each image or scan, by the mean and spread of its brighter part, so that air does not count.

    Nor does the lowest value, which is that of padding.
    """
    axes = tuple(range(2, x.ndim))

    def mean(values: Tensor, among: Tensor) -> Tensor:
        return (values * among).sum(axes, True) / among.sum(axes, True).clamp(min=1)

    x = x + (-x).amax(axes, True)
    lit = (x > 0).float()
    bright = (x > mean(x, lit) / 2).float()
    level = mean(x, bright)
    variance = mean((x - level) ** 2, bright) + _OF_THE_WHOLE * level**2
    return (x - level) / (variance + _FAINTEST).sqrt()


def is_filled(scans: Tensor) -> Tensor:
    """For each slice of each scan in turn: whether it has more than one value, unlike padding."""
    return (scans.amax((3, 4)) > scans.amin((3, 4))).any(1).flatten()


def slices_of(scans: Tensor, neighbours: int) -> Tensor:
    """Those of each scan in turn, standardised, with so many on either side as further channels.

    A slice stands in for a neighbour that is absent or blank, so padding changes nothing.
    """
    depth, ends = scans.shape[2], (0, 0, 0, 0, neighbours, neighbours)
    usable = nn.functional.pad(is_filled(scans).float().reshape(-1, 1, depth, 1, 1), ends) > 0
    scans = standardised(scans)
    longer = nn.functional.pad(scans, ends)
    windows = (slice(start, start + depth) for start in range(2 * neighbours + 1))
    shifted = [torch.where(usable[:, :, own], longer[:, :, own], scans) for own in windows]
    return torch.cat(shifted, 1).transpose(1, 2).flatten(0, 1)
