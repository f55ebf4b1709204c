"""The base of every stored or transmitted structure."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, ConfigDict, ValidationError

from wardsum.errors import refuse_all


class Record(BaseModel):
    """Immutable, with no unknown fields and no NaN; bytes travel as base64."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        defer_build=True,
    )

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


@contextmanager
def explained(subject: str, remedy: str) -> Iterator[None]:
    """Turn a failed validation into one readable error that lists every field."""
    try:
        yield
    except ValidationError as error:
        problems = [
            ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
            for problem in error.errors()
        ]
        refuse_all(f"{subject} is not valid:", problems, remedy)
