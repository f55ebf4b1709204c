"""What remains to be done once a transaction has committed."""

from dataclasses import dataclass, field


@dataclass
class Change:
    concerned: set[str] = field(default_factory=set)  # parties whose listing may now differ
    freed: list[str | None] = field(default_factory=list)  # blobs to which no row refers any more
