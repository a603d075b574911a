"""`shotrelay evict`, `move`, `prune` and `site`. Each shows what it would do, and asks."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from shotrelay import text
from shotrelay.admin import sites
from shotrelay.admin.evict import Eviction
from shotrelay.admin.move import Move
from shotrelay.admin.prune import Pruning, cutoff
from shotrelay.catalog.plan.plans import Request
from shotrelay.cli import foreground, output, session
from shotrelay.cli.commands.status import show_problems
from shotrelay.config import Config
from shotrelay.domain.selection import Selection
from shotrelay.steps.remove.delete import finish_removals_everywhere
from shotrelay.steps.remove.remove import Removed

_MOST_SHOWN = 20


@dataclass(frozen=True)
class Manner:
    dry_run: bool
    yes: bool
    as_json: bool

    def show(self, line: str, removed: Removed) -> None:
        show = output.say if self.as_json else output.show
        show(line)
        if removed.refused:
            show(f"{text.count(removed.refused, 'file')} must stay:")
        for key, reason in list(removed.reasons.items())[:_MOST_SHOWN]:
            show(f"  {text.decode(key)}: {reason}")
        if removed.refused > _MOST_SHOWN:
            show(f"  and {removed.refused - _MOST_SHOWN:,} more: see --dry-run --json")

    def carry_out(
        self, expected: Removed, would: str, did: str, run: Callable[[int | None], Removed]
    ) -> bool:
        """`would` and `did` are sentences with `{}` for the files."""
        goes_on = self.yes and not self.dry_run
        if not goes_on:
            self.show(would.replace("{}", str(expected), 1), expected)
        if not (goes_on or self.dry_run) and expected.files:
            if not output.can_ask():
                output.say("Nothing was changed. To do this, add --yes.", style="yellow")
            if not (goes_on := output.can_ask() and output.agrees("Continue?")):
                self._print_json(Removed(0, 0, expected.refused, expected.reasons))
                return False
        done = run(None if self.yes else expected.files) if goes_on else expected
        if goes_on:
            self.show(did.replace("{}", str(done), 1), done)
        self._print_json(done)
        return not done.refused

    def _print_json(self, removed: Removed) -> None:
        if self.as_json:
            output.show_json(removed.as_json())


def evict(
    config: Config, source: str, site: str, selection: Selection, min_copies: int, how: Manner
) -> bool:
    with session.foreground(config) as ctx:
        eviction = Eviction(ctx, source, site, selection)
        if not how.dry_run:
            finish_removals_everywhere(ctx, source)
        return how.carry_out(
            Removed() if how.yes and not how.dry_run else eviction.preview(min_copies),
            f"This would delete {{}}: {eviction}. The other copies are read again first.",
            f"Deleted {{}}: {eviction}.",
            lambda most: eviction.run(min_copies, most),
        )


def move(config: Config, source: str, request: Request, how: Manner) -> bool:
    foreground.check_runnable(config, source, request[1:])
    with session.foreground(config) as ctx:
        moving = Move(ctx, source, request)

        def run(most: int | None) -> Removed:
            (filled,) = foreground.deliver(ctx, [moving.plan()])
            for line in filled.summary():
                output.say(line)
            if not how.as_json:
                show_problems(filled.problems, len(filled.problems) + filled.unlisted.total)
            return moving.finish(most)

        would = f"This would move {{}}: {moving}. They are then deleted at {request.sender}."
        return how.carry_out(moving.preview(), would, f"Moved {{}}: {moving}.", run)


def prune(config: Config, site: str, age: timedelta, how: Manner) -> bool:
    config.site_with_store(site)
    with session.foreground(config) as ctx:
        before = cutoff(ctx, age)
        each = [Pruning(ctx, source, site, before) for source in config.sources]
        found = {one.source: one.preview() for one in each}

        def run(most: int | None) -> Removed:
            return sum((one.run(most and found[one.source].files) for one in each), Removed())

        what = f"{{}} at {site}, superseded before {before.astimezone():%Y-%m-%d %H:%M %Z}."
        expected = sum(found.values(), Removed())
        return how.carry_out(expected, f"This would delete {what}", f"Deleted {what}", run)


def retire(config: Config, site: str, min_copies: int, how: Manner) -> bool:
    with session.foreground(config) as ctx:
        expected = sites.preview_retiring(ctx, site, min_copies)
        if expected.refused:
            expected = Removed(0, 0, expected.refused, expected.reasons)
        # A site without files needs no question.
        is_plain = not (expected.files or expected.refused)
        ok = Manner(how.dry_run, how.yes or is_plain, how.as_json).carry_out(
            expected,
            f"This would stop counting {{}} at {site}, and take {site} out of the backfills.",
            f"Stopped counting {{}} at {site}. Nothing was deleted there.",
            lambda _: sites.retire(ctx, site, min_copies),
        )
    if not ok and expected.refused:
        output.say(
            f"{site} is not retired. Move those files first or, if its store is lost for good, "
            "add --min-copies 0."
        )
    elif ok and not how.dry_run and site in config.sites:
        output.say(f"Now remove [sites.{site}] and its links from the configuration.")
    return ok


def rename(config: Config, old: str, new: str, as_json: bool) -> None:
    with session.foreground(config) as ctx:
        sites.rename(ctx, old, new)
    if as_json:
        output.show_json({"from": old, "to": new})
    else:
        output.show(f"{old} is now {new}, in the catalog and in its store.")
