"""`shotrelay problems`."""

import enum
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from shotrelay import text
from shotrelay.catalog import Filter
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import acknowledgements, problems, retries
from shotrelay.catalog.problems.problems import Problem, Status
from shotrelay.cli import output, session
from shotrelay.cli.commands import sync
from shotrelay.config import Config
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import UsageError

E = TypeVar("E", bound=enum.StrEnum)


@dataclass(frozen=True)
class Choice:
    """The problems that the user chose with handles and options."""

    config: Config
    handles: list[str]
    source: str | None = None
    site: str | None = None
    step: str | None = None
    containing: str | None = None
    status: str | None = None

    @property
    def sources(self) -> list[str]:
        return self.config.chosen_sources(self.source)

    def which(self) -> Filter:
        if self.site is not None:
            self.config.site(self.site)
        return problems.matching(
            self.sources,
            handles=self.handles or None,
            site=self.site,
            step=_one_of(Step, "step", self.step),
            status=_one_of(Status, "status", self.status),
            containing=self.containing,
        )

    def require_handles_or_all(self, every: bool) -> None:
        if bool(self.handles) == every:
            raise UsageError("give either handles, as `shotrelay problems` lists them, or --all")


def _one_of(kind: type[E], flag: str, typed: str | None) -> E | None:
    try:
        return None if typed is None else kind(typed)
    except ValueError:
        raise UsageError(f"{flag}: {text.suggestion(typed or '', kind)}") from None


def show(choice: Choice, limit: int, page: int, as_json: bool) -> bool:
    """Returns whether none is open."""
    which = choice.which()
    with open_catalog(choice.config) as catalog, catalog.snapshot() as db:
        counts = problems.count(db, which)
        found = problems.read(db, which, most=limit, skip=(page - 1) * limit)
    if as_json:
        listed = [problem.as_json() for problem in found]
        paging = _paging(counts.total, limit, page)
        output.show_json({"problems": listed, "counts": asdict(counts)} | paging)
        return not counts.open
    for problem in found:
        output.show(_line(problem, problem.status), "red" if problem.is_open else None)
    kinds = ", ".join(f"{n:,} {status}" for status, n in asdict(counts).items() if n)
    output.show(f"{text.count(counts.total, 'problem')}: {kinds}" if kinds else "No problems.")
    _mention_pages(counts.total, limit, page)
    return not counts.open


def show_acknowledgements(choice: Choice, limit: int, page: int, as_json: bool) -> None:
    with open_catalog(choice.config) as catalog, catalog.snapshot() as db:
        total = acknowledgements.count(db, choice.sources)
        entries = acknowledgements.read(db, choice.sources, most=limit, skip=(page - 1) * limit)
    if as_json:
        listed = [entry.problem.as_json() | {"standing": entry.standing} for entry in entries]
        output.show_json({"acknowledgements": listed} | _paging(total, limit, page))
        return
    for entry in entries:
        output.show(_line(entry.problem, "standing" if entry.standing else "gone"))
    output.show(text.count(total, "acknowledgement"))
    _mention_pages(total, limit, page)


def _line(problem: Problem, state: str) -> str:
    where = f" at {problem.site}" if problem.site else ""
    return f"{problem.handle}  {state:12}  {problem.source} {problem.step}{where}: {problem}"


def _paging(total: int, limit: int, page: int) -> dict[str, int]:
    return {"total": total, "page": page, "pages": max(1, -(-total // limit))}


def _mention_pages(total: int, limit: int, page: int) -> None:
    if (pages := _paging(total, limit, page)["pages"]) > 1 or page > 1:
        output.show(f"This is page {page:,} of {pages:,}: choose another with --page.")


def acknowledge(choice: Choice, every: bool, reason: str, until: str, as_json: bool) -> None:
    choice.require_handles_or_all(every)
    end, person = acknowledgements.parse_end(until), session.person()
    # --all doesn't replace the acknowledgements that exist.
    which = replace(choice, status=Status.OPEN if every else None).which()
    with open_catalog(choice.config) as catalog, catalog.transaction() as db:
        retries.require(db, choice.handles, which)
        count = acknowledgements.acknowledge(db, which, reason=reason, until=end, person=person)
    if as_json:
        output.show_json({"acknowledged": count, "by": person, "until": end.isoformat()})
    else:
        until = f"{end.astimezone():%Y-%m-%d %H:%M %Z}"
        output.show(f"Acknowledged {text.count(count, 'problem')} until {until}.")


def withdraw(choice: Choice, every: bool, as_json: bool) -> None:
    choice.require_handles_or_all(every)
    with open_catalog(choice.config) as catalog, catalog.transaction() as db:
        if every:
            count = acknowledgements.withdraw_all(db, choice.sources, session.person())
        else:
            count = acknowledgements.withdraw(db, choice.handles, choice.sources, session.person())
    if as_json:
        output.show_json({"withdrawn": count})
    else:
        output.show(f"Withdrew {text.count(count, 'acknowledgement')}.")


def retry(choice: Choice, yes: bool, as_json: bool) -> bool:
    """Syncs the problems' sources. It fails if a problem comes back, even an acknowledged one."""
    which = choice.which()
    with session.foreground(choice.config) as ctx:
        with ctx.catalog.transaction() as db:
            retries.require(db, choice.handles, which)
            asked = retries.ask(db, which)
        if not asked.problems:
            output.say("There is no such problem to retry.")
        ok = sync.sync(ctx, asked.sources, yes=yes, as_json=as_json)
        with ctx.catalog.snapshot() as db:
            places = problems.count_by_place(db, which, problems.BLOCKING)
    for site in sorted({site for _, site, step in places if site and step == Step.AUDIT}):
        output.say(f"A sync can't fix what an audit found: run `shotrelay audit {site} --repair`")
    if left := sum(counts.total for counts in places.values()):
        output.say(f"The retry leaves {text.count(left, 'problem')}.", style="red")
    return ok and not left
