"""Members, invitations, slots and sums."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    LargeBinary,
    String,
)

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "members",
        Column("email", String, primary_key=True),
        Column("card", LargeBinary, nullable=False),
        Column("seen", Double, nullable=False),
    )
    op.create_table(
        "invitations",
        Column("email", String, primary_key=True),
        Column("role", String, nullable=False),
        Column("token_digest", LargeBinary, nullable=False),
        Column("expires", Double, nullable=False),
        Column("used_by", String),
    )
    op.create_table(
        "slots",
        Column("sender", String, ForeignKey("members.email", ondelete="CASCADE"), primary_key=True),
        Column("slot", String, primary_key=True),
        Column("sequence", BigInteger, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("stored", BigInteger, nullable=False),
        Column("blob", String, nullable=False),
    )
    op.create_table(
        "deliveries",
        Column("sender", String, primary_key=True),
        Column("slot", String, primary_key=True),
        Column("recipient", String, primary_key=True),
        ForeignKeyConstraint(
            ["sender", "slot"], ["slots.sender", "slots.slot"], ondelete="CASCADE"
        ),
        Index("deliveries_by_recipient", "recipient"),
    )
    op.create_table(
        "sums",
        Column("owner", String, ForeignKey("members.email", ondelete="CASCADE"), primary_key=True),
        Column("name", String, primary_key=True),
        Column("terms", LargeBinary, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("touched", Double, nullable=False),
        Column("blob", String),
    )
    op.create_table(
        "contributions",
        Column("owner", String, primary_key=True),
        Column("name", String, primary_key=True),
        Column("site", String, primary_key=True),
        Column("receipt", LargeBinary),
        ForeignKeyConstraint(["owner", "name"], ["sums.owner", "sums.name"], ondelete="CASCADE"),
    )
