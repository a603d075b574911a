"""evict: narrows the rules, and deletes a site's copies once enough others were read again."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shotrelay import text
from shotrelay.admin.backfill import check_known, check_whole_shots
from shotrelay.catalog.history import Action
from shotrelay.catalog.plan import backfills, rules
from shotrelay.catalog.remove import recording
from shotrelay.catalog.remove.choice import SOURCE, Choice
from shotrelay.catalog.sites import ownership, pauses, registry
from shotrelay.codes import Code
from shotrelay.config import Config
from shotrelay.domain.embargo import Embargo
from shotrelay.domain.layouts import campaign_order
from shotrelay.domain.selection import Selection
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.steps.context import Context
from shotrelay.steps.deliver.release import release_unneeded
from shotrelay.steps.remove.remove import Removal, Removed

USUAL_COPIES = 2


@dataclass(frozen=True)
class Eviction:
    ctx: Context
    source: str
    site: str
    selection: Selection

    def __post_init__(self) -> None:
        self.ctx.config.site_with_store(self.site)
        check_whole_shots(self.ctx.config, self.source, self.selection)
        require_usable(self.ctx, self.site)
        check_known(self.ctx, self.source, self.selection)

    def __str__(self) -> str:
        return f"{self.selection} of {self.source} at {self.site}"

    def preview(self, min_copies: int) -> Removed:
        return self._keeping(min_copies).preview()

    def run(self, min_copies: int, most_files: int | None = None) -> Removed:
        return self.finish(self._keeping(min_copies), Action.EVICT, str(self), most_files)

    def _keeping(self, min_copies: int) -> Removal:
        sites = other_stores(self.ctx, self.source, self.site)
        if min_copies:
            return self.removal(sites, too_few(min_copies))
        last = "this is its last good copy, since neither another store nor the source has it"
        return self.removal([*sites, SOURCE], [f"{last}: move it, or prune an older revision"])

    def removal(
        self, witnesses: Sequence[str], reasons: Sequence[str], keeping: Sequence[Embargo] = ()
    ) -> Removal:
        """What the embargoes in `keeping` are about stays."""

        def choose(choice: Choice) -> None:
            choice.choose_keys(self.selection, witnesses)
            for embargo in keeping:
                choice.refuse_selected(embargo.selection, str(embargo))
            if SOURCE in witnesses:
                choice.count_the_source()
            for rule in (r for r in rules.in_force(choice.db, self.source) if r.configured):
                if self.site in rule.sites and (campaigns := choice.wanted_by(rule)):
                    raise still_wanted(self.ctx.config, self.source, self.site, campaigns)

        return Removal(self.ctx, self.source, self.site, choose, witnesses, reasons)

    def finish(
        self,
        removal: Removal,
        action: Action,
        subject: str,
        most_files: int | None,
        before: Callable[[Choice], None] = lambda _: None,
    ) -> Removed:
        def narrow(choice: Choice) -> None:
            before(choice)
            backfills.narrow(choice.db, self.source, self.site, self.selection)
            recording.stop_deliveries(choice, self.selection)

        removed = removal.run(action, subject, most_files, narrow)
        release_unneeded(self.ctx)
        return removed


def require_usable(ctx: Context, site: str) -> None:
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
        if site in pauses.paused(db):
            raise ShotrelayError(
                f"{site} is paused: resume it (`shotrelay resume {site}`)", Code.PAUSED
            )
        if not registry.store_id(db, site):
            raise ShotrelayError(
                f"the catalog knows no store at {site}: if it has one, run `shotrelay catalog "
                "rebuild`",
                Code.STORE_MISSING,
            )


def other_stores(ctx: Context, source: str, site: str) -> list[str]:
    """Those whose copies count. Reading in S3 may cost money, so they come last."""
    with ctx.catalog.transaction() as db:
        out = {site, *pauses.paused(db), *ownership.away(db, source)}
    usable = (name for name in ctx.config.stores if name not in out)
    return sorted(usable, key=lambda name: ctx.config.sites[name].store_in_s3)


def too_few(least: int) -> list[str]:
    return [
        f"{text.count(have, 'other store') if have else 'no other store'} would have a good copy, "
        f"but {least} must remain"
        for have in range(least)
    ]


def still_wanted(config: Config, source: str, site: str, campaigns: Sequence[str]) -> UsageError:
    settings = config.sources[source]
    others = json.dumps([name for name in settings.replicate_to if name != site])
    fix = f"write replicate_to = {others}"
    if campaigns and (left := (settings.campaigns or frozenset()).difference(campaigns)):
        names = json.dumps(", ".join(sorted(left, key=campaign_order)))
        fix += f", or campaigns = {names} for all its sites"
    elif campaigns and settings.keys.has_campaigns and not settings.campaigns:
        fix += ", or set campaigns to those that all its sites keep"
    return UsageError(
        f"sources.{source}.replicate_to still wants these files at {site}, so the next sync would "
        f"bring them back. Under [sources.{source}] in the configuration, {fix}"
    )
