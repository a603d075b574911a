"""restore: plans to bring what a directory source lacks back from a store."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from shotrelay import text
from shotrelay.admin.backfill import check_known
from shotrelay.admin.evict import require_usable
from shotrelay.agent.restore import Look
from shotrelay.catalog import Connection, history
from shotrelay.catalog.history import Action
from shotrelay.catalog.models import Step, Work
from shotrelay.catalog.plan import plans, restores
from shotrelay.catalog.plan.plans import Request
from shotrelay.catalog.plan.restores import Candidate
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import MOST_REPORTED, Problem
from shotrelay.codes import Code
from shotrelay.domain.selection import Selection
from shotrelay.errors import UsageError
from shotrelay.steps.context import Context, Progress
from shotrelay.steps.deliver.put_back import folder_modes
from shotrelay.steps.plan.plan import create, follow_configuration, plan_round


@dataclass
class Lacking:
    """What the source lacks."""

    files: int = 0
    size: int = 0
    problems: list[Problem] = field(default_factory=list)
    """For the first files that this store can't give back."""

    def __str__(self) -> str:
        return text.amount(self.files, self.size)


@dataclass(frozen=True)
class Restore:
    ctx: Context
    source: str
    site: str
    selection: Selection

    def __post_init__(self) -> None:
        if self.ctx.config.source(self.source).in_s3:
            raise UsageError(
                f"{self.source} is in S3, and shotrelay never writes to a source's bucket: fetch "
                "the files with `shotrelay get`, and upload them"
            )
        self.ctx.config.site_with_store(self.site)
        require_usable(self.ctx, self.site)
        check_known(self.ctx, self.source, self.selection)

    def __str__(self) -> str:
        url = self.ctx.config.sources[self.source].url
        return f"{self.selection} of {self.source} from {self.site} into {url}"

    @property
    def _request(self) -> Request:
        return Request(self.selection, self.site, self.ctx.config.sources[self.source].origin)

    def preview(self) -> Lacking:
        lacking = Lacking()
        with self.ctx.catalog.transaction() as db:
            for _ in self._look(db, lacking):
                pass
        return lacking

    def plan(self) -> int:
        """Returns the plan's id."""
        ctx, lacking = self.ctx, Lacking()
        follow_configuration(ctx)
        with ctx.catalog.transaction() as db:
            ((_, mode),) = folder_modes(db, self.source, {b""})
            self._ask([], create=mode)
            plan_id = create(ctx, db, self.source, Work.RESTORE, None, True, self._request)
            restores.forget_earlier(db, plan := plans.get(db, plan_id))
            for revisions in self._look(db, lacking):
                restores.add(db, plan, revisions)
            history.record(db, ctx.person, Action.RESTORE, self.source, f"{self}: {lacking}")
        plan_round(ctx, plan_id)
        with ctx.catalog.transaction() as db:
            problems.record(db, (replace(one, plan_id=plan_id) for one in lacking.problems))
        return plan_id

    def _ask(self, keys: list[bytes], create: int | None = None) -> list[int | None]:
        ctx, settings = self.ctx, self.ctx.config.sources[self.source]
        look = Look(settings.url, keys, create)
        return ctx.retrying(
            lambda: look.call(ctx.sites.open(settings.origin).agent, ctx.cancel)
        ).holes

    def _look(self, db: Connection, lacking: Lacking) -> Iterator[list[int]]:
        """Yields the revisions to bring back, and counts them."""
        looked = 0
        for batch in restores.candidates(db, self.source, self._request):
            files = [file for file in batch if not self._is_excluded(file)]
            found = self._ask([file.key for file in files])
            revisions = []
            for file in (file for file, there in zip(files, found, strict=True) if there is None):
                if file.revision and not file.elsewhere:
                    revisions.append(file.revision)
                    lacking.files += file.is_file
                    lacking.size += file.size or 0
                elif file.is_file and len(lacking.problems) < MOST_REPORTED:
                    lacking.problems.append(self._not_here(file))
            self.ctx.progress(
                Progress(f"look at {self.source}", looked := looked + len(batch), None)
            )
            yield revisions

    def _is_excluded(self, file: Candidate) -> bool:
        return self.ctx.config.sources[self.source].excludes(file.key)

    def _not_here(self, file: Candidate) -> Problem:
        reason = "the source lacks it, and no store has a good copy"
        if file.elsewhere:
            reason = f"{self.site} lacks its newest revision: restore it from {file.elsewhere[0]}"
        return Problem(self.source, Step.PLAN, Code.NO_GOOD_COPY, reason, self.site, file.key)
