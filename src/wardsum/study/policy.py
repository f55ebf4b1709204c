"""An owner's standing rules. They are public, so a researcher can check a study beforehand."""

import tomllib
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from wardsum.bundled import bundled
from wardsum.errors import WardsumError
from wardsum.protocol.identity import Email
from wardsum.record import Record, explained


class Policy(Record):
    """policies/default.toml explains each field."""

    version: Literal[1]
    require_noise: bool = False
    approve_dp_sgd_from: tuple[Email, ...] = ()
    min_sites: int = Field(default=3, ge=2)
    changing_cohort: Literal["never", "with-noise", "always"] = "with-noise"
    min_patients: int = Field(default=10, ge=1)
    min_cell: int = Field(default=5, ge=0)
    small_cells: Literal["cohort", "site"] = "cohort"
    epsilon_budget: float = Field(default=10, ge=0)
    delta_budget: float = Field(default=1e-4, ge=0, lt=1)
    max_rows_per_patient: int = Field(default=100, ge=1, le=10**9)
    max_releases: int = Field(default=5000, ge=1)
    max_model_values: int = Field(default=50_000_000, ge=1)
    max_days: float = Field(default=365, gt=0, le=36_500)
    study_memory_mb: int = Field(default=0, ge=0)
    scratch_disk_mb: int = Field(default=0, ge=0)
    run_seconds: float = Field(default=3600, gt=0)
    run_memory_mb: int = Field(default=4096, ge=64)
    threads: int = Field(default=0, ge=0, le=4096)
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
