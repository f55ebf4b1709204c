"""A finished study's model, with all that it takes to use it on new rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.learning.metrics import probabilities
from wardsum.record import explained
from wardsum.study.code.job import Job
from wardsum.study.manifest import Manifest, TensorSpec
from wardsum.study.messages import call_tensors
from wardsum.study.summations import class_logits, model_input
from wardsum.study.tensors import Tensors, pack, prefixed, under, unpack

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.data.schema import Mapping as FileMapping
    from wardsum.data.table import Table

# Takes a job's parts and the most that it may return, as the sandbox does.
Runner = Callable[[Mapping[str, bytes], int], bytes]

_WEIGHTS, _ENCODING, _MANIFEST = "model.safetensors", "encoding.safetensors", "manifest.json"
_ROWS_AT_ONCE = 1 << 16


def _in_this_process(parts: Mapping[str, bytes], limit: int) -> bytes:
    from wardsum.study.code.execution import work

    return work(parts)


@dataclass(frozen=True, repr=False)
class TrainedModel:
    manifest: Manifest
    inputs: Tensors

    @property
    def weights(self) -> Tensors:
        """The model's `state_dict`, as numpy arrays."""
        return under("model", self.inputs)

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        encoding = {k: v for k, v in self.inputs.items() if not k.startswith("model/")}
        write_durably(folder / _WEIGHTS, pack(self.weights))
        write_durably(folder / _ENCODING, pack(encoding))
        write_durably(folder / _MANIFEST, self.manifest.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        remedy = "Give a folder that `--save` wrote."
        try:
            manifest, weights, encoding = (
                Path(folder, name).read_bytes() for name in (_MANIFEST, _WEIGHTS, _ENCODING)
            )
        except OSError as error:
            raise WardsumError(f"Cannot read {error.filename}: {error.strerror}.", remedy) from None
        with explained(f"The model in {folder}", remedy):
            parsed = Manifest.model_validate_json(manifest)
        specs = {k: v for k, v in call_tensors(parsed).items() if not k.startswith("model/")}
        tensors = prefixed("model", unpack(weights, parsed.tensors)) | unpack(encoding, specs)
        return cls(parsed, tensors)

    def predict(
        self,
        source: "Path | str | Table",
        mapping: "FileMapping | None" = None,
        run: Runner = _in_this_process,
    ) -> "pd.DataFrame":
        """Each row's class, its probability, and every class's. By default the study's code runs
        in this process. A row outside the study's filter gets no prediction."""
        import pandas as pd

        from wardsum.learning.encoding import encode_features, load_for_prediction, passes_filter

        manifest, task = self.manifest, self.manifest.task
        if manifest.analysis:
            raise WardsumError("This study is an analysis.", "Only a trained model can predict.")
        is_file = isinstance(source, Path | str)
        table = load_for_prediction(task, source, mapping) if is_file else source  # type: ignore[arg-type]
        assert not isinstance(table, Path | str)
        scores = np.full((len(table), len(task.classes)), np.nan)
        chosen = np.flatnonzero(passes_filter(task, table))
        parts = {"job": Job.of(manifest, "predict").to_bytes(), "weights": pack(self.weights)}
        for start in range(0, len(chosen), _ROWS_AT_ONCE):
            rows = chosen[start : start + _ROWS_AT_ONCE]
            x = model_input(manifest, encode_features(task, table.take(rows)), self.inputs)
            spec = TensorSpec(shape=(len(rows), manifest.outputs))
            output = run(parts | {"rows": pack({"x": x})}, 4 * spec.size + 1024)
            outputs = unpack(output, {"logits": spec})["logits"]
            scores[rows] = probabilities(class_logits(manifest, outputs, self.inputs))
        classes = np.full(len(table), None)
        classes[chosen] = np.array(task.classes, object)[scores[chosen].argmax(axis=1)]
        names = np.arange(1, len(table) + 1) if table.row_names is None else table.row_names
        each = {f"P({name})": column for name, column in zip(task.classes, scores.T, strict=True)}
        return pd.DataFrame(
            {"row": names, "class": classes, "probability": scores.max(axis=1), **each}
        )
