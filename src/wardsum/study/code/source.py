"""A study's code as text: what the owner reads, and what the sandbox runs."""

from typing import Annotated

from pydantic import Field

from wardsum.record import Record

_Entry = Annotated[str, Field(pattern=r"^[^\W\d]\w{0,99}$")]


class Code(Record):
    """One module, and the names in it of the model's factory and of the training function."""

    source: str = Field(max_length=1 << 20)
    model: _Entry
    train: _Entry
