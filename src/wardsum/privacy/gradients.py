"""The sum of patients' clipped gradients, on the integer grid.

Rows' gradients are float32 and untrusted. Norms and sums are taken from them in float64, where
products of float32 numbers can neither overflow nor vanish.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wardsum.errors import WardsumError
from wardsum.privacy.clipping import MAX_SUMMED_PATIENTS, MAX_SUMMED_STEPS
from wardsum.privacy.graph.backward import Factors, RowGradients
from wardsum.privacy.graph.run import (
    checked_state,
    predict,
    require_valid,
    shuffled,
    steady_arithmetic,
)
from wardsum.privacy.graph.spec import Graph

PADDING = -1

_FLOAT32_MAX = torch.finfo(torch.float32).max


class PatientGradients:
    """Runs a researcher's graph so that no patient moves the result by more than the clip."""

    def __init__(self, graph: Graph) -> None:
        require_valid(graph)
        self._graph = graph
        self._rows = RowGradients(graph)
        self._sizes = [math.prod(shape) for shape in graph.trainable.values()]

    def clipped_sum(
        self,
        state: Mapping[str, Tensor],
        x: Tensor,
        y: Tensor,
        patients: Tensor,
        clip: float,
        steps: int,
    ) -> NDArray[np.int64]:
        """Sum each patient's mean gradient, clipped to `clip`, in units of `clip / steps`.

        `patients` numbers each row's patient. A row numbered `PADDING` takes the work of a patient
        with one row, and adds nothing. The result is flat, in `graph.trainable` order, and one
        patient moves it by at most `steps + rounding_slack(len(result))`.
        """
        state = checked_state(self._graph, state, x)
        numbers, owners, counts = torch.unique(patients, return_inverse=True, return_counts=True)
        counts[numbers == PADDING] = 1
        if not (1e-30 <= clip <= 1e30 and 1 <= steps <= MAX_SUMMED_STEPS):
            raise WardsumError(
                f"Cannot clip to {clip} on a grid of {steps} steps.",
                f"Use a clip from 1e-30 to 1e30, and 1 to {MAX_SUMMED_STEPS:,} steps.",
            )
        if not y.shape == patients.shape == x.shape[:1] or len(counts) > MAX_SUMMED_PATIENTS:
            raise WardsumError(
                "The rows cannot be summed by patient.",
                f"Give each row a label and one of at most {MAX_SUMMED_PATIENTS:,} patients.",
            )

        def gradients(rows: Tensor) -> list[Factors]:
            return self._rows(state, x[rows], y[rows])

        total = torch.zeros(sum(self._sizes), dtype=torch.float64)
        with steady_arithmetic():
            # This runs even on no rows, so that a failure could not tell whether there were any.
            single = shuffled((counts[owners] == 1).nonzero()[:, 0])
            for rows in torch.split(single, self._rows.size):
                factors = [_widened(part, slice(None)) for part in gradients(rows)]
                scales = _scales(_row_norms(factors), clip, steps)
                self._add(total, factors, scales * (patients[rows] != PADDING))
            by_patient = owners.argsort(stable=True)
            by_patient = by_patient[counts[owners[by_patient]] > 1]
            own = torch.zeros_like(total) if len(by_patient) else total[:0]
            start = 0
            for pieces in _packed(counts[counts > 1].tolist(), self._rows.size):
                length = pieces[-1][0].stop
                chunk = gradients(by_patient[start : start + length])
                start += length
                for piece, completed_rows in pieces:
                    self._add(own, [_widened(part, piece) for part in chunk], None)
                    if completed_rows:
                        scale = _scales(own.norm() / completed_rows, clip, steps) / completed_rows
                        total.addcmul_(own.nan_to_num_(0, 0, 0), scale)
                        own.zero_()
        # The integers overwrite the floats, which saves a fresh array of the model's size.
        return total.view(torch.int64).copy_(total.round_()).numpy()

    def _add(self, total: Tensor, factors: list[Factors], scales: Tensor | None) -> None:
        """Add the rows' gradients to `total`. A row with a scale of zero may be non-finite."""
        for target, part in zip(torch.split(total, self._sizes), factors, strict=True):
            left, right = part.left, part.right
            if scales is not None:
                left = left.nan_to_num_(0, 0, 0).mul_(scales[:, None])
                right = right if right is None else right.nan_to_num_(0, 0, 0)
            if right is None:
                target += left.sum(0)
            else:
                target.view(left.shape[1], right.shape[1]).addmm_(left.T, right)


def _widened(part: Factors, rows: slice) -> Factors:
    return Factors(
        part.left[rows].double(), None if part.right is None else part.right[rows].double()
    )


def _row_norms(factors: list[Factors]) -> Tensor:
    norms = [
        part.left.norm(dim=1) * (1 if part.right is None else part.right.norm(dim=1))
        for part in factors
    ]
    total: Tensor = torch.stack(norms).norm(dim=0)
    return total


def _scales(norms: Tensor, clip: float, steps: int) -> Tensor:
    """What clips gradients and counts them in steps; zero for one that float32 cannot hold."""
    return torch.where(norms <= _FLOAT32_MAX, steps / norms.clamp(min=clip), 0)


def _packed(counts: list[int], size: int) -> Iterator[list[tuple[slice, int]]]:
    """Lay patients' rows in chunks, as pieces. A patient's last piece carries their row count.

    A patient is cut only at multiples of `size` of their own rows, so the order in which those
    rows are added, and with it the rounding, does not depend on anyone else.
    """
    pieces: list[tuple[slice, int]] = []
    used = 0
    for count in counts:
        for left in range(count, 0, -size):
            length = min(left, size)
            if used + length > size:
                yield pieces
                pieces, used = [], 0
            pieces.append((slice(used, used + length), count if left <= size else 0))
            used += length
    if pieces:
        yield pieces


def warm_up() -> None:
    """Load all that torch and pydantic load on first use, ahead of forking a confined child."""
    from wardsum.privacy.graph.specimen import specimen

    graph = Graph.model_validate_json(specimen().to_bytes())
    state = {name: torch.ones(shape) for name, shape in graph.state.items()}
    x, patients = torch.ones(3, *graph.input_shape), torch.tensor([0, 1, 1])
    PatientGradients(graph).clipped_sum(state, x, patients, patients, 1.0, 1)
    predict(graph, state, x)
