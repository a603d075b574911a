"""The first two tasks of `<source>_backfill`, and its form."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from airflow.sdk import Asset, AssetWatcher, Param
from airflow.sdk import Context as TaskContext
from airflow.sdk.exceptions import AirflowSkipException

from shotrelay.admin import backfill
from shotrelay.admin.forecast import forecast
from shotrelay.catalog.plan import approvals, backfills, plans, rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems import problems
from shotrelay.config import Config
from shotrelay.config.units import parse_selection
from shotrelay.domain.selection import Selection
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.operators.base import claiming_rule, tell
from shotrelay.operators.planning import PlanOperator, ScanOperator
from shotrelay.operators.triggers import RuleTrigger, payloads
from shotrelay.steps.context import Context
from shotrelay.steps.scan.scan import scan


def selection_form() -> dict[str, Param]:
    def optional(title: str, description: str) -> Param:
        return Param(None, type=["null", "string"], title=title, description=description)

    return {
        "campaigns": optional("Campaigns", "Like 7, 19-21. Empty: all."),
        "shots": optional("Shots", "Like 41000-41050, 41077. Empty: all."),
        "diagnostics": optional("Diagnostics", "Names or globs, like Bolometer, FIR*. Empty: all."),
        "keys": optional("Keys", "Globs, like */FIR1/*. Empty: all."),
    }


def selection_in(ctx: Context, source: str, params: Mapping[str, Any]) -> Selection:
    """A site's own DAG may have only some of the form's fields."""
    campaigns, shots, diagnostics, keys = (params.get(name) or None for name in selection_form())
    return parse_selection(campaigns, shots, diagnostics, keys, ctx.config.source(source).keys)


def form(config: Config, source: str) -> dict[str, Param]:
    settings = config.sources[source]
    stores = [site for site in config.reachable(settings.origin) if config.sites[site].store]
    return selection_form() | {
        "to": Param(
            [],
            type="array",
            items={"type": "string"},
            examples=stores,
            title="To",
            description="Choose at least one site.",
        ),
        "priority": Param(
            rules.USUAL_PRIORITY,
            type="integer",
            minimum=0,
            maximum=rules.NIGHTLY_PRIORITY - 1,
            title="Priority",
            description="Higher goes first. The nightly sync overtakes every backfill.",
        ),
        "dry_run": Param(
            False,
            type="boolean",
            title="Dry run",
            description="Only forecast size, time and cost. The Replication page shows the result.",
        ),
        "list_only": Param(
            False,
            type="boolean",
            title="Only list the source",
            description="Scan all its campaigns, so that their sizes are known. Nothing is copied.",
        ),
    }


def waiting_rules(source: str, config: str | None = None) -> Asset:
    """An asset with an event for each backfill that needs a run: it was detached, or is retried."""
    watcher = AssetWatcher(name=f"{source}_rules", trigger=RuleTrigger(source, config))
    return Asset(f"{source}_backfill_waiting", watchers=[watcher])


def _requested(ctx: Context, source: str, task: TaskContext) -> Rule:
    """The rule that the run was started for, or else the one in its form."""
    waiting = [int(payload["rule"]) for payload in payloads(task) if "rule" in payload]
    if not waiting:
        typed = task["params"]
        to, priority = typed.get("to") or [], typed.get("priority", rules.USUAL_PRIORITY)
        sites = [to] if isinstance(to, str) else to
        return backfill.make_rule(
            ctx.config, source, sites, selection_in(ctx, source, typed), priority
        )
    # Airflow may give one run several events. The other rules get a new event later.
    rule_id = min(waiting)
    with ctx.catalog.transaction() as db:
        if rule := rules.get(db, rule_id):
            return rule
    raise AirflowSkipException(f"rule {rule_id} was dropped")


class BackfillScanOperator(ScanOperator):
    """Lists the campaigns that the backfill needs."""

    def step(self, ctx: Context, task: TaskContext) -> dict[str, int]:
        if task["params"].get("list_only"):
            found = scan(ctx, self.source, Selection())
            tell(ctx, [f"Listed {self.source}: {found.new:,} files and folders were not known yet"])
            return asdict(found)
        requested = _requested(ctx, self.source, task)
        with claiming_rule(ctx, requested.id):
            return asdict(scan(ctx, self.source, requested.selection))


class BackfillPlanOperator(PlanOperator):
    """Adds the backfill's rule and plans it, or only forecasts it."""

    def step(self, ctx: Context, task: TaskContext) -> int:
        if task["params"].get("list_only"):
            raise AirflowSkipException("it only listed the source")
        requested = _requested(ctx, self.source, task)
        try:
            backfill.check_matches(ctx, requested)
        except UsageError:
            if requested.id and not requested.approved:
                backfill.drop(ctx, requested.id)
            elif requested.id:
                with ctx.catalog.transaction() as db:
                    backfills.conclude(db, requested.id, filled=True)
            raise
        if task["params"].get("dry_run"):
            expected = forecast(ctx, requested)
            tell(ctx, expected.summary(), expected.files)
            if not expected.ok:
                raise ShotrelayError(
                    "the backfill cannot deliver all its files: the forecast says why"
                )
            raise AirflowSkipException("it was a dry run")
        rule = requested if requested.id else backfill.add(ctx, requested, attended=True)
        with claiming_rule(ctx, rule.id):
            plan_id = self.make_plan(ctx, rule)
            _forecast_if_it_asks(ctx, plan_id, rule)
        return plan_id


def _forecast_if_it_asks(ctx: Context, plan_id: int, rule: Rule) -> None:
    with ctx.catalog.transaction() as db:
        plan = plans.get(db, plan_id)
        asked = problems.read(db, approvals.question(plan), most=1)
    for question in asked:
        # The question itself says how much would move.
        _, *expected = replace(forecast(ctx, rule), needs_approval=False).summary()
        lines = [*question.explanation, *expected]
        with ctx.catalog.transaction() as db:
            problems.explain(db, approvals.question(plan), lines)
