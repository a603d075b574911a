"""The open question about a source's accidents, and which of them an answer accepts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.models.problems import Acknowledgement
from shotrelay.catalog.problems import problems
from shotrelay.catalog.scan.listing import CHANGED_KEY, CHANGES
from shotrelay.codes import Code

Losses = Mapping[str, str]
"""For each campaign, a digest of its accidents."""


@dataclass(frozen=True)
class Answer:
    """Which accidents a person accepts. Acknowledged ones are never included."""

    everything: bool = False
    held: bool = False
    """Accept the keys that have a `held` problem."""
    losses: Losses = field(default_factory=dict)
    """The losses that the question showed. A campaign whose losses changed since isn't accepted."""

    def __bool__(self) -> bool:
        return bool(self.everything or self.held or self.losses)

    def campaigns(self, found: Losses) -> list[str]:
        """The campaigns in which every accident is accepted."""
        return [c for c, digest in found.items() if self.everything or self.losses.get(c) == digest]


def losses(db: sa.Connection) -> Losses:
    """The losses in CHANGES."""
    each = sa.func.hashtext(sa.func.concat(CHANGED_KEY, CHANGES.c.accident))
    query = sa.select(CHANGES.c.campaign, sa.cast(sa.func.sum(each), sa.Text))
    query = query.where(CHANGES.c.accident.is_not(None)).group_by(CHANGES.c.campaign)
    return dict(db.execute(query).all())


def _question(source: str) -> sa.ColumnElement[bool]:
    return problems.matching([source], code=Code.SOURCE_LOSS)


def asked(db: sa.Connection, source: str) -> Losses:
    """What the open question is about."""
    return db.scalar(sa.select(models.Problem.losses).where(_question(source))) or {}


def ask(db: sa.Connection, source: str, found: Losses, unseen: Collection[str]) -> None:
    """Attach the losses to the recorded question, with the `unseen` campaigns of an earlier one."""
    about = {**dict.fromkeys(unseen, ""), **found}
    db.execute(sa.update(models.Problem).where(_question(source)).values(losses=about))


def digest(db: sa.Connection, source: str, code: Code) -> str:
    """It changes if an answer to the source's `held` or `source_loss` would accept other files."""
    each = sa.func.hashtext(sa.func.concat(models.Problem.handle, models.Problem.losses))
    which = problems.matching([source], code=code, status=problems.Status.OPEN)
    return str(db.scalar(sa.select(sa.func.sum(each)).where(which)))


def held_campaigns(db: sa.Connection, source: str) -> set[str]:
    query = sa.select(models.Problem.campaign).where(problems.matching([source], code=Code.HELD))
    return {name for name in db.scalars(query.distinct()) if name is not None}


def held_keys(source: str, status: problems.Status | None = None) -> sa.Select[Any]:
    which = problems.matching([source], code=Code.HELD, status=status)
    return sa.select(models.Problem.key).where(which)


def acknowledged_keys(source: str) -> sa.Select[Any]:
    """The acknowledged held keys, including those whose problem has ended and may come back."""
    its = Acknowledgement
    which = (its.source == source, its.code == Code.HELD, its.ends_at > sa.func.now())
    return sa.select(its.key).where(*which)
