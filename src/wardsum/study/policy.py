"""An owner's standing rules. They are public, so a researcher can check a study beforehand."""

import math
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from wardsum.bundled import bundled
from wardsum.crypto import ckks
from wardsum.errors import WardsumError
from wardsum.privacy.graph.spec import problems as graph_problems
from wardsum.privacy.noise import MAX_STEPS, MIN_STEPS
from wardsum.protocol.identity import Email
from wardsum.record import Record, explained
from wardsum.study.layout import Layout
from wardsum.study.manifest import Manifest, OneOff


class Policy(Record):
    """policies/default.toml explains each field."""

    version: Literal[1]
    require_noise: bool = False
    approve_dp_sgd_from: tuple[Email, ...] = ()
    min_sites: int = Field(default=3, ge=2)
    changing_cohort: Literal["never", "with-noise", "always"] = "with-noise"
    min_patients: int = Field(default=10, ge=1)
    min_cell: int = Field(default=5, ge=0)
    epsilon_budget: float = Field(default=10, ge=0)
    delta_budget: float = Field(default=1e-4, ge=0, lt=1)
    max_releases: int = Field(default=5000, ge=1)
    max_model_values: int = Field(default=50_000_000, ge=1)
    max_days: float = Field(default=365, gt=0, le=36_500)
    run_seconds: float = Field(default=3600, gt=0)
    run_memory_mb: int = Field(default=4096, ge=64)
    use_gpu: bool = False

    @classmethod
    def load(cls, name_or_path: str | Path) -> Self:
        """A file, or the name of one in `policies/`."""
        shipped = {path.stem: path for path in bundled("policies").glob("*.toml")}
        path = shipped.get(str(name_or_path), Path(name_or_path))
        try:
            fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise WardsumError(
                f"Cannot read the policy {path}: {error}.",
                f"Give a TOML file, or one of: {', '.join(sorted(shipped))}.",
            ) from None
        with explained(f"The policy {path}", "`wardsum site policy show` lists the fields."):
            return cls.model_validate(fields)

    def problems(self, terms: Manifest | OneOff, site: str) -> list[str]:
        """Why `site` may not serve this request. Nothing here depends on a patient."""
        noised = isinstance(terms, Manifest) and terms.privacy is not None
        rules = [
            (noised or not self.require_noise, "the policy requires noise"),
            (
                terms.members[site].patients >= self.min_patients,
                f"the dataset declares fewer than {self.min_patients} patients",
            ),
            (
                terms.expires <= datetime.now(UTC) + timedelta(self.max_days, minutes=10),
                f"it would stay open for more than {self.max_days:g} days",
            ),
            *(self._study_rules(terms) if isinstance(terms, Manifest) else []),
        ]
        return [problem for holds, problem in rules if not holds]

    def _study_rules(self, manifest: Manifest) -> list[tuple[bool, str]]:
        in_a_sum = manifest.min_sites - bool(manifest.kept_out)
        privacy = manifest.privacy
        local_noise = privacy is not None and privacy.sharing == "local"
        changing = manifest.min_sites < len(manifest.cohort)
        may_change = {"never": False, "with-noise": bool(privacy), "always": True}
        releases = len(manifest.fits) * sum(s.rounds + s.retries for s in manifest.stages)
        values = sum(tensor.size for tensor in manifest.tensors.values())
        return [
            (
                privacy is not None or manifest.encryption != "none",
                "updates would leave neither masked nor noised",
            ),
            (
                local_noise or in_a_sum >= self.min_sites,
                f"the policy needs {self.min_sites} sites in every sum, or local noise; "
                f"the study allows {in_a_sum}",
            ),
            (
                not changing or may_change[self.changing_cohort],
                f"the cohort may change between rounds; the policy says {self.changing_cohort!r}",
            ),
            (
                releases <= self.max_releases,
                f"it plans {releases:,} releases; the policy allows {self.max_releases:,}",
            ),
            (
                values <= self.max_model_values,
                f"the model has {values:,} values; the policy allows {self.max_model_values:,}",
            ),
            (
                privacy is None or privacy.shard_seconds <= self.run_seconds,
                f"a shard would run for more than {self.run_seconds:g} seconds",
            ),
        ]


def plan_problems(manifest: Manifest) -> list[str]:
    """Why no site could serve this study, whatever its policy."""
    problems = graph_problems(manifest.graph) if manifest.graph else []
    if manifest.ckks_key:
        ckks.check_public_key(manifest.ckks_key)
    for stage in manifest.stages:
        layout = Layout(manifest, stage)
        if manifest.privacy and math.isinf(layout.sensitivity):
            return [f"the {stage.kind} stage cannot be run with noise"]
        if not layout.fits_a_word:
            problems.append(f"the sums of the {stage.kind} stage would not fit in 64 bits")
        if manifest.privacy and not all(
            MIN_STEPS <= layout.noise(member, sites) <= MAX_STEPS
            for member in manifest.cohort
            for sites in (manifest.min_sites, len(manifest.cohort))
        ):
            problems.append(f"the noise of the {stage.kind} stage does not suit its grid")
    return problems
