"""Running a one-off script in the sandbox."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import ValidationError

from wardsum.study.code.job import Job
from wardsum.study.messages import MAX_OUTPUT_BYTES, Outputs
from wardsum.study.policy import Policy
from wardsum.study.request import Request

if TYPE_CHECKING:
    from wardsum.data.table import Table
    from wardsum.sandbox import Sandbox


def run_script(
    request: Request,
    site: str,
    table: "Table",
    sandbox: "Sandbox",
    policy: Policy,
    log: Callable[[str], None],
) -> Outputs | None:
    from wardsum.data.rows.frames import frame_to_bytes
    from wardsum.sandbox import Limits

    terms = request.terms
    job = Job(action="script", script=terms.source, dataset=terms.dataset, site=site)
    limits = Limits(
        policy.run_seconds, policy.run_memory_mb << 20, MAX_OUTPUT_BYTES, threads=policy.threads
    )
    outcome = sandbox.run({"job": job.to_bytes(), "frame": frame_to_bytes(table.frame)}, limits)
    log(f"[script] {outcome.failure or 'output'}\n{outcome.log}")
    try:
        return Outputs.model_validate_json(outcome.output or b"")
    except ValidationError:
        return None
