"""From a study and the sites' offers to the request that the owners will be asked to approve."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from wardsum.crypto.masks import StudyKey
from wardsum.data.schema import find_name
from wardsum.errors import refuse_all
from wardsum.learning.hooks import Hooks
from wardsum.learning.methods.method import Method, Rules
from wardsum.learning.task import Task, resolve_task
from wardsum.learning.tensors import Tensors, digest_of
from wardsum.protocol.identity import Card, Identity
from wardsum.record import explained
from wardsum.researcher.planning import calibration, noise
from wardsum.researcher.planning.keys import Keys
from wardsum.researcher.planning.validating import SavedModel
from wardsum.study.composition import Composition
from wardsum.study.definition import Study, Validation
from wardsum.study.manifest import Attendance, Manifest, Model
from wardsum.study.messages import Offer
from wardsum.study.request import Request, StudyRequest
from wardsum.study.splits import Everyone, Folds, Holdout, KeptOut, SiteFolds, Split
from wardsum.study.terms import Member, Party, Terms
from wardsum.study.trained import TrainedModel
from wardsum.study.unused import unused_settings

if TYPE_CHECKING:
    from wardsum.researcher.planning.rehearsing import OpenSandbox

_REMEDY = "docs/studies.md explains each setting."
_STOPPING_SHARE = 0.125


@dataclass(frozen=True)
class Plan:
    request: StudyRequest
    weights: Tensors
    keys: Keys

    @property
    def manifest(self) -> Manifest:
        return self.request.terms


def task_of(study: Study, offers: Mapping[str, Offer]) -> Task:
    schemas = {site: offer.columns for site, offer in offers.items()}
    rest = study.where, study.derived, study.subgroups
    analysis = study.analysis if isinstance(study.analysis, Method) else None
    names_all = analysis and not analysis.reads_features()
    listed = study.features or (study.named_columns if names_all else None)
    task = resolve_task(schemas, study.label, listed, *rest)
    read = [column.name for column in (*task.features, *task.outcome.columns)]
    if missing := [name for name in study.named_columns if not find_name(name, read)]:
        features = [*(column.name for column in task.features), *missing]
        task = resolve_task(schemas, study.label, features, *rest)
    if analysis and analysis.needs_number:
        task = task.with_number_outcome()
    unused = ["nothing reads its derived columns"] if study.derived and not task.derived else []
    refuse_all("The study is not valid:", unused, "Name one as the label, a feature or a term.")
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
            max_rows_per_patient=offer.max_rows_per_patient,
            own_split=offer.own_split,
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


def check_policies(request: Request, offers: Mapping[str, Offer]) -> None:
    refuse_all(
        "The sites' policies would refuse this:",
        _policy_problems(request, offers),
        "Change the study, or ask the owners about their policies.",
    )


def _policy_problems(request: Request, offers: Mapping[str, Offer]) -> list[str]:
    return [
        f"{site}: {problem}"
        for site, offer in offers.items()
        for problem in request.policy_problems(offer.policy, site)
    ]


def plan(
    study: Study,
    offers: Mapping[str, Offer],
    researcher: Identity,
    sites: Mapping[str, Card],
    *,
    replaces: str | None = None,
    auxiliaries: Collection[str] = (),
    rehearse_in: "OpenSandbox | None" = None,
    as_written: bool = True,
) -> Plan:
    """A study that is not `as_written` is a variation, which may have settings left over."""
    said = study.model_dump(include={"name", "purpose", "ethics_ref", "dataset"})
    terms = terms_of(researcher.card, sites, offers, study.days, replaces=replaces, **said)
    terms = terms.changed(cohort=noise.with_shards(study, terms.cohort))
    weights, built, saved = Tensors(), None, None
    if isinstance(study.analysis, Validation):
        saved = SavedModel(TrainedModel.load(study.analysis.model))
        study = saved.reading_its_columns(study)
    offered = task_of(study, offers)
    task = saved.task_at(offered) if saved else offered
    if study.scale and not (study.privacy or study.analysis or study.trees or task.image):
        task = task.changed(beyond_bounds=True)
    patients = sum(member.patients for member in terms.cohort)
    shard_size = max(member.patients / member.shards for member in terms.cohort)
    if study.threshold:
        task = task.changed(outcome=task.outcome.with_threshold(study.threshold))
    keys, carriage = Keys.generate(study.encryption, auxiliaries)
    with explained("The study", _REMEDY):
        split, attendance = _split(study, offers), _attendance(study, len(offers))
        methods: tuple[Method, ...]
        if saved:
            judging = Composition(study, task, Hooks(), (), patients, True, shard_size).judging(1)
            weights, model = saved.trained.weights, saved.model(bool(study.privacy))
            methods = saved.methods(offered, judging)
        elif isinstance(study.analysis, Method):
            model, methods = None, (study.analysis,)
        else:
            if not study.trees:
                from wardsum.researcher.planning.modelling import BuiltModel

                built = BuiltModel.of(study, task)
                task = built.task
            steps = Composition(
                study,
                task,
                built.hooks if built else Hooks(),
                built.trained(bool(study.privacy)) if built else (),
                patients,
                bool(split.evaluated_fits),
                shard_size,
                has_graph=bool(built and built.graph),
                has_buffers=bool(built and built.trains_buffers),
            )
            weights, methods = built.weights if built else {}, steps.methods()
            model = (built.signed_as if built else _without_code)(study, steps.outputs)
        manifest = Manifest(
            **dict(terms),
            researcher_key=StudyKey(keys.mask_secret).public,
            task=task,
            attendance=attendance,
            split=split,
            model=model,
            methods=methods,
            carriage=carriage,
            privacy=noise.privacy_of(study, methods, attendance, task, terms, offers, built),
            rules=_rules(study, offers),
            seed=study.seed,
        )
        if study.privacy:
            manifest = calibration.calibrated(manifest, study.privacy.epsilon)
    request = Request.sign(researcher, manifest).study
    problems = [*(unused_settings(study, manifest) if as_written else ()), *request.plan_problems()]
    problems += [
        f"{site}: {problem}"
        for site, offer in offers.items()
        for problem in request.foregone(offer.columns)
    ]
    if built and rehearse_in:
        from wardsum.researcher.planning.rehearsing import code_problems

        if found := code_problems(manifest, weights, next(iter(offers.values())), rehearse_in):
            problems = [*found, *problems, *_policy_problems(request, offers)]
            refuse_all("The study cannot be run:", problems, "See docs/training-code.md.")
    refuse_all("The study cannot be run:", problems, _REMEDY)
    check_policies(request, offers)
    return Plan(request, weights, keys)


def _without_code(study: Study, outputs: int) -> Model:
    given = study.class_weights
    class_weights = () if given is None or isinstance(given, str) else tuple(given)
    return Model(
        tensors={}, outputs=outputs, starting_digest=digest_of({}), class_weights=class_weights
    )


def _split(study: Study, sites: Collection[str]) -> Split:
    # Trees keep their own patients apart, since they judge themselves in every round.
    stops = study.early_stopping and not (study.analysis or study.trees)
    return _held_out(study, sites).changed(stopping=_STOPPING_SHARE if stops else 0)


def _held_out(study: Study, sites: Collection[str]) -> Split:
    if study.analysis:
        return Everyone() if isinstance(study.analysis, Validation) else Holdout()
    if study.kept_out:
        refuse_all(
            "The study is not valid:",
            ["a site is kept out without folds"] if study.folds else [],
            _REMEDY,
        )
        return KeptOut(site=study.kept_out)
    if study.folds == "sites":
        return SiteFolds(sites=tuple(sorted(sites)))
    return Folds(count=study.folds) if study.folds else Holdout(share=study.holdout)


def _attendance(study: Study, sites: int) -> Attendance:
    asked = study.sites_per_round or sites
    return Attendance(
        min_sites=study.min_sites or asked, sites_per_round=asked, patience=study.patience
    )


def _rules(study: Study, offers: Mapping[str, Offer]) -> Rules:
    policies = [offer.policy for offer in offers.values()]
    rules = Rules(min_sites=max(policy.min_sites for policy in policies))
    if study.privacy:
        return rules
    return rules.changed(
        min_cell=max(policy.min_cell for policy in policies),
        min_patients=max(policy.min_patients for policy in policies),
    )
