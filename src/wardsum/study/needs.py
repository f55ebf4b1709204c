"""The memory and disk that a study takes at a site, from its declared size alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from wardsum.learning.methods.method import Method
from wardsum.learning.methods.train.dp_sgd import PrivateTraining
from wardsum.learning.task import Task
from wardsum.study.manifest import Manifest
from wardsum.study.terms import Member

# A study whose encoded rows take less than this holds them in memory, and uses no disk.
HELD_BYTES = 32 << 20
_AGENT_BYTES = 512 << 20  # its libraries, a few batches, and a study that holds its rows
_COLUMN_BYTES = 9  # a value, and whether it is missing
# A row's place, patient, split point, random bits and weights, in each set of rows that holds it.
_BOOKKEEPING_BYTES = 160
# A run shuffles its rows. Each output is gathered, joined and packed, and the site unpacks it.
_ORDER_BYTES, _OUTPUT_BYTES = 16, 16
_MANY_OUTPUTS = 1024
# More blank rows than hold this many values are not made, and their time is reckoned from fewer.
_MOST_BLANK_VALUES, _FEWEST_BLANK_ROWS = 2**24, 64


@dataclass(frozen=True)
class Needs:
    """In bytes. `run_memory` is for the rows alone: the model and its code come on top."""

    memory: int
    run_memory: int
    disk: int

    @classmethod
    def of(cls, manifest: Manifest, site: str) -> Self:
        member, task, model = manifest.members[site], manifest.task, manifest.model
        rows, blanks = member.most_rows, blank_member(task, member).most_rows
        outputs = model.outputs if model else 0
        working = predicted = 0.0
        holds_outputs = not predicts_in_batches(manifest)
        for method in manifest.steps:
            share = _share_read(manifest, method)
            # A graph's rows are filled up to a public number.
            run = member.sample_rows(share) / rows if model and model.graph else share
            own_outputs = _OUTPUT_BYTES * outputs * run * method.reads_outputs()
            working = max(working, method.working_bytes() * share + own_outputs * holds_outputs)
            predicted = max(predicted, own_outputs)
        runs = bool(model and not model.built_in)
        x, frame = 4 * math.prod(task.input_shape), _COLUMN_BYTES * len(task.columns)
        y = task.outcome.example(1).nbytes
        # A table's inputs are kept as encoded, as prepared, and as a run takes them; images only
        # in the last form. One fit's held-out rows last into the next fit.
        copies = (
            (1 if task.image and not task.encoder else 3) + (manifest.split.fits > 1)
            if model
            else 0
        )
        stored = copies * x + max(copies, 3) * y + (2 if model else 4) * frame + predicted
        encoded = max(x, 4 * math.prod(task.image or ()))
        is_held = rows * (encoded + frame + y) < HELD_BYTES
        in_a_run = math.ceil(rows * max(predicted * holds_outputs, _ORDER_BYTES))
        on_disk = rows + blanks if manifest.privacy else rows
        return cls(
            memory=_AGENT_BYTES + math.ceil(rows * max(working, Method.LEAST_WORKING_BYTES)),
            run_memory=max(in_a_run, _sampled_slices(manifest, member)) * runs,
            disk=0 if is_held else math.ceil(on_disk * (stored + _BOOKKEEPING_BYTES)),
        )

    def beyond(
        self, whose: str, memory: int = 0, run_memory: int = 0, disk: int = 0
    ) -> Iterator[str]:
        """Each limit is in bytes, or 0 for none."""
        for what, needed, limit in [
            ("memory", self.memory, memory),
            ("memory in the sandbox", self.run_memory, run_memory),
            ("scratch disk", self.disk, disk),
        ]:
            if 0 < limit < needed:
                yield (
                    f"at the dataset's declared size it needs {megabytes(needed)} of {what}; "
                    f"{whose} {limit >> 20:,} MB"
                )


def blank_member(task: Task, declared: Member, columns: int = 0) -> Member:
    """As the site would be declared if it held the made-up rows on which it times noised work."""
    width = columns + max(math.prod(task.input_shape), math.prod(task.image or ()), 1)
    rows = min(declared.rows, max(_MOST_BLANK_VALUES // width, _FEWEST_BLANK_ROWS))
    patients = math.ceil(declared.patients * rows / declared.rows)
    return declared.changed(rows=rows, patients=patients)


def predicts_in_batches(manifest: Manifest) -> bool:
    """As for masks. With noise, the number of runs would count the rows."""
    model = manifest.model
    is_wide = bool(model and not model.graph and model.outputs > _MANY_OUTPUTS)
    return is_wide and bool(manifest.task.image) and not manifest.privacy


def megabytes(size: int) -> str:
    return f"{math.ceil(size / 2**20):,} MB"


def _sampled_slices(manifest: Manifest, member: Member) -> int:
    """A step of DP-SGD copies its scans, as slices beside their neighbours, and their masks."""
    graph, shape = manifest.model and manifest.model.graph, manifest.task.input_shape
    if not (isinstance(manifest.main, PrivateTraining) and graph) or graph.input_shape == shape:
        return 0
    a_slice = 4 * math.prod(graph.input_shape) + math.prod(graph.label_shape)
    return member.sample_rows(manifest.main.sampling_rate) * shape[1] * a_slice


def _share_read(manifest: Manifest, method: Method) -> float:
    """At most. A site may be held out whole, and so may most of a dataset with its own split."""
    split = manifest.split
    if method.reads == "stopping":
        return split.stopping
    held_out = max(end - start for start, end in split.spans())
    by_chance = held_out and not any(member.own_split for member in manifest.cohort)
    return held_out if method.reads == "held-out" and by_chance else 1
