"""`shotrelay backfill`."""

import functools

from shotrelay.admin import backfill as step
from shotrelay.admin.forecast import Forecast, forecast
from shotrelay.catalog.plan import backfills, rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.cli import foreground, output, session
from shotrelay.cli.commands import sync
from shotrelay.config import Config
from shotrelay.steps.context import Context
from shotrelay.steps.scan.scan import scan


def backfill(config: Config, requested: Rule, *, yes: bool, as_json: bool) -> bool:
    foreground.check_runnable(config, requested.source, requested.sites)
    with session.foreground(config, config.route(requested.source, requested.sites)) as ctx:
        _scan_and_check(ctx, requested)
        rule = step.add(ctx, requested, attended=True)
        with backfills.claiming(ctx.catalog, rule.id):
            with ctx.catalog.transaction() as db:
                # From now on the lock shows that this process is working on the rule.
                rules.update(db, rule.id, attended_until=None)
            plan_id = sync.make_plan(ctx, requested.source, rule, yes=yes)
            results = foreground.deliver(ctx, [plan_id])
    return sync.report(config, results, as_json, rule=rule.id)


def detach(config: Config, requested: Rule, *, yes: bool, as_json: bool) -> bool:
    with session.foreground(config) as ctx:
        # Where only Airflow can list the source, its run makes this check.
        if not foreground.why_only_airflow(config, requested.source, []):
            _scan_and_check(ctx, requested)
        rule = step.add(ctx, requested, approved=yes)
    if as_json:
        return sync.report(config, [], as_json, rule=rule.id)
    output.show(
        f"Added rule {rule.id}. Airflow copies its files in a run of {rule.source}_backfill."
    )
    return True


def dry_run(config: Config, requested: Rule, *, as_json: bool) -> bool:
    foreground.check_runnable(config, requested.source, requested.sites)
    with session.foreground(config, config.route(requested.source, requested.sites)) as ctx:
        _scan_and_check(ctx, requested)
        expected = ctx.retrying(functools.partial(forecast, ctx, requested))
    if as_json:
        output.show_json(_json(expected))
    for line in () if as_json else expected.summary():
        output.show(line)
    return expected.ok


def _scan_and_check(ctx: Context, requested: Rule) -> None:
    ctx.retrying(lambda: scan(ctx, requested.source, requested.selection), tries=3)
    step.check_matches(ctx, requested)


def _json(expected: Forecast) -> dict[str, object]:
    return {
        "files": expected.files,
        "bytes": expected.size,
        "reused_bytes": expected.reusable,
        "volumes": expected.volumes,
        "seconds": round(expected.seconds, 1),
        "limited_by": expected.limit and str(expected.limit),
        "steps": [
            {"step": s.step, "place": s.place, "seconds": s.seconds, "measured": s.measured}
            for s in expected.steps
        ],
        "sites": [
            {
                "site": room.site,
                "spool_bytes": room.spool_bytes,
                "store_needs_bytes": room.store_needs,
                "store_free_bytes": room.store_free,
                "has_room": room.enough,
            }
            for room in expected.rooms
        ],
        "egress_bytes": expected.egress_bytes,
        "egress_left_bytes": expected.egress_left,
        "egress_cost": expected.egress_cost,
        "currency": expected.currency or None,
        "needs_approval": expected.needs_approval,
        "problems": [problem.as_json() for problem in expected.problems],
    }
