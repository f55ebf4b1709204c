"""The kind of noise that a study asks for. `calibration` then sets how much."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from wardsum.learning.methods.method import Method
from wardsum.learning.task import Task
from wardsum.study.definition import Study
from wardsum.study.manifest import Attendance, Noise, Privacy
from wardsum.study.messages import Offer
from wardsum.study.settings import DPSGD, UpdateNoise
from wardsum.study.terms import Member, Terms

if TYPE_CHECKING:
    from wardsum.researcher.planning.modelling import BuiltModel

_PATIENTS_A_SHARD, _MOST_SHARDS = 8, 64
_FEWEST_TO_SHARE = 3


def with_shards(study: Study, cohort: tuple[Member, ...]) -> tuple[Member, ...]:
    if not isinstance(asked := study.privacy, UpdateNoise):
        return cohort

    def usual(member: Member) -> int:
        return min(max(member.patients // _PATIENTS_A_SHARD, 1), _MOST_SHARDS)

    return tuple(member.changed(shards=asked.shards or usual(member)) for member in cohort)


def privacy_of(
    study: Study,
    methods: Sequence[Method],
    attendance: Attendance,
    task: Task,
    terms: Terms,
    offers: Mapping[str, Offer],
    model: "BuiltModel | None",
) -> Privacy | None:
    asked, noise = study.privacy, {method.name: Noise() for method in methods if method.rounds}
    if asked is None:
        return None
    if isinstance(asked, DPSGD):
        can_share = (
            study.encryption
            and attendance.min_sites >= _FEWEST_TO_SHARE
            and asked.local_steps == 1
            and not isinstance(asked.epsilon, dict)
        )
        sharing = asked.noise or ("shared" if can_share else "local")
        return Privacy(sharing=sharing, delta=asked.delta, noise=noise)
    seconds = asked.shard_seconds
    if seconds is None and model:
        from wardsum.data.schema.mock import mock_columns
        from wardsum.learning.encoding import with_derived

        rows = math.ceil(2 * max(member.rows / member.shards for member in terms.cohort))
        frame = with_derived(task, mock_columns(next(iter(offers.values())).columns, rows)).frame
        seconds = model.shard_seconds(task, frame)
    usual_delta = 0 if asked.mechanism == "laplace" else 1e-5
    return Privacy(
        mechanism=asked.mechanism,
        sharing=asked.noise,
        delta=usual_delta if asked.delta is None else asked.delta,
        noise=noise,
        shard_seconds=seconds or 1,
    )
