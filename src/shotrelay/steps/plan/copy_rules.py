"""Keeps the copy of the rules in each store up to date."""

import functools
from collections.abc import Collection

from shotrelay.agent.records import RecordsRules, RecordsWriteRules
from shotrelay.cancel import Cancel, together
from shotrelay.catalog.recovery import rules_copy
from shotrelay.catalog.recovery.rules_copy import Copy
from shotrelay.errors import CancelledError, ShotrelayError, UsageError
from shotrelay.steps.context import Context, log


def keep_rules_current(ctx: Context, sites: Collection[str] | None = None) -> None:
    """Writes the rules to each store whose copy is out of date. A site's error is only logged."""
    stores = [name for name in ctx.config.stores if sites is None or name in sites]
    with ctx.catalog.transaction() as db:
        outdated = rules_copy.due(db, stores)
    if outdated:
        together(ctx.cancel, *(functools.partial(_write, ctx, site) for site in outdated))


def write_rules(ctx: Context, site: str) -> None:
    """Writes the rules to the store now, or raises."""
    with ctx.catalog.transaction() as db:
        ours = rules_copy.lock_copy(db, site)
        _merge(ctx, site, ours, ctx.cancel)
        rules_copy.record_try(db, site, ours, written=True)


def _merge(ctx: Context, site: str, ours: Copy, cancel: Cancel) -> None:
    agent, store = ctx.sites.open(site).agent, ctx.store(site)
    text = RecordsRules(store).call(agent, cancel).text
    if (merged := ours.over(Copy.parse(text or "", site) or Copy()).text()) != text:
        RecordsWriteRules(store, merged).call(agent, cancel)


def _write(ctx: Context, site: str, cancel: Cancel) -> None:
    with ctx.catalog.transaction() as db:
        if (ours := rules_copy.lock_if_due(db, site)) is None:
            return
        try:
            _merge(ctx, site, ours, cancel)
        except CancelledError:
            raise
        except UsageError:
            return  # Only Airflow can log in there, and its next plan will.
        except ShotrelayError as error:
            log.warning(
                "Could not update the copy of the rules at %s, so a later sync will: %s",
                site,
                error,
            )
            rules_copy.record_try(db, site, ours, written=False)
        else:
            rules_copy.record_try(db, site, ours, written=True)
