"""From a study and the sites' offers to the manifest that the owners will be asked to approve."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from wardsum.data.schema import find_name
from wardsum.errors import WardsumError, refuse_all
from wardsum.learning.task import Task, resolve_task
from wardsum.protocol.identity import Card
from wardsum.record import explained
from wardsum.researcher.planning import calibration
from wardsum.researcher.planning.keys import Keys
from wardsum.study.definition import Study
from wardsum.study.layout import Layout
from wardsum.study.manifest import SHARES, Manifest, Member, Party, Privacy, Stage, Terms
from wardsum.study.messages import Offer
from wardsum.study.policy import plan_problems
from wardsum.study.settings import DPSGD, Shares, UpdateNoise
from wardsum.study.summations import analysis_for, summations
from wardsum.study.tensors import Tensors, digest_of

if TYPE_CHECKING:
    from wardsum.researcher.planning.modelling import Model

_ROUNDS, _DP_SGD_ROUNDS, _UPDATE_NOISE_ROUNDS = 20, 30, 10
_PATIENTS_A_SHARD, _MOST_SHARDS = 8, 64
_LARGEST_BATCH, _ENOUGH_FOR_FINE_BINS = 4096, 20_000
_REMEDY = "docs/studies.md explains each setting."


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    weights: Tensors
    keys: Keys


def task_of(study: Study, offers: Mapping[str, Offer]) -> Task:
    schemas = {site: offer.columns for site, offer in offers.items()}
    task = resolve_task(schemas, study.label, study.features, study.where)
    read = [*(column.name for column in task.features), task.outcome.column.name]
    if missing := [name for name in study.named_columns if not find_name(name, read)]:
        features = [*(column.name for column in task.features), *missing]
        return resolve_task(schemas, study.label, features, study.where)
    return task


def terms_of(
    researcher: Card,
    sites: Mapping[str, Card],
    offers: Mapping[str, Offer],
    days: float,
    **fields: Any,
) -> Terms:
    cohort = [
        Member(
            email=site,
            fingerprint=sites[site].fingerprint,
            version=offer.version,
            patients=offer.patients,
            rows=offer.rows,
        )
        for site, offer in sorted(offers.items())
    ]
    with explained("The request", _REMEDY):
        return Terms(
            researcher=Party(email=researcher.email, fingerprint=researcher.fingerprint),
            expires=datetime.now(UTC) + timedelta(days),
            cohort=tuple(cohort),
            **fields,
        )


def check_policies(terms: Any, offers: Mapping[str, Offer]) -> None:
    refuse_all(
        "The sites' policies would refuse this:",
        [
            f"{site}: {problem}"
            for site, offer in offers.items()
            for problem in offer.policy.problems(terms, site)
        ],
        "Change the study, or ask the owners about their policies.",
    )


def plan(
    study: Study,
    offers: Mapping[str, Offer],
    researcher: Card,
    sites: Mapping[str, Card],
    *,
    replaces: str | None = None,
    auxiliaries: Collection[str] = (),
    fits: tuple[tuple[float, float], ...] | None = None,
) -> Plan:
    task = task_of(study, offers)
    keys, public_keys = Keys.generate(study.encryption)
    if isinstance(study.encryption, Shares):
        if len(auxiliaries) < SHARES:
            raise WardsumError(
                f"Shares need {SHARES} auxiliary aggregators; you have joined {len(auxiliaries)}.",
                "Run `wardsum researcher join INVITE --auxiliary` for each, as must every site.",
            )
        public_keys["auxiliaries"] = tuple(sorted(auxiliaries)[:SHARES])
    said = study.model_dump(include={"name", "purpose", "ethics_ref", "dataset"})
    terms = terms_of(researcher, sites, offers, study.days, replaces=replaces, **said)
    model = None
    if study.analysis is None:
        from wardsum.researcher.planning.modelling import Model

        model = Model.of(study, task)
    weights = model.weights if model else {}
    in_a_round = study.sites_per_round or len(offers)
    draft = Manifest.model_construct(
        **{**dict(terms), "cohort": tuple(_with_shards(m, study) for m in terms.cohort)},
        **{name: getattr(study, name) for name in ("patience", "strategy", "seed", "analysis")},
        **(_learning(study, task, model) if model else _ANALYSIS),
        **public_keys,
        task=task,
        min_sites=study.min_sites or in_a_round,
        sites_per_round=in_a_round,
        fits=fits or _fits(study),
        starting_digest=digest_of(weights) if study.starting_weights else None,
        stages=(),
        privacy=None,
    )
    draft = draft.model_copy(update={"privacy": _privacy(study, draft, model, offers)})
    draft = draft.model_copy(update={"stages": _stages(study, draft, model)})
    if study.privacy:
        draft = _noised(study.privacy, _validated(draft))
    manifest = _validated(draft)
    refuse_all("The study cannot be run:", plan_problems(manifest), _REMEDY)
    check_policies(manifest, offers)
    return Plan(manifest, weights, keys)


_ANALYSIS: dict[str, Any] = {
    "code": None,
    "graph": None,
    "tensors": {},
    "scale": False,
    "class_weights": None,
}


def _learning(study: Study, task: Task, model: "Model") -> dict[str, Any]:
    weights = study.class_weights
    if not (weights is None or isinstance(weights, str) or len(weights) == len(task.classes)):
        raise WardsumError(
            f"The study has {len(weights)} class weights for {len(task.classes)} classes.",
            f"Give one for each of {task.classes}, in that order.",
        )
    return {
        "code": model.code,
        "graph": model.graph,
        "tensors": model.tensors,
        "forest": model.forest,
        "scale": study.scale and not task.image,
        "class_weights": weights if weights is None or isinstance(weights, str) else tuple(weights),
        "kept_out": study.kept_out,
        **study.model_dump(include={"impute", "labelled", "site_figures"}),
    }


def _validated(draft: Manifest) -> Manifest:
    with explained("The study", _REMEDY):
        return Manifest.model_validate(dict(draft))


def _fits(study: Study) -> tuple[tuple[float, float], ...]:
    """After the folds, a last fit on everyone gives the model that is kept."""
    if study.analysis:
        return ((0, 0),)
    if study.folds:
        return (*((n / study.folds, (n + 1) / study.folds) for n in range(study.folds)), (0, 0))
    return ((0, study.holdout),)


def _with_shards(member: Member, study: Study) -> Member:
    if not isinstance(study.privacy, UpdateNoise):
        return member
    usual = min(max(member.patients // _PATIENTS_A_SHARD, 1), _MOST_SHARDS)
    return member.model_copy(update={"shards": study.privacy.shards or usual})


def _privacy(
    study: Study, draft: Manifest, model: "Model | None", offers: Mapping[str, Offer]
) -> Privacy | None:
    asked = study.privacy
    if isinstance(asked, DPSGD):
        can_share = study.encryption and draft.min_sites >= 3 and asked.local_steps == 1
        one_epsilon = not isinstance(asked.epsilon, dict)
        patients = sum(member.patients for member in draft.cohort)
        return Privacy(
            method="dp-sgd",
            sharing=asked.noise or ("shared" if can_share and one_epsilon else "local"),
            delta=asked.delta,
            sampling_rate=asked.sampling_rate or min(1, _LARGEST_BATCH / patients),
            local_steps=asked.local_steps,
        )
    if asked is None:
        return None
    seconds = asked.shard_seconds
    if seconds is None and model:
        from wardsum.data.schema.mock import mock_table

        rows = math.ceil(2 * max(member.rows / member.shards for member in draft.cohort))
        frame = mock_table(next(iter(offers.values())).columns, rows).frame
        seconds = model.shard_seconds(draft.task, frame)
    usual_delta = 0 if asked.mechanism == "laplace" else 1e-5
    return Privacy(
        method="update-noise",
        mechanism=asked.mechanism,
        sharing=asked.noise,
        delta=usual_delta if asked.delta is None else asked.delta,
        shard_seconds=seconds or 1,
    )


def _stages(study: Study, draft: Manifest, model: "Model | None") -> tuple[Stage, ...]:
    noised, changing = bool(study.privacy), draft.min_sites < len(draft.cohort)

    many = sum(member.patients for member in draft.cohort) >= _ENOUGH_FOR_FINE_BINS

    def stage(kind: str, rounds: int, **fields: Any) -> Stage:
        # With noise, every attempt that is planned costs ε, whether or not it is made.
        retries = (0 if noised else 4) + (1 + rounds // 5 if changing else 0)
        noise = {"multiplier": 1, "bins": 32 if many else 8} if noised else {}
        with explained("The study", _REMEDY):
            return Stage.model_validate(
                {"kind": kind, "rounds": rounds, "retries": retries, **noise, **fields}
            )

    if model is None:
        assert study.analysis
        return (stage("analysis", analysis_for(draft.task, study.analysis).rounds),)
    summed = {kind: stage(kind, method.rounds) for kind, method in summations(draft).items()}
    stages = [summed["imputation"]] if "imputation" in summed else []
    if draft.scale or draft.class_weights == "balanced":
        stages.append(stage("statistics", 1))
    clip = {"clip": study.privacy.clip} if study.privacy else {}
    pretraining = study.pretraining_rounds
    if pretraining is None:
        pretraining = 0 if noised else model.default("pretraining_rounds", 1)
    if model.forest and study.rounds:
        pretraining = study.rounds
    for layer, tensors in enumerate(model.pretraining_plan if pretraining and model.code else []):
        stages.append(stage("pretrain", pretraining, tensors=tensors, layer=layer, **clip))
    if noised:
        usual = _DP_SGD_ROUNDS if draft.uses_dp_sgd else _UPDATE_NOISE_ROUNDS
    else:
        usual = model.default("rounds", _ROUNDS)
    rounds = study.rounds or usual
    stages.append(summed.get("forest") or stage("train", rounds, tensors=model.trained, **clip))
    if any(start < end for start, end in draft.fits):
        curve = 1 if noised or model.forest or study.folds else 10
        stages.append(stage("evaluate", min(study.evaluations or curve, stages[-1].rounds)))
    return tuple(stages)


def _noised(asked: DPSGD | UpdateNoise, draft: Manifest) -> Manifest:
    manifest = calibration.calibrated(draft, asked.epsilon)
    patients = sum(member.patients for member in manifest.cohort)
    if manifest.class_weights != "balanced" and any(
        stage.kind == "statistics"
        # Variances are worth their share of ε only if the noise leaves two digits of them.
        and Layout(manifest, stage).total_noise(list(manifest.cohort)) > patients / 200
        for stage in manifest.stages
    ):
        means_only = tuple(stage.model_copy(update={"full": False}) for stage in draft.stages)
        manifest = calibration.calibrated(
            draft.model_copy(update={"stages": means_only}), asked.epsilon
        )
    if isinstance(asked, DPSGD) and manifest.privacy and manifest.graph:
        rate = asked.learning_rate or calibration.learning_rate(manifest)
        privacy = manifest.privacy.model_copy(update={"learning_rate": rate})
        return manifest.model_copy(update={"privacy": privacy})
    return manifest
