"""What runs have to say, whether a command is at work, and what stopping a run ends."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog import history, models
from shotrelay.catalog.database import Catalog, holding, is_held
from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.history import Action
from shotrelay.catalog.models.monitoring import RunNote
from shotrelay.catalog.plan import backfills, plans, rules
from shotrelay.catalog.problems import problems
from shotrelay.text import printable

_NOTES_KEPT_FOR = timedelta(days=90)


class Note(NamedTuple):
    lines: list[str]
    files: int | None
    error: str | None


def _write(db: sa.Connection, holder: str, **values: object) -> None:
    db.execute(sa.delete(RunNote).where(RunNote.at < sa.func.now() - _NOTES_KEPT_FOR))
    new = insert(RunNote).values(holder=holder, **values)
    db.execute(new.on_conflict_do_update("run_note_pk", set_=values))


def tell(db: sa.Connection, holder: str, lines: Iterable[str], files: int | None = None) -> None:
    _write(db, holder, lines=list(map(printable, lines)), files=files, error=None)


def tell_error(db: sa.Connection, holder: str, error: str) -> None:
    _write(db, holder, error=printable(error))


def note(db: sa.Connection, holder: str) -> Note:
    row = db.execute(sa.select(RunNote).where(RunNote.holder == holder)).first()
    return Note(row.lines or [], row.files, row.error) if row else Note([], None, None)


def syncing(catalog: Catalog, sources: Iterable[str]) -> AbstractContextManager[None]:
    """Shows that a command is working on these sources, for as long as its process lives."""
    return holding(catalog, *(f"syncing {source}" for source in sources))


def is_syncing(db: sa.Connection, source: str) -> bool:
    return is_held(db, f"syncing {source}")


def stop(db: sa.Connection, holder: str, started_for: Collection[int], person: str) -> None:
    """Ends the backfill, move or restore of a run that a person has stopped.

    `started_for` has the rules of the events that started the run, which may have no plan yet.
    """
    made = plans.of_run(db, holder)
    unfinished = [plan for plan in made if not plan.finished]
    its_rules = {plan.rule_id for plan in unfinished} if made else sorted(started_for)[:1]
    for rule in (rules.get(db, rule_id) for rule_id in its_rules if rule_id):
        if rule and not rule.filled:
            backfills.stop(db, rule, person)
            tell_error(db, holder, f"{person} has stopped it. Files that have arrived stay")
    for plan in (plan for plan in unfinished if plan.request):
        plans.lock_planning(db, plan.source)
        replicas.cancel_volumes(db, f"its {plan.work} was stopped", plan.volumes())
        problems.clear(db, models.Problem.plan_id.in_(plan.same_work()))
        plans.update(db, plan.id, finished=True)
        what = f"the {plan.work} of {plan.requested.selection} of {plan.source}"
        history.record(db, person, Action.STOP, plan.source, what)
        tell_error(db, holder, f"{person} has stopped it. Files that have arrived stay")
