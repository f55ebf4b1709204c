"""The operator's settings, kept in `aggregator.toml`."""

import tomllib
from pathlib import Path
from typing import Literal, Self

import tomli_w
from pydantic import Field, PositiveFloat, PositiveInt

from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.protocol.invitation import Origin
from wardsum.record import Record, explained

DAY = 86_400


class Limits(Record):
    # For one party:
    stored_bytes: PositiveInt = 8 * 2**30
    slots: PositiveInt = 2000
    sums: PositiveInt = 200
    requests_at_once: PositiveInt = 64
    requests_per_second: PositiveInt = 1000
    # For one network address:
    anonymous_requests_per_second: PositiveInt = 100
    # For the whole aggregator:
    connections: PositiveInt = 2000
    spare_disk_bytes: PositiveInt = 32 * 2**20
    stall_seconds: PositiveFloat = 60
    slot_days: PositiveFloat = 90
    sum_days: PositiveFloat = 30


class Settings(Record):
    format: Literal[1] = 1
    url: Origin
    # Without these three, the home holds a generated certificate and a SQLite database.
    cert: Path | None = None
    key: Path | None = None
    database: str | None = Field(default=None, repr=False)
    limits: Limits = Limits()

    @classmethod
    def read(cls, path: Path) -> Self:
        remedy = "Correct it; docs/aggregator.md lists the settings."
        try:
            content = tomllib.loads(path.read_text("utf-8"))
        except ValueError as error:
            raise WardsumError(f"{path} is not valid TOML: {error}", remedy) from None
        with explained(str(path), remedy):
            return cls.model_validate(content)

    def write(self, path: Path) -> None:
        write_durably(path, tomli_w.dumps(self.model_dump(mode="json", exclude_none=True)).encode())
