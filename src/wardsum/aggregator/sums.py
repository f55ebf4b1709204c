"""The rows of sums. One transaction names the new total and records whose part it now holds."""

import time
from dataclasses import dataclass
from http import HTTPStatus

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from wardsum.aggregator.change import Change
from wardsum.aggregator.errors import ApiError, over_quota
from wardsum.aggregator.tables import contributions, sums
from wardsum.protocol.identity import Signed
from wardsum.protocol.wire import Receipt, Receipts, SumState, Terms

_THIS = (sums.c.owner == bindparam("who")) & (sums.c.name == bindparam("which"))
_PARTS = (contributions.c.owner == bindparam("who")) & (contributions.c.name == bindparam("which"))
_PART = _PARTS & (contributions.c.site == bindparam("member"))
_STANDING = select(sums, contributions.c.receipt).join(contributions).where(_PART)
_RETOTAL = update(sums).where(_THIS)
_RECEIVE = update(contributions).where(_PART)
_AWAITED = (
    select(sums.c.name, contributions.c.site, contributions.c.receipt.is_(None))
    .join(contributions)
    .where(sums.c.owner == bindparam("who"))
)


@dataclass(frozen=True)
class Running:
    terms: Terms
    total: str | None  # a blob


def open_sum(db: Connection, owner: str, terms: Terms, most: int) -> Change:
    if is_open(db, owner, terms):
        return Change()
    if db.execute(select(func.count()).where(sums.c.owner == owner)).scalar_one() >= most:
        raise over_quota(most, "open sums")
    key = {"owner": owner, "name": terms.name}
    db.execute(
        insert(sums), {**key, "terms": terms.to_bytes(), "size": terms.size, "touched": time.time()}
    )
    db.execute(insert(contributions), [{**key, "site": site} for site in terms.cohort])
    return Change({owner})


def is_open(db: Connection, owner: str, terms: Terms) -> bool:
    held = db.scalar(select(sums.c.terms).where(_THIS), {"who": owner, "which": terms.name})
    if held not in (None, terms.to_bytes()):
        raise _conflict(f"{terms.name} is already open on other terms.", "Close it first.")
    return held is not None


def awaiting(db: Connection, signed: Signed, receipt: Receipt) -> Running | None:
    """The sum that still lacks this contribution; None if it has these very bytes."""
    key = {"who": receipt.owner, "which": receipt.name, "member": signed.signer}
    row = db.execute(_STANDING, key).first()
    if row is None:
        raise _gone(receipt.name)
    if receipt.size != row.size:
        raise _conflict(
            f"The sum {receipt.name} takes {row.size:,} bytes, not {receipt.size:,}.",
            "Check that the site and the researcher run the same release.",
        )
    if row.receipt is None:
        return Running(Terms.model_validate_json(row.terms), row.blob)
    if Signed.model_validate_json(row.receipt).body != signed.body:
        raise _conflict(
            f"The sum {receipt.name} already has other bytes from {signed.signer}.",
            "A contribution cannot be changed; the researcher must start a new attempt.",
        )
    return None


def record(db: Connection, signed: Signed, receipt: Receipt, before: Running, total: str) -> Change:
    if awaiting(db, signed, receipt) != before:
        raise ApiError(
            HTTPStatus.SERVICE_UNAVAILABLE, f"{receipt.name} was opened anew.", "Send it again."
        )
    key = {"who": receipt.owner, "which": receipt.name}
    db.execute(_RETOTAL, {**key, "blob": total, "touched": time.time()})
    db.execute(_RECEIVE, {**key, "member": signed.signer, "receipt": signed.to_bytes()})
    return Change({receipt.owner}, [before.total])


def states(db: Connection, owner: str) -> tuple[SumState, ...]:
    missing: dict[str, list[str]] = {}
    for name, site, awaited in sorted(db.execute(_AWAITED, {"who": owner})):
        missing.setdefault(name, []).extend([site] if awaited else [])
    return tuple(SumState(name=name, missing=tuple(sites)) for name, sites in missing.items())


def result(db: Connection, owner: str, name: str) -> tuple[Receipts, str]:
    """A partial total is never given out: two of them would differ by one site's part."""
    key = {"who": owner, "which": name}
    parts = db.execute(select(contributions).where(_PARTS), key).all()
    if not parts:
        raise _gone(name)
    if missing := sorted(part.site for part in parts if part.receipt is None):
        raise _conflict(
            f"The sum {name} still waits for {len(missing)} of its sites, such as {missing[0]}.",
            "Collect it when the listing shows nobody missing.",
        )
    receipts = Receipts(receipts=tuple(Signed.model_validate_json(part.receipt) for part in parts))
    return receipts, db.execute(select(sums.c.blob).where(_THIS), key).scalar_one()


def close(db: Connection, owner: str, name: str) -> Change:
    key = {"who": owner, "which": name}
    total = db.scalar(select(sums.c.blob).where(_THIS), key)
    db.execute(delete(sums).where(_THIS), key)
    return Change({owner}, [total])


def expire(db: Connection, untouched_since: float) -> Change:
    abandoned = sums.c.touched < untouched_since
    rows = db.execute(select(sums.c.owner, sums.c.blob).where(abandoned)).all()
    db.execute(delete(sums).where(abandoned))
    return Change({row.owner for row in rows}, [row.blob for row in rows])


def _gone(name: str) -> ApiError:
    return ApiError(
        HTTPStatus.GONE,
        f"There is no sum {name} for you.",
        "It was closed or has expired; the researcher can open it again.",
    )


def _conflict(cause: str, remedy: str) -> ApiError:
    return ApiError(HTTPStatus.CONFLICT, cause, remedy)
