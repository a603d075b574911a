"""What the page shows around a problem: the log of its run, its plan, and the files in question."""

from collections.abc import Sequence
from typing import NamedTuple

from shotrelay.catalog.plan import plans, rules
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem, Status
from shotrelay.catalog.reports import last_sync
from shotrelay.catalog.scan import answers
from shotrelay.codes import ACCEPTABLE, Code
from shotrelay.plugins.access import Visit
from shotrelay.plugins.rendering import delivery_url, run_url

_MOST_HELD_NAMED = 20


class Row(NamedTuple):
    problem: Problem
    log: str | None
    plan: Plan | None
    files: int
    """For a held file, how many files one answer accepts."""
    keys: list[bytes]
    shown: str | None
    """For changes at a source, a digest of those that an answer accepts."""
    campaigns: list[str]
    """For a breach of an embargo, those to evict. Empty for all."""


def rows(here: Visit, found: Sequence[Problem]) -> list[Row]:
    db, deliveries = here.db, last_sync.holders(here.db, found)
    its_plan = {id: plans.get(db, id) for id in {one.plan_id for one in found} if id}
    held = {}
    for source in {one.source for one in found if one.code == Code.HELD}:
        which = problems.matching([source], code=Code.HELD, status=Status.OPEN)
        first = problems.read(db, which, most=_MOST_HELD_NAMED)
        held[source] = (problems.count(db, which).open, [one.key or b"" for one in first])

    acceptable = {(one.source, one.code) for one in found if one.code in ACCEPTABLE}
    digests = {pair: answers.digest(db, *pair) for pair in acceptable}

    def row(one: Problem) -> Row:
        delivery = deliveries.get((one.volume or "", one.site or ""))
        log = delivery_url(delivery, one.source, one.step) or _finder_url(one)
        files, keys = held[one.source] if one.code == Code.HELD else (0, one.first_keys)
        barred = _barred(here, one) if one.code == Code.EMBARGO else []
        return Row(
            one,
            log,
            its_plan.get(one.plan_id or 0),
            files,
            keys,
            digests.get((one.source, one.code)),
            barred,
        )

    return list(map(row, found))


def _finder_url(problem: Problem) -> str | None:
    dag_id = (problem.holder or "").partition("/")[0]
    if not dag_id.startswith((f"{problem.source}_", "shotrelay_")):
        return None
    task: str | None = None
    if dag_id.endswith(("_sync", "_backfill")) and problem.step in ("scan", "plan"):
        task = problem.step
    elif dag_id == "shotrelay_audit" and problem.step == "audit":
        task = f"audit_{problem.site}.audit"
    return run_url(problem.holder, dag_id, task)


def _barred(here: Visit, problem: Problem) -> list[str]:
    barring = [e for e in rules.embargoes(here.db, problem.source) if problem.site not in e.sites]
    if not all(embargo.campaigns for embargo in barring):
        return []
    return sorted({name for embargo in barring for name in embargo.campaigns or ()})
