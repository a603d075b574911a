"""survey: updates the figures for the dashboard and the metrics, even while nothing moves."""

from shotrelay import text
from shotrelay.catalog.sites import pauses, registry
from shotrelay.catalog.totals import coverage, traffic
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.release import release_unneeded
from shotrelay.steps.plan.copy_rules import keep_rules_current
from shotrelay.steps.sites.check_site import prepare


def survey(ctx: Context) -> None:
    """Check every site. An error is recorded, and fails only the runs that need that site."""
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
    with ctx.catalog.transaction() as db:
        traffic.thin(db)
        paused = pauses.paused(db)
    for source in ctx.config.sources:
        coverage.refresh(ctx.catalog, source)
    # The Replication page changes rules, but can't reach the sites.
    keep_rules_current(ctx)
    release_unneeded(ctx)
    sites = [site for site in ctx.config.sites if site not in paused]
    for site, found in prepare(ctx, sites, create_stores=False).items():
        if found.fault:
            log.warning("%s", found.fault)
        elif found.store_free is None:
            log.info("%s is working", site)
        else:
            log.info("%s is working, with %s free in its store", site, text.size(found.store_free))
