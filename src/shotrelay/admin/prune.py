"""prune: deletes what a store has kept since it was replaced, if that was long enough ago."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from shotrelay.admin.evict import require_usable
from shotrelay.agent.remove import RemoveSuperseded
from shotrelay.catalog import database, history
from shotrelay.catalog.history import Action
from shotrelay.catalog.remove import removals
from shotrelay.catalog.remove.choice import Choice
from shotrelay.steps.context import Context
from shotrelay.steps.remove.delete import remove_superseded, superseded_files
from shotrelay.steps.remove.remove import Removal, Removed
from shotrelay.steps.sites.check_ownership import check_now

_NO_SUCCESSOR = "the revision that replaced it has no good copy here: audit the site with --repair"


def cutoff(ctx: Context, age: timedelta) -> datetime:
    with ctx.catalog.transaction() as db:
        return database.now(db) - age


@dataclass(frozen=True)
class Pruning:
    ctx: Context
    source: str
    site: str
    before: datetime

    def __post_init__(self) -> None:
        self.ctx.config.source(self.source)
        self.ctx.config.site_with_store(self.site)
        require_usable(self.ctx, self.site)

    def __str__(self) -> str:
        when = f"{self.before.astimezone():%Y-%m-%d %H:%M %Z}"
        return f"what was superseded in {self.source} at {self.site} before {when}"

    def preview(self) -> Removed:
        return self._removal().preview() + self._leftovers(dry_run=True)

    def run(self, most_files: int | None = None) -> Removed:
        removed = self._removal().run(Action.PRUNE, str(self), most_files)
        if (others := self._leftovers(dry_run=False)).files:
            with self.ctx.catalog.transaction() as db:
                subject = f"{self}: {others} that no verified revision is in"
                history.record(db, self.ctx.person, Action.PRUNE, self.source, subject)
        return removed + others

    def _removal(self) -> Removal:
        in_images = self.ctx.config.sites[self.site].store_format == "volumes"

        def choose(choice: Choice) -> None:
            choice.choose_superseded(self.before, repaired_too=in_images)

        return Removal(self.ctx, self.source, self.site, choose, [self.site], [_NO_SUCCESSOR])

    def _leftovers(self, *, dry_run: bool) -> Removed:
        """What was set aside and is no revision, such as a damaged copy. Its ctime is its age."""
        ctx, total = self.ctx, Removed()
        check_now(ctx, ctx.sites.open(self.site))
        with ctx.catalog.connection() as db:
            removals.note_going(db, [])
            for listed in superseded_files(ctx, db, self.source, self.site):
                unknown = [
                    (path, size)
                    for path, size, versions in listed
                    if not any(one.size == size and not one.is_shown for one in versions)
                ]
                files = [(path, None) for path, _ in unknown]
                moment = math.floor(self.before.timestamp())
                work = RemoveSuperseded(ctx.store(self.site), self.source, files, moment, dry_run)
                gone = remove_superseded(ctx, work, self.site)
                total += Removed(len(gone), sum(unknown[index][1] for index in gone))
        return total
