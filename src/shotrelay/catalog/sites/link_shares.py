"""Divides a link's rate between its pairs of nodes.

A pair only gets rate that no other pair's engine may still be using. So the sum never exceeds the
link's rate, whichever processes run the transfers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog import database
from shotrelay.catalog.database import lock
from shotrelay.catalog.delivery import leases
from shotrelay.catalog.models.nodes import Share

_TRICKLE = 0.02
"""The share for lower priorities, so that their connections stay open and don't stall."""


@dataclass(frozen=True)
class Transfer:
    link: str
    volume: str
    pair: str
    priority: int
    alone: bool
    """An external tool can't change its rate, so it gets the whole rate or nothing."""


class Grant(NamedTuple):
    rate_bps: int
    serial: int


def ask(
    db: sa.Connection, transfer: Transfer, rate: int, most_bps: int | None, heard: Grant | None
) -> Grant:
    """Return the pair's rate from now on. `heard` is the last rate that its engine confirmed."""
    lock(db, f"share {transfer.link}")
    now, here = database.now(db), Share.link == transfer.link
    db.execute(sa.delete(Share).where(here, Share.until < now))
    rows = db.execute(sa.select(Share).where(here)).all()
    serial, given, held = next(
        ((row.turn, row.given_bps, row.held_bps) for row in rows if row.pair == transfer.pair),
        (0, 0, 0),
    )
    if heard == (given, serial):
        held = given
    others = {row.pair: row.held_bps for row in rows if row.pair != transfer.pair}
    free = max(0, rate - sum(others.values()))

    claims = {transfer.pair: Claim(transfer.priority, most_bps)}
    for row in rows:
        known = claims.get(row.pair)
        if row.volume != transfer.volume and (known is None or row.priority > known.priority):
            claims[row.pair] = Claim(row.priority, row.most_bps)
    if transfer.alone:
        most_urgent = all(claim.priority <= transfer.priority for claim in claims.values())
        due = given or (rate if most_urgent and free == rate else 0)
    else:
        due = min(divide(rate, claims)[transfer.pair], max(free, given))
    if due != given or not serial:
        # Taken from the clock, because an engine remembers its serial after the row is deleted.
        serial = max(serial + 1, int(now.timestamp() * 1e6))
    of_pair = {"turn": serial, "given_bps": due, "held_bps": max(held, due)}
    own = {"pair": transfer.pair, "priority": transfer.priority, "most_bps": most_bps}
    values = of_pair | own | {"until": now + leases.TERM}
    new = insert(Share).values(link=transfer.link, volume=transfer.volume, **values)
    db.execute(new.on_conflict_do_update("share_pk", set_=values))
    db.execute(sa.update(Share).where(here, Share.pair == transfer.pair).values(of_pair))
    return Grant(due, serial)


def give_back(db: sa.Connection, transfer: Transfer) -> None:
    lock(db, f"share {transfer.link}")
    db.execute(sa.delete(Share).filter_by(link=transfer.link, volume=transfer.volume))


class Claim(NamedTuple):
    priority: int
    most_bps: int | None = None
    """None where the pair could use any rate."""


def divide(rate: int, claims: Mapping[str, Claim]) -> dict[str, int]:
    """Serve higher priorities first, and equal ones equally. Unused rate goes to the others."""
    shares = dict.fromkeys(claims, int(_TRICKLE * rate) // len(claims))
    left = rate - sum(shares.values())
    levels = sorted({claim.priority for claim in claims.values()}, reverse=True)
    for level in levels:
        wants = sorted(
            (rate if claim.most_bps is None else max(0, claim.most_bps - shares[pair]), pair)
            for pair, claim in claims.items()
            if claim.priority == level
        )
        for served, (want, pair) in enumerate(wants):
            more = min(want, left // (len(wants) - served))
            shares[pair] += more
            left -= more
    # If no pair can use the rest, share it out, so that they can speed up at once.
    return {pair: share + left // len(claims) for pair, share in shares.items()}
