"""Removes the drafts of the shots that have arrived, are gone, or were abandoned."""

import functools

from shotrelay.agent.store import KeepDrafts
from shotrelay.cancel import Cancel, together
from shotrelay.catalog.delivery import drafts
from shotrelay.catalog.sites import pauses
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.bases import place_of_drafts


def drop_drafts(ctx: Context, source: str, *, everywhere: bool = False) -> None:
    """`everywhere` also finds what a killed round or a lost catalog has left."""
    settings = ctx.config.source(source)
    with ctx.catalog.transaction() as db:
        having, paused = drafts.sites_with_any(db, source), pauses.paused(db)
        needless = {site: drafts.needless(db, source, site) for site in having}
    sites = {site for site in having if needless[site]}
    if everywhere and settings.live:
        sites.update(settings.replicate_to)
    jobs = (functools.partial(_drop, ctx, source, s, needless.get(s, [])) for s in sites - paused)
    together(ctx.cancel, *jobs)
    with ctx.catalog.transaction() as db:
        drafts.forget_ended(db, source)


def _drop(ctx: Context, source: str, site: str, keys: list[bytes], cancel: Cancel) -> None:
    try:
        with ctx.catalog.transaction() as db:
            place = site in ctx.config.sites and place_of_drafts(db, ctx.config, source, site)
        if place:
            agent = ctx.sites.open(site).agent
            with ctx.catalog.transaction() as db:
                needed = drafts.needed_shots(db, source, site)
            KeepDrafts(place, needed).call(agent, cancel)
    except CancelledError:
        raise
    except ShotrelayError as error:
        log.warning("The next sync will remove the old drafts at %s: %s", site, error)
        return
    with ctx.catalog.transaction() as db:
        drafts.forget(db, source, site, keys)
