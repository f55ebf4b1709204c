"""A finished study's model, with all that it takes to use it on new rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.learning.formulas.predictor import Predictor
from wardsum.learning.methods.chain import MODEL, for_model
from wardsum.learning.task import Task
from wardsum.learning.tensors import Tensors, TensorSpec, pack, prefixed, under, unpack
from wardsum.record import explained
from wardsum.study.code.job import Job
from wardsum.study.features import Features
from wardsum.study.manifest import Manifest
from wardsum.study.upgrade.first import FirstManifest, is_first_format
from wardsum.study.upgrade.manifest import converted_manifest
from wardsum.study.upgrade.state import converted_state

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.data.cases import Cases
    from wardsum.data.readers.sources import Source
    from wardsum.data.schema import Mapping as FileMapping
    from wardsum.data.table import Table
    from wardsum.learning.segmenting import Keeper

# Takes a job's parts and the most that it may return, as the sandbox does.
Run = Callable[[Mapping[str, bytes], int], bytes]

_WEIGHTS, _ENCODING, _MANIFEST = "model.safetensors", "encoding.safetensors", "manifest.json"
_ROWS_AT_ONCE = 1 << 16


def _in_this_process(parts: Mapping[str, bytes], limit: int) -> bytes:
    from wardsum.study.code.execution import work

    return work(parts)


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """What a study learned. `ws.TrainedModel.load(folder).predict(file)` uses a saved one.

    Attributes:
        manifest: The study as its owners approved it.
        state: The weights, and what each method disclosed, such as the scaling.
    """

    manifest: Manifest
    state: Tensors

    @property
    def weights(self) -> Tensors:
        """The model's `state_dict`, as numpy arrays."""
        return under(MODEL, self.state)

    @cached_property
    def predictor(self) -> Predictor | None:
        """A regression's formula, which `str` gives as text. None for a trained model."""
        chain = self.manifest.chain
        each = (method.predictor(chain.view(method, self.state)) for method in chain.methods)
        return next(filter(None, each), None)

    @cached_property
    def task(self) -> Task:
        """What it reads and predicts."""
        if self.predictor:
            return self.predictor.reading(self.manifest.task)
        if not self.manifest.model:
            raise WardsumError(
                "This study is an analysis with nothing to predict from.",
                "Only a trained model, or a regression that has estimates, can predict.",
            )
        return self.manifest.task

    def save(self, folder: Path | str) -> None:
        """Write the weights, the encoding and the manifest into `folder`."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_durably(folder / _WEIGHTS, pack(self.weights))
        write_durably(folder / _ENCODING, pack(_beside_weights(self.state)))
        write_durably(folder / _MANIFEST, self.manifest.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        """Read a folder that `save` or `--save` wrote. None of its code runs yet."""
        remedy = "Give a folder that `--save` wrote."
        try:
            manifest, weights, encoding = (
                Path(folder, name).read_bytes() for name in (_MANIFEST, _WEIGHTS, _ENCODING)
            )
        except OSError as error:
            raise WardsumError(f"Cannot read {error.filename}: {error.strerror}.", remedy) from None
        with explained(f"The model in {folder}", remedy):
            if is_first_format(manifest):
                parsed = converted_manifest(FirstManifest.model_validate_json(manifest))
                tensors = unpack(encoding) | prefixed(MODEL, unpack(weights))
                return cls(parsed, converted_state(parsed, tensors))
            parsed = Manifest.model_validate_json(manifest)
        chain = parsed.chain
        state = prefixed(MODEL, unpack(weights, chain.setup.tensors))
        return cls(parsed, state | unpack(encoding, _beside_weights(chain.specs)))

    def predict(
        self,
        source: "Source | Table | Cases",
        mapping: "FileMapping | None" = None,
        run: Run = _in_this_process,
        *,
        id: str | None = None,
        masks: "Path | str | Keeper | None" = None,
    ) -> "pd.DataFrame":
        """One row for each of the source's, with its answer or the `reason` why it has none.

        A row gets none if it is empty, unreadable, implausible or outside the study's filter.
        Beside the answer stand the patient's id, the file's `line`, the number of `missing`
        values, and a `note` of any beyond the bounds. A DataFrame's answers have its index.

        Args:
            source: A DataFrame, a table's file, an image or a folder of images.
            mapping: How the source's columns and units map onto the study's.
            run: Where the study's code runs. By default that is in this process.
            id: The column of patients' ids. By default, one that is named like it, such as `mrn`.
            masks: The folder in which a segmentation model writes its masks.
        """
        from wardsum.learning.answers import all_answers

        return all_answers(
            self.predict_in_batches(source, mapping, run, id=id, masks=masks), source
        )

    def predict_in_batches(
        self,
        source: "Source | Table | Cases",
        mapping: "FileMapping | None" = None,
        run: Run = _in_this_process,
        *,
        id: str | None = None,
        masks: "Path | str | Keeper | None" = None,
    ) -> "Iterator[pd.DataFrame]":
        """`predict`'s answers, some rows at a time, for a source too large for memory.

        It takes the same arguments. The batches' index counts the rows from 0.
        """
        from wardsum.learning.answers import answers_in_batches, cases_of
        from wardsum.learning.segmenting import MaskFolder

        keeper = MaskFolder(Path(masks)) if isinstance(masks, Path | str) else masks
        cases, outputs = cases_of(self.task, source, mapping, id), partial(self.outputs, run=run)
        model = self.manifest.model
        scaled = self._scaled if model and not (model.built_in or self.task.image) else None
        return answers_in_batches(self.task, cases, outputs, self.predictor, scaled, keeper)

    def _scaled(self, table: "Table") -> NDArray[Any]:
        from wardsum.learning.encoding import encode_features

        return self.manifest.chain.inputs(encode_features(self.manifest.task, table), self.state)

    def export(self, onnx: Path | str, run: Run = _in_this_process) -> None:
        """Write an ONNX file that takes columns in their own units and gives `predict`'s answers.

        Args:
            onnx: The file to write. Running it needs onnxruntime, but not Wardsum.
            run: Where the study's code runs. By default that is in this process.
        """
        from wardsum.study.exporting import exported

        write_durably(Path(onnx), exported(self, run))

    def export_formula(self, path: Path | str) -> None:
        """Write a regression as lines of `name = formula`, each as `derived=` would take it.

        Args:
            path: The text file to write.
        """
        if not self.predictor:
            raise WardsumError(
                "Only a regression that has estimates has a formula.", "Export a model with --onnx."
            )
        task = self.task
        about = f"# {task.outcome.describe()}, for {task.describe_rows()}. For research only."
        lines = [about, *task.describe_formulas(), *self.predictor.equations()]
        write_durably(Path(path), "".join(f"{line}\n" for line in lines).encode())

    def export_xgboost(self, path: Path | str) -> None:
        """Write boosted trees as a JSON file that `xgboost.Booster(model_file=path)` loads.

        Args:
            path: The file to write. XGBoost needs its name to end in .json.
        """
        from wardsum.learning.methods.trees.xgboost_format import xgboost_model

        if Path(path).suffix != ".json":
            raise WardsumError(f"XGBoost could not read {path}.", "End its name in .json.")
        write_durably(Path(path), xgboost_model(self.manifest.chain, self.state))

    def outputs(self, table: "Table", run: Run = _in_this_process) -> NDArray[Any]:
        """The model's numbers for each row, such as logits, whatever the study's filter."""
        from wardsum.learning.encoding import encode_features, with_derived

        manifest, chain = self.manifest, self.manifest.chain
        if predictor := self.predictor:
            frame = with_derived(self.task, table).frame
            return np.asarray(predictor.outputs(predictor.scores(frame)))
        assert manifest.model
        parts = {"job": Job.of(manifest, "predict").to_bytes(), "weights": pack(self.weights)}
        pieces = [np.zeros((0, manifest.task.outcome.answer_size))]
        features = Features(manifest.task)
        for start in range(0, len(table), _ROWS_AT_ONCE):
            rows = table.take(np.arange(start, min(start + _ROWS_AT_ONCE, len(table))))
            x = encode_features(manifest.task, rows)
            if manifest.task.encoder:
                x = features.of(x, partial(_features, features, run))
            x = for_model(chain.inputs(x, self.state))
            if not manifest.model.built_in:
                spec = TensorSpec(shape=(len(x), manifest.model.outputs))
                output = run(parts | {"rows": pack({"x": x})}, 4 * spec.size + 1024)
                x = unpack(output, {"logits": spec})["logits"]
            pieces.append(chain.outputs(x, self.state))
        return np.concatenate(pieces)


def _features(features: Features, run: Run, images: NDArray[np.float32]) -> NDArray[Any]:
    return unpack(run(features.parts(images), features.byte_limit))["features"]


def _beside_weights(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not name.startswith(f"{MODEL}/")}
