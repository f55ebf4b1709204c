"""The database's tables. A change here needs a migration and a new `database.REVISION`."""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    LargeBinary,
    MetaData,
    String,
    Table,
)

metadata = MetaData()

members = Table(
    "members",
    metadata,
    Column("email", String, primary_key=True),
    Column("card", LargeBinary, nullable=False),
    Column("seen", Double, nullable=False),
)

invitations = Table(
    "invitations",
    metadata,
    Column("email", String, primary_key=True),
    Column("role", String, nullable=False),
    Column("token_digest", LargeBinary, nullable=False),
    Column("expires", Double, nullable=False),
    Column("used_by", String),  # a card's fingerprint
)

slots = Table(
    "slots",
    metadata,
    Column("sender", String, ForeignKey("members.email", ondelete="CASCADE"), primary_key=True),
    Column("slot", String, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),  # of the message
    Column("stored", BigInteger, nullable=False),  # of the blob, heading included
    Column("blob", String, nullable=False),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("sender", String, primary_key=True),
    Column("slot", String, primary_key=True),
    Column("recipient", String, primary_key=True),
    ForeignKeyConstraint(["sender", "slot"], ["slots.sender", "slots.slot"], ondelete="CASCADE"),
    Index("deliveries_by_recipient", "recipient"),
)

sums = Table(
    "sums",
    metadata,
    Column("owner", String, ForeignKey("members.email", ondelete="CASCADE"), primary_key=True),
    Column("name", String, primary_key=True),
    Column("terms", LargeBinary, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("touched", Double, nullable=False),
    Column("blob", String),  # the running total; none before the first contribution
)

contributions = Table(
    "contributions",
    metadata,
    Column("owner", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("site", String, primary_key=True),
    Column("receipt", LargeBinary),  # none while the site is awaited
    ForeignKeyConstraint(["owner", "name"], ["sums.owner", "sums.name"], ondelete="CASCADE"),
)
