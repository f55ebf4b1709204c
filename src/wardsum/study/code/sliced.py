"""A graph that takes one slice, run on whole scans. Only the site's own code sees a scan.

A scan is too large to be one row of a graph. Its slices are rows of the same patient instead.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from wardsum.learning.slices import is_filled, slices_of
from wardsum.privacy.graph.run import predict, steady_arithmetic
from wardsum.privacy.graph.spec import Graph


def takes_slices(graph: Graph, x: Tensor) -> bool:
    return x.ndim == 5 and len(graph.input_shape) == 3


def _slices(graph: Graph, scan: Tensor) -> Tensor:
    """One scan at a time, so that even its rounding depends on no other."""
    return slices_of(scan[None], graph.input_shape[0] // len(scan) // 2)


def as_rows(graph: Graph, x: Tensor, y: Tensor, patients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Real slices are repeated in place of padding and of other blank ones.

    So no loss meets padding, and the work does not tell how long a scan is.
    """
    if not takes_slices(graph, x):
        return x, y, patients
    depth = x.shape[2]
    slices, masks = torch.empty(len(x), depth, *graph.input_shape), torch.empty_like(y)
    with steady_arithmetic():
        for row, scan in enumerate(x):
            filled = is_filled(scan[None])
            filled_first = filled.argsort(descending=True, stable=True)
            chosen = filled_first[torch.arange(depth) * filled.sum() // depth]
            slices[row], masks[row] = _slices(graph, scan)[chosen], y[row, chosen]
    return slices.flatten(0, 1), masks.flatten(0, 1), patients.repeat_interleave(depth)


def predicted(graph: Graph, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    run = partial(predict, graph, weights)
    if not takes_slices(graph, x):
        return run(x)
    with steady_arithmetic():
        return torch.stack([segmented(graph, run, scan) for scan in x])


def segmented(graph: Graph, run: Callable[[Tensor], Tensor], scan: Tensor) -> Tensor:
    """Each voxel's level. A blank slice is background, as it is in `Slicewise`."""
    return torch.where(is_filled(scan[None])[:, None], run(_slices(graph, scan)), 0).flatten()
