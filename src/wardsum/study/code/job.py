"""The instructions for one run in the sandbox."""

from typing import Literal, Self

from wardsum.learning.features.encoder import Architecture
from wardsum.learning.outcomes.registry import AnyOutcome
from wardsum.privacy.graph.spec import Graph
from wardsum.record import Record
from wardsum.study.code.source import Code
from wardsum.study.manifest import Manifest

# The part, and the tensor of bytes in the answer, that hold `round.state`.
STATE = "/state"
# The part that holds more of "rows", as a file to map, where they are too many to copy.
MAPPED_ROWS = "/rows"
# In the answer to a `timed` job, the seconds of processor time that its run took.
WORKED = "/worked"
# They prefix what Scaffold adds to each gradient, among the rows, and the answer's mean gradients.
CORRECTION, GRADIENT = "/correction", "/gradient"
# Beyond this, `round.state` has room for three float32 copies of the model.
_SPARE_STATE_BYTES = 16 << 20


class Job(Record):
    """It travels beside the parts "weights", "rows" and, for training, "frame" and `STATE`."""

    action: (
        Literal["build", "train", "pretrain", "differentiate", "predict", "export", "gradient"]
        | Literal["features", "export-features", "script"]
    )
    code: Code | None = None
    graph: Graph | None = None
    script: dict[str, str] = {}  # its files, the entry point first
    input_shape: tuple[int, ...] = ()
    outcome: AnyOutcome | None = None
    dataset: str = ""
    site: str = ""
    tensors: tuple[str, ...] = ()
    layer: int = 0
    round: int = 1
    rounds: int = 1
    seed: int | None = None
    proximal: float = 0
    state_bytes: int = 0
    rehearsal: bool = False  # It then answers with a list of problems.
    timed: bool = False  # Only a graph's answer can be believed.
    gpu: bool = False
    clip: float = 1
    unit: int = 1
    usual_rows: int = 0
    architecture: Architecture | None = None  # of a public network

    @classmethod
    def of(cls, manifest: Manifest, action: str, **fields: object) -> Self:
        """Submitted code is left out wherever the traced graph can do the work."""
        model = manifest.model
        assert model
        traced = action in ("gradient", "predict", "export") and model.graph
        state_bytes = _SPARE_STATE_BYTES + 12 * sum(spec.size for spec in model.tensors.values())
        return cls.model_validate(
            {
                "action": action,
                **({"graph": model.graph} if traced else {"code": model.code}),
                "input_shape": manifest.task.input_shape,
                "outcome": manifest.task.outcome,
                # A shard has no files, so Syft cannot offer it its rows.
                "dataset": "" if manifest.privacy else manifest.dataset,
                "state_bytes": state_bytes if action == "train" and not manifest.privacy else 0,
                **fields,
            }
        )
