"""Models that give each pixel or voxel a logit for each level of a mask."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from wardsum.errors import WardsumError
from wardsum.learning.models.inputs import Inputs
from wardsum.learning.slices import is_filled, slices_of, standardised
from wardsum.learning.training import Data

_SURELY_BACKGROUND = 20.0  # as a logit
_VALUES_SHUFFLED, _PIXELS_AT_ONCE = 1 << 23, 1 << 18
_UNMARKED_SHARE = 0.5
_SMALLEST_SIDE, _MOST_HALVINGS, _MOST_DOUBLINGS = 8, 5, 4
_GROUPS = 4


class Slicewise(nn.Module):
    """Segments a volume with a 2-D network, slice by slice. Flat images go straight to it.

    Each scan is standardised first. Padding, and any other blank slice, is background and is
    skipped.

    Args:
        network: From (slices, channels, height, width) to (slices, levels, height, width).
        neighbours: So many slices on either side are further channels. The network then takes
            2 * neighbours + 1 times the scan's own.
    """

    learning_rate = 0.003
    batch_size = 8
    epochs = 1
    anneal = True
    rounds = 30

    def __init__(self, network: nn.Module, neighbours: int = 0) -> None:
        super().__init__()
        self.network, self.neighbours = network, neighbours

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return torch.as_tensor(self.network(x))
        slices, filled = slices_of(x, self.neighbours), is_filled(x)
        if torch.compiler.is_exporting():  # An exported graph cannot choose among slices.
            found = self.network(slices)
            logits = torch.where(filled[:, None, None, None], found, _background(found))
        else:
            # Even with no slice to segment, the network must say how many levels there are.
            chosen = slices[filled] if filled.any() else slices[:1]
            pieces = torch.split(chosen, max(_PIXELS_AT_ONCE // math.prod(x.shape[3:]), 1))
            found = torch.cat([self.network(piece) for piece in pieces])
            logits = _background(found).repeat(len(slices), 1, *x.shape[3:])
            logits[filled] = found[: int(filled.sum())]
        return torch.unflatten(logits, 0, (-1, x.shape[2])).transpose(1, 2)

    def slice_batches(self, data: Data, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over slices and their masks, shuffled among several scans, without padding.

        It has every slice that is marked, and a random half of the others.
        """
        shape = data.x.shape[1:]
        if len(shape) == 3:
            yield from data.batches(size)
            return
        for scans, masks in data.batches(max(_VALUES_SHUFFLED // math.prod(shape), 1)):
            x, y = slices_of(scans, self.neighbours), masks.flatten(0, 1)
            drawn = torch.rand(len(y), device=y.device) < _UNMARKED_SHARE
            chosen = torch.nonzero(is_filled(scans) & (drawn | (y.amax((1, 2)) > 0))).flatten()
            order = chosen[torch.randperm(len(chosen))]
            for start in range(0, len(order), size):
                yield x[order[start : start + size]], y[order[start : start + size]]


def _background(like: Tensor) -> Tensor:
    is_first = torch.arange(like.shape[1], device=like.device) == 0
    return _SURELY_BACKGROUND * is_first.to(like).reshape(1, -1, 1, 1)


class UNet(Slicewise):
    """A small U-Net (Ronneberger et al., 2015) for `ws.Segmentation()`.

    It takes a volume slice by slice. GroupNorm keeps patients apart, as DP-SGD requires.

    Args:
        inputs: An image's channels, depth if it is a volume, height and width, from the study.
        classes: The number of the mask's levels, with the background. The study gives it.
        width: The channels at full size, a multiple of 4. Each halving of the size doubles them.
        neighbours: The slices on either side that it sees with each slice of a volume.
    """

    def __init__(self, inputs: Inputs, classes: int, width: int = 8, neighbours: int = 1) -> None:
        if isinstance(inputs, int):
            raise WardsumError(
                "UNet needs images with masks, and this dataset is a table.",
                "Use Logistic, MLP or RDBN.",
            )
        halvings = math.ceil(math.log2(max(inputs[-2:]) / _SMALLEST_SIDE))
        steps = range(1 + min(max(halvings, 1), _MOST_HALVINGS))
        widths = [width << min(step, _MOST_DOUBLINGS) for step in steps]
        is_flat = len(inputs) == 3
        channels = inputs[0] * (1 if is_flat else 2 * neighbours + 1)
        super().__init__(_Levels(channels, widths, classes, standardises=is_flat), neighbours)


class _Levels(nn.Module):
    """Skipped features are added, not joined, which halves the work on the way up."""

    def __init__(self, channels: int, widths: list[int], classes: int, standardises: bool) -> None:
        super().__init__()
        self.standardises = standardises
        self.first = _convolutions(channels, widths[0])
        self.down = nn.ModuleList(_convolutions(a, b, b) for a, b in pairwise(widths))
        self.narrow = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairwise(widths[::-1]))
        self.up = nn.ModuleList(_convolutions(width, width) for width in widths[-2::-1])
        self.last = nn.Conv2d(widths[0], classes, 1)
        # Nearly every pixel is background, which it then need not spend its first steps learning.
        self.last.bias = nn.Parameter(torch.tensor([2.0] + [-2.0] * (classes - 1)))

    def forward(self, x: Tensor) -> Tensor:
        height, width, step = *x.shape[2:], 2 ** len(self.down)
        x = standardised(x) if self.standardises else x
        x = nn.functional.pad(x, (0, -width % step, 0, -height % step))
        x, skipped = self.first(x.contiguous(memory_format=torch.channels_last)), []
        for down in self.down:
            skipped.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for narrow, up in zip(self.narrow, self.up, strict=True):
            x = up(nn.functional.interpolate(narrow(x), scale_factor=2) + skipped.pop())
        logits: Tensor = self.last(x)
        return logits[:, :, :height, :width].contiguous()


def _convolutions(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.GroupNorm(_GROUPS, after), nn.ReLU()]
    return nn.Sequential(*layers)
