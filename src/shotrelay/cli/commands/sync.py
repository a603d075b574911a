"""`shotrelay sync`."""

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from shotrelay.catalog import models
from shotrelay.catalog.delivery import spools
from shotrelay.catalog.models import Step
from shotrelay.catalog.plan import backfills, plans, rules, runs
from shotrelay.catalog.plan.outcomes import Outcome
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.sites import registry
from shotrelay.cli import foreground, output
from shotrelay.cli.commands.status import show_problems
from shotrelay.config import Config
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.steps.ahead.send_ahead import send_ahead
from shotrelay.steps.context import Context
from shotrelay.steps.plan.plan import approve, plan, reject
from shotrelay.steps.scan.scan import scan


def sync(ctx: Context, sources: Sequence[str], *, yes: bool, as_json: bool) -> bool:
    """It also finishes repairs, and the approved backfills that no other run is working on."""
    config = ctx.config
    with ExitStack() as attendance:
        with ctx.catalog.transaction() as db:
            registry.register(db, config)
            wanted = {
                name: {s for r in rules.in_force(db, name) for s in r.sites} for name in sources
            }
        for name in sources:
            foreground.check_runnable(config, name, wanted[name])
        attendance.enter_context(runs.syncing(ctx.catalog, sources))
        plan_ids, results = [], []
        for name in sources:
            if failure := _scan(ctx, name, yes):
                results.append(failure)
                continue
            plan_ids.append(make_plan(ctx, name, None, yes=yes))
            with ctx.catalog.transaction() as db:
                left = backfills.unclaimed(db, name, models.Rule.approved)
                plan_ids += spools.unfinished_plans(db, name)
            for rule in left:
                attendance.enter_context(backfills.claiming(ctx.catalog, rule.id))
                plan_ids.append(make_plan(ctx, name, rule, yes=yes))
        results += foreground.deliver(ctx, plan_ids)
    for name in (name for name in sources if config.sources[name].live):
        first = [result.source for result in results].index(name)
        ahead = ctx.retrying(functools.partial(send_ahead, ctx, name, follow=False))
        results[first] = replace(results[first], ahead=ahead)
    return report(config, results, as_json)


def make_plan(ctx: Context, source: str, rule: Rule | None, *, yes: bool) -> int:
    """On a terminal, asks the user about a plan that is larger than `confirm_above`."""
    plan_id = ctx.retrying(functools.partial(plan, ctx, source, rule, approved=yes))
    with ctx.catalog.transaction() as db:
        question = plans.get(db, plan_id).awaits
    if question and output.can_ask():
        if output.agrees(f"{question}. Continue?"):
            ctx.retrying(functools.partial(approve, ctx, plan_id))
        else:
            ctx.retrying(functools.partial(reject, ctx, plan_id))
    return plan_id


def _scan(ctx: Context, source: str, yes: bool) -> Outcome | None:
    """A source that can't be listed doesn't stop the others."""
    try:
        ctx.retrying(lambda: scan(ctx, source, accept_gone=yes, agrees=_agrees), tries=3)
    except UsageError:
        raise
    except ShotrelayError as error:
        return Outcome(source, 0, 0, 0, {}, [Problem(source, Step.SCAN, error.code, str(error))], 0)
    return None


def _agrees(question: str) -> bool:
    return output.can_ask() and output.agrees(question)


def report(config: Config, results: Sequence[Outcome], as_json: bool, **more: object) -> bool:
    found = list(dict.fromkeys(problem for result in results for problem in result.problems))
    if as_json:
        sent = Counter({(link.sender, link.receiver): 0 for link in config.links})
        for result in results:
            sent.update(result.sent)
            sent.update(result.ahead)
        output.show_json(
            {
                "files": sum(result.files for result in results),
                "bytes": sum(result.size for result in results),
                "reused_bytes": sum(result.reused for result in results),
                "volumes": sum(result.volumes for result in results),
                "links": [{"from": a, "to": b, "sent_bytes": n} for (a, b), n in sent.items()],
                "problems": [problem.as_json() for problem in found],
            }
            | more
        )
    else:
        for result in results:
            for line in result.summary():
                output.show(line)
        show_problems(found, len(found) + sum(result.unlisted.total for result in results))
    for result in results:
        if not result.ok:
            output.say(f"{result.source} isn't complete: {result.shortfall()}", style="red")
    return all(result.ok for result in results)
