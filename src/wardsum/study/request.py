"""A signed request: a study or a script. Each answers for its own objections and statement."""

import codecs
import hashlib
import tokenize
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from typing import Annotated, ClassVar

from pydantic import Field, TypeAdapter

from wardsum.data.schema import Schema
from wardsum.errors import WardsumError
from wardsum.learning.methods.releases import RowSums
from wardsum.learning.tensors import byte_limit
from wardsum.protocol.identity import Identity, Signed
from wardsum.record import explained
from wardsum.study import cost, feasibility, statement
from wardsum.study.manifest import Manifest
from wardsum.study.policy import Policy
from wardsum.study.stages import Position, Stage, schedule, stages_of
from wardsum.study.terms import Party, Script
from wardsum.study.upgrade.first import OUTDATED, FirstManifest, is_first_format
from wardsum.study.upgrade.manifest import converted_manifest

MAX_REQUEST_BYTES = 16 << 20
REQUEST = "study request"


@dataclass(frozen=True)
class Request(ABC):
    """Terms with the exact bytes that the researcher signed. Nothing here depends on a patient."""

    # A study has rounds, and a result that the researcher works out. A script has files.
    is_study: ClassVar[bool]
    is_outdated: ClassVar[bool] = False

    signed: Signed
    terms: Manifest | Script

    @staticmethod
    def read(signed: Signed) -> "Request":
        with explained("The request", "Both sides need the same version of Wardsum."):
            if is_first_format(signed.body):
                first = FirstManifest.model_validate_json(signed.body)
                return OutdatedRequest(signed, converted_manifest(first), first)
            terms = any_terms().validate_json(signed.body)
        return _KINDS[terms.kind](signed, terms)

    @staticmethod
    def sign(researcher: Identity, terms: Manifest | Script) -> "Request":
        request = Request.read(researcher.sign(REQUEST, terms.to_bytes()))
        if len(request.signed.to_bytes()) > MAX_REQUEST_BYTES:
            raise WardsumError(
                f"The request is over {MAX_REQUEST_BYTES >> 20} MB.", "Use fewer columns or layers."
            )
        return request

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.signed.body).digest()

    @property
    def id(self) -> str:
        return self.digest[:8].hex()

    @property
    def job_files(self) -> dict[str, bytes]:
        """What its Syft job holds."""
        code = {path: text.encode() for path, text in self.terms.files.items()}
        return {"manifest.json": self.signed.body, **code}

    @property
    def study(self) -> "StudyRequest":
        raise WardsumError(f"{self.id} is a one-off request.", "Give the id of a study.")

    @property
    def manifest(self) -> Manifest:
        return self.study.terms

    # What a site needs in order to serve it

    @property
    def other_sites(self) -> tuple[Party, ...]:
        """The sites that it must have pinned."""
        return ()

    @property
    def secret_sharers(self) -> tuple[str, ...]:
        return ()

    @property
    def auxiliaries(self) -> tuple[str, ...]:
        return ()

    @property
    def needed_sites(self) -> int:
        return 1

    @property
    def planned_releases(self) -> int:
        return 1

    @property
    def asks_for_figures(self) -> bool:
        return False

    @property
    def needs_figures(self) -> bool:
        """Whether an owner can approve it only by agreeing to that."""
        return False

    # What it costs

    @property
    def delta(self) -> float | None:
        """None without noise."""
        return None

    def epsilon(self, site: str) -> float | None:
        """None without noise."""
        return None

    @property
    def needs_review(self) -> bool:
        """False where noise and the site's own trainer leave an owner no code to read."""
        return True

    # Objections

    def policy_problems(self, policy: Policy, site: str) -> list[str]:
        problems = []
        if policy.require_noise and self.delta is None:
            problems.append("the policy requires noise")
        if self.terms.expires > datetime.now(UTC) + timedelta(policy.max_days, minutes=10):
            problems.append(f"it would stay open for more than {policy.max_days:g} days")
        return problems + self._own_policy_problems(policy, site)

    @abstractmethod
    def _own_policy_problems(self, policy: Policy, site: str) -> list[str]: ...

    @abstractmethod
    def lasting_problems(self, schema: Schema) -> list[str]:
        """What is checked once, because it is costly or cannot change."""

    # In plain words. Every sentence derives from the terms that the site enforces.

    @abstractmethod
    def patients_and_columns(self) -> list[str]: ...

    def unpublished(self, schema: Schema) -> list[str]:
        """What it reads of a site's rows that the site's schema does not show."""
        return []

    def whose_code(self) -> list[str]:
        return []

    def limits_on_rows(self) -> list[str]:
        return []

    @abstractmethod
    def what_leaves(self) -> list[str]: ...

    @abstractmethod
    def protection(self) -> list[str]: ...

    @abstractmethod
    def warnings(self, site: str) -> list[str]: ...


@dataclass(frozen=True)
class ScriptRequest(Request):
    is_study = False

    terms: Script

    def _own_policy_problems(self, policy: Policy, site: str) -> list[str]:
        # In UTF-7, say, Python would find code in what the owner reads as a comment.
        return [
            f"{path} declares another encoding than UTF-8"
            for path, text in self.terms.files.items()
            if path.endswith(".py") and not _is_read_as_utf8(text)
        ]

    def lasting_problems(self, schema: Schema) -> list[str]:
        return ["a script cannot read images"] if schema.image else []

    def patients_and_columns(self) -> list[str]:
        return [f"The script can read every row and column of the table {self.terms.dataset}."]

    def what_leaves(self) -> list[str]:
        return ["The files that the script writes, but only when an owner releases them."]

    def protection(self) -> list[str]:
        researcher = self.terms.researcher.email
        return [f"{researcher} receives this site's files as they are, with no masks and no noise."]

    def warnings(self, site: str) -> list[str]:
        return ["The script can copy records into its files. Read them before releasing."]


@dataclass(frozen=True)
class StudyRequest(Request):
    is_study = True

    terms: Manifest

    @property
    def study(self) -> "StudyRequest":
        return self

    @property
    def first_format(self) -> FirstManifest | None:
        """Its terms as they were signed, if Wardsum 0.1 made it."""
        return None

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return stages_of(self.terms)

    @cached_property
    def schedule(self) -> list[Position]:
        return schedule(self.stages)

    @property
    def main_stage(self) -> Stage:
        return next(stage for stage in self.stages if stage.method is self.terms.main)

    @property
    def upload_bytes(self) -> int:
        """What one site sends in one round of the main stage."""
        return self.terms.carriage.carrier().size(self.main_stage.shape)

    @property
    def parameters(self) -> int:
        """How many of the model's values a round of the main stage changes."""
        release = self.main_stage.release
        return 0 if isinstance(release, RowSums) else release.size

    @cached_property
    def relay_byte_limit(self) -> int:
        """For a call, or for the final model."""
        longest_sum = 8 * max(stage.shape.length for stage in self.stages)
        return 2 * byte_limit(self.terms.chain.specs) + longest_sum + 4096 * len(self.terms.cohort)

    @property
    def other_sites(self) -> tuple[Party, ...]:
        return self.terms.cohort

    @property
    def secret_sharers(self) -> tuple[str, ...]:
        return tuple(self.terms.members) if self.terms.fixed_cohort else ()

    @property
    def auxiliaries(self) -> tuple[str, ...]:
        return self.terms.carriage.addresses()

    @property
    def needed_sites(self) -> int:
        return self.terms.attendance.min_sites

    @property
    def planned_releases(self) -> int:
        return sum(stage.fits * stage.rounds for stage in self.stages)

    @property
    def asks_for_figures(self) -> bool:
        return self.terms.asks_for_figures

    @property
    def needs_figures(self) -> bool:
        return self.terms.split.needs_consent

    @property
    def delta(self) -> float | None:
        return self.terms.privacy.delta if self.terms.privacy else None

    def epsilon(self, site: str) -> float | None:
        return cost.epsilon(self.terms, site)

    @property
    def needs_review(self) -> bool:
        model = self.terms.model
        return not (self.terms.privacy and model and not model.code)

    def _own_policy_problems(self, policy: Policy, site: str) -> list[str]:
        return list(feasibility.under_policy(self.terms, self.stages, policy, site))

    def lasting_problems(self, schema: Schema) -> list[str]:
        return self.terms.task.mismatches(schema) + self.foregone(schema) + self.plan_problems()

    def foregone(self, schema: Schema) -> list[str]:
        """An analysis may describe what a model must not predict."""
        return self.terms.task.foregone(schema) if self.terms.model else []

    def plan_problems(self) -> list[str]:
        """Why no site could serve it, whatever its policy."""
        return feasibility.of_plan(self.terms, self.stages)

    def patients_and_columns(self) -> list[str]:
        return statement.patients_and_columns(self.terms)

    def unpublished(self, schema: Schema) -> list[str]:
        return statement.unpublished_levels(self.terms, schema)

    def whose_code(self) -> list[str]:
        return statement.whose_code(self.terms)

    def limits_on_rows(self) -> list[str]:
        return statement.limits_on_rows(self.terms)

    def what_leaves(self) -> list[str]:
        return statement.what_leaves(self.terms, self.stages)

    def protection(self) -> list[str]:
        return statement.protection(self.terms, self.stages)

    def warnings(self, site: str) -> list[str]:
        return list(statement.warnings(self.terms, site))


@dataclass(frozen=True)
class OutdatedRequest(StudyRequest):
    """A study of Wardsum 0.1. It is described as it was approved, and no site serves it."""

    is_outdated = True

    first: FirstManifest

    @property
    def first_format(self) -> FirstManifest:
        return self.first

    @property
    def main_stage(self) -> Stage:
        return next(stage for stage in self.stages if stage.method.name == self.first.main_kind)

    @property
    def planned_releases(self) -> int:
        return self.first.planned_releases

    def epsilon(self, site: str) -> float | None:
        return self.first.epsilon(site)

    def policy_problems(self, policy: Policy, site: str) -> list[str]:
        return [OUTDATED]

    def limits_on_rows(self) -> list[str]:
        return []

    def what_leaves(self) -> list[str]:
        return self.first.what_leaves()

    def protection(self) -> list[str]:
        return [
            *statement.secrecy(self.terms),
            "Under Wardsum 0.1 the researcher read every total, and chose each round's input.",
        ]

    def warnings(self, site: str) -> list[str]:
        return []


_KINDS: dict[str, type[Request]] = {"study": StudyRequest, "one-off": ScriptRequest}


def _is_read_as_utf8(source: str) -> bool:
    lines = iter(source.encode().splitlines(keepends=True))
    try:
        encoding, _ = tokenize.detect_encoding(lines.__next__)
    except SyntaxError:
        return False
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig", "ascii")


@cache
def any_terms() -> TypeAdapter[Manifest | Script]:
    return TypeAdapter(Annotated[Manifest | Script, Field(discriminator="kind")])
