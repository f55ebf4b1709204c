"""The sum of patients' clipped gradients, on the integer grid.

Rows' gradients are float32 and untrusted. Norms and sums are taken from them in float64, where
products of float32 numbers can neither overflow nor vanish.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wardsum.errors import WardsumError
from wardsum.privacy.clipping import MAX_SUMMED_PATIENTS, MAX_SUMMED_STEPS, round_in_place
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
# Up to so many weights, writing out each row's gradient is quicker than a call for each patient.
_FEW_WEIGHTS = 2**11


class PatientGradients:
    """Runs a researcher's graph so that no patient moves the result by more than the clip."""

    def __init__(self, graph: Graph, usual_rows: int = 0) -> None:
        """`usual_rows` is a public size of batch, for which it is to be quick."""
        require_valid(graph)
        self._graph = graph
        self._rows = RowGradients(graph, usual_rows)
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
        numbers, owners, counts = np.unique(
            patients.numpy(), return_inverse=True, return_counts=True
        )
        counts[numbers == PADDING] = 1
        if not (1e-30 <= clip <= 1e30 and 1 <= steps <= MAX_SUMMED_STEPS):
            raise WardsumError(
                f"Cannot clip to {clip} on a grid of {steps} steps.",
                f"Use a clip from 1e-30 to 1e30, and 1 to {MAX_SUMMED_STEPS:,} steps.",
            )
        labelled = y.shape == (len(x), *self._graph.label_shape) and patients.shape == x.shape[:1]
        if not labelled or len(counts) > MAX_SUMMED_PATIENTS:
            raise WardsumError(
                "The rows cannot be summed by patient.",
                f"Give each row a label and one of at most {MAX_SUMMED_PATIENTS:,} patients.",
            )

        def gradients(rows: Tensor) -> list[Factors]:
            return self._rows(state, x.index_select(0, rows), y.index_select(0, rows))

        alone, total = counts[owners] == 1, _Sum(self._sizes)
        with steady_arithmetic():
            # This runs even on no rows, so that a failure could not tell whether there were any.
            for rows in torch.split(
                shuffled(torch.from_numpy(np.flatnonzero(alone))), self._rows.size
            ):
                chunk = _Widened(gradients(rows))
                scales = _scales(chunk.norms(), clip, steps)
                total.add(chunk.finite(), scales * (patients.index_select(0, rows) != PADDING))
                del chunk  # The next one can then use this memory while it is still in the cache.
            by_patient = owners.argsort(stable=True)
            waiting = torch.from_numpy(by_patient[~alone[by_patient]])
            own_sums = self._sums_by_chunk if sum(self._sizes) <= _FEW_WEIGHTS else self._own_sums
            for own, lengths in own_sums(gradients, waiting, counts[counts > 1].tolist()):
                norms = torch.linalg.vector_norm(own, dim=1)
                scales = _scales(norms / lengths, clip, steps) / lengths
                total.values.addmv_(own.nan_to_num_(0, 0, 0).T, scales)
        self._rows.put_in_order(total.parts)
        return round_in_place(total.values.numpy())

    def _sums_by_chunk(
        self, gradients: Callable[[Tensor], list[Factors]], rows: Tensor, counts: list[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """As `_own_sums`, for all the patients that a chunk completes at once.

        A patient's rows are added one by one in their own order, wherever a chunk ends, so the
        rounding does not depend on anyone else. Chunks are full however the rows are grouped.
        """
        lengths, size = torch.tensor(counts, dtype=torch.int64), self._rows.size
        owners = torch.repeat_interleave(lengths)
        carried: Tensor | float = 0
        for start in range(0, len(rows), size):
            own, end = owners[start : start + size], start + size
            first, following = int(own[0]), int(owners[end]) if end < len(rows) else len(counts)
            # The last place is for the patient with whom the next chunk starts.
            sums = torch.zeros(following - first + 1, sum(self._sizes), dtype=torch.float64)
            sums[0] = carried
            sums.index_add_(0, own - first, _Widened(gradients(rows[start:end])).flat())
            carried = sums[-1]
            yield sums[:-1], lengths[first:following]

    def _own_sums(
        self, gradients: Callable[[Tensor], list[Factors]], rows: Tensor, counts: list[int]
    ) -> Iterator[tuple[Tensor, Tensor | int]]:
        """Stacks of patients' unclipped sums and their row counts, from rows in patients' order."""
        if not counts:
            return
        own = _Sum(self._sizes)
        for pieces in _packed(counts, self._rows.size):
            length = pieces[-1][0].stop
            factors, rows = gradients(rows[:length]), rows[length:]
            for piece, completed_rows in pieces:
                ones = torch.ones(piece.stop - piece.start, dtype=torch.float64)
                own.add(_Widened(factors, piece), ones)
                if completed_rows:
                    yield own.take()[None], completed_rows


class _Widened:
    """Rows' factors in float64. One that two tensors share is widened and measured once."""

    def __init__(self, factors: list[Factors], rows: slice | None = None) -> None:
        self._factors = factors
        parts = [p for part in factors for p in (part.left, part.right) if p is not None]
        self._wide = {
            part: (part[rows] if rows else part).double() for part in dict.fromkeys(parts)
        }

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        for part in self._factors:
            yield self._wide[part.left], None if part.right is None else self._wide[part.right]

    def norms(self) -> Tensor:
        lengths = {part: torch.linalg.vector_norm(wide, dim=1) for part, wide in self._wide.items()}
        norms = [
            lengths[part.left] if part.right is None else lengths[part.left] * lengths[part.right]
            for part in self._factors
        ]
        total: Tensor = torch.linalg.vector_norm(torch.stack(norms, 1), dim=1)
        return total

    def flat(self) -> Tensor:
        """Each row's whole gradient. Products of float32 numbers are exact here."""
        parts = [
            left if right is None else (left[:, :, None] * right[:, None]).flatten(1)
            for left, right in self
        ]
        return torch.cat(parts, 1)

    def finite(self) -> Self:
        """Zero what is not finite, so that a row with a scale of zero adds nothing."""
        for wide in self._wide.values():
            wide.nan_to_num_(0, 0, 0)
        return self


class _Sum:
    """A flat sum of gradients. The first rows overwrite it, which saves a pass to zero it."""

    def __init__(self, sizes: list[int]) -> None:
        self.values = torch.empty(sum(sizes), dtype=torch.float64)
        self.parts, self._kept = self.values.split_with_sizes(sizes), 0

    def add(self, rows: _Widened, scales: Tensor) -> None:
        for part, (left, right) in zip(self.parts, rows, strict=True):
            if right is None:
                part.addmv_(left.T, scales, beta=self._kept)
                continue
            scaled = (left * scales[:, None]).numpy().T
            target = part.view(len(scaled), -1).numpy()
            if self._kept:
                target += scaled @ right.numpy()
            else:
                np.matmul(scaled, right.numpy(), out=target)
        self._kept = 1

    def take(self) -> Tensor:
        """The sum so far. The next rows start a new one in its place."""
        self._kept = 0
        return self.values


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
