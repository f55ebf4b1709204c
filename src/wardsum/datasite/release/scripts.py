"""Running a one-off script in the sandbox."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import ValidationError

from wardsum.study.code.job import Job
from wardsum.study.messages import MAX_OUTPUT_BYTES, NewOutputs, Outputs
from wardsum.study.policy import Policy
from wardsum.study.request import Request

if TYPE_CHECKING:
    from wardsum.data.table import Table
    from wardsum.sandbox import Sandbox


def run_script(
    request: Request,
    site: str,
    data: "Table | dict[str, bytes]",
    sandbox: "Sandbox",
    policy: Policy,
    log: Callable[[str], None],
) -> Outputs | None:
    """`data` is a table, which the script reads as CSV, or files by their paths."""
    from wardsum.data.bundles import bundled_files
    from wardsum.data.rows.frames import frame_to_bytes
    from wardsum.sandbox import Limits

    terms = request.terms
    job = Job(action="script", script=terms.files, dataset=terms.dataset, site=site)
    limits = Limits(
        policy.run_seconds, policy.run_memory_mb << 20, MAX_OUTPUT_BYTES, threads=policy.threads
    )
    if isinstance(data, dict):
        parts = {"files": bundled_files(data)}
    else:
        parts = {"frame": frame_to_bytes(data.frame)}
    outcome = sandbox.run({"job": job.to_bytes(), **parts}, limits)
    log(f"[script] {outcome.failure or 'output'}\n{outcome.log}")
    try:
        return NewOutputs.model_validate_json(outcome.output or b"")
    except ValidationError:
        return None
