"""The base of every stored or transmitted structure."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from wardsum.errors import refuse_all

Positive = Annotated[float, Field(gt=0, le=1e9)]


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

    def changed(self, **fields: Any) -> Self:
        """A copy with other values for these fields, which are checked like the first."""
        return type(self)(
            **{name: getattr(self, name) for name in type(self).model_fields} | fields
        )


class Setting(Record):
    """A record that users write themselves."""

    if not TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None:
            with explained(f"ws.{type(self).__name__}", "docs/studies.md lists its settings."):
                super().__init__(**fields)

        # Only a direct call gets this wording; parsing a message reports its own errors.
        __init__.__pydantic_base_init__ = True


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
