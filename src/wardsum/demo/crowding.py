"""Giving shards time enough on the one machine that all of a demo's hospitals share."""

import os
import time

from wardsum.study.definition import Study
from wardsum.study.settings import UpdateNoise

# The bundled studies' `shard_seconds` suit so many hospitals to each idle core.
_SITES_A_CORE = 5
_TRIALS, _TRIAL_SECONDS = 3, 0.1


def with_time_for_shards(study: Study, sites: int) -> Study:
    """A late shard counts as zero, so a small or busy machine must be slower, and not worse."""
    privacy = study.privacy
    if not (isinstance(privacy, UpdateNoise) and privacy.shard_seconds):
        return study
    crowding = max(sites / (os.cpu_count() or 1) / _SITES_A_CORE, 1)
    crowding *= min(_slowdown() for _ in range(_TRIALS))
    seconds = round(privacy.shard_seconds * crowding, 2)
    return study.changed(privacy=privacy.changed(shard_seconds=seconds))


def _slowdown() -> float:
    """How many times as long other programs make this thread's work."""
    start, worked = time.monotonic(), time.thread_time()
    while time.thread_time() < worked + _TRIAL_SECONDS:
        pass
    return max((time.monotonic() - start) / _TRIAL_SECONDS, 1)
