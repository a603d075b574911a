"""What `evict`, `move`, `prune` and `site retire` share: choose, read again, record, delete."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from shotrelay import text
from shotrelay.catalog import history
from shotrelay.catalog.history import Action
from shotrelay.catalog.plan import plans
from shotrelay.catalog.remove import recording, removals
from shotrelay.catalog.remove.choice import Choice
from shotrelay.catalog.sites import embargoes
from shotrelay.catalog.totals import coverage
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import Context
from shotrelay.steps.plan.copy_rules import keep_rules_current
from shotrelay.steps.remove.delete import finish_removals
from shotrelay.steps.remove.read_witnesses import read_witnesses
from shotrelay.steps.sites.check_ownership import check_now

MOST_NAMED = 10_000


@dataclass(frozen=True)
class Removed:
    """What goes, or would go."""

    files: int = 0
    size: int = 0
    refused: int = 0
    reasons: Mapping[bytes, str] = field(default_factory=dict)
    """For the first keys that were refused."""

    def __add__(self, more: "Removed") -> "Removed":
        sums = (self.files + more.files, self.size + more.size, self.refused + more.refused)
        return Removed(*sums, {**self.reasons, **more.reasons})

    def __str__(self) -> str:
        return text.amount(self.files, self.size)

    def as_json(self) -> dict[str, object]:
        refused = [{"key": text.decode(key), "reason": why} for key, why in self.reasons.items()]
        return {"files": self.files, "bytes": self.size, "refused": refused} | {
            "refused_files": self.refused
        }


@dataclass(frozen=True)
class Removal:
    ctx: Context
    source: str
    site: str
    choose: Callable[[Choice], None]
    witnesses: Sequence[str]
    """The sites to read at, in order."""
    reasons: Sequence[str]
    """Why a copy stays if it has no witness, or one, and so on. It needs this many."""
    deletes: bool = True

    @contextmanager
    def _chosen(self) -> Iterator[Choice]:
        with self.ctx.catalog.connection() as db:
            choice = Choice(db, self.source, self.site)
            self._judge(choice, confirmed=False)
            db.commit()
            yield choice

    def preview(self) -> Removed:
        """It goes by the catalog alone."""
        with self._chosen() as choice:
            return _tally(choice)

    def check(self) -> Removed:
        """It reads the copies that remain, and removes nothing."""
        with self._chosen() as choice:
            read_witnesses(self.ctx, choice, self.witnesses, len(self.reasons))
            self._judge(choice, confirmed=True)
            return _tally(choice)

    def run(
        self,
        action: Action,
        subject: str,
        most_files: int | None = None,
        also: Callable[[Choice], None] = lambda _: None,
    ) -> Removed:
        """`most_files` is what a person has agreed to. `also` runs in the same transaction."""
        ctx, source, site = self.ctx, self.source, self.site
        ctx.retrying(lambda: check_now(ctx, ctx.sites.open(site)), tries=3)
        with self._chosen() as choice:
            read_witnesses(ctx, choice, self.witnesses, len(self.reasons))
            # Much may have changed meanwhile. Only what is still a witness under the lock counts.
            removals.lock_removals(db := choice.db, source)
            plans.lock_planning(db, source)
            self._judge(choice, confirmed=True)
            removed = _tally(choice)
            if most_files is not None and removed.files > most_files:
                raise ShotrelayError(
                    f"now {removed} would go at {site}, which is more than you agreed to: "
                    "nothing was removed, so start again"
                )
            if choice.has_any() or not removed.refused:
                also(choice)
            # An eviction narrows the rules even if no copy goes.
            if choice.has_any() or (choice.takes_whole_keys and not removed.refused):
                history.record(db, ctx.person, action, source, f"{subject}: {removed}")
            if choice.has_any():
                recording.record(choice)
                embargoes.note_breaches(db, source, ctx.config.stores)
            db.commit()
        keep_rules_current(ctx)
        ctx.retrying(lambda: finish_removals(ctx, source, site))
        coverage.refresh(ctx.catalog, source)
        return removed

    def _judge(self, choice: Choice, *, confirmed: bool) -> None:
        self.choose(choice)
        choice.refuse_short(self.reasons, confirmed=confirmed)
        layout = self.ctx.config.source(self.source).keys
        in_images = self.deletes and self.ctx.config.sites[self.site].store_format == "volumes"
        while self.deletes:
            more = choice.refuse_other_revisions()
            if layout.has_folders and choice.takes_whole_keys:
                folders = set(filter(None, map(layout.folder, choice.refused_keys())))
                more += choice.refuse_shots(folders)
            if layout.named_shots and choice.takes_whole_keys:
                more += choice.refuse_trees(layout.trees(choice.refused_keys()))
            if not (in_images and more + choice.refuse_parts_of_images()):
                return


def _tally(choice: Choice) -> Removed:
    return Removed(*choice.tally(), choice.refusals(MOST_NAMED))
