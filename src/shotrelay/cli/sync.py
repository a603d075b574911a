"""`shotrelay sync`."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Sequence

from shotrelay.catalog import outcomes, plans
from shotrelay.catalog.models import Step
from shotrelay.catalog.outcomes import Outcome
from shotrelay.catalog.problems import Problem
from shotrelay.cli import foreground, output, session
from shotrelay.cli.status import problem_json, show_problems
from shotrelay.config import Config
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.steps.context import Context
from shotrelay.steps.plan import plan
from shotrelay.steps.scan import scan


def sync(config: Config, source: str | None, as_json: bool) -> bool:
    sources = session.chosen_sources(config, source)
    for name in sources:
        if error := foreground.refusal(config, name):
            raise error
    with session.foreground(config) as ctx:
        planned: dict[str, int] = {}
        results = []
        for name in sources:
            if failure := _scan(ctx, name):
                results.append(failure)
            else:
                planned[name] = ctx.retrying(functools.partial(plan, ctx, name))
        foreground.deliver(ctx, planned, planned.values())
        with ctx.catalog.snapshot() as db:
            results += [
                outcomes.outcome(db, plans.get(db, p), ctx.holder) for p in planned.values()
            ]
    return report(config, results, as_json)


def _scan(ctx: Context, source: str) -> Outcome | None:
    """A source that can't be listed doesn't stop the others."""
    if ctx.config.sources[source].replicate_to:
        _connect_meanwhile(ctx, source)
    try:
        ctx.retrying(lambda: scan(ctx, source), tries=3)
    except UsageError:
        raise
    except ShotrelayError as error:
        return Outcome(source, 0, 0, 0, {}, [Problem(source, Step.SCAN, str(error))], 0)
    return None


def _connect_meanwhile(ctx: Context, source: str) -> None:
    """A login at a distant site takes seconds, which the scan can hide."""

    def connect(site: str) -> None:
        # The plan reports any fault.
        with contextlib.suppress(ShotrelayError):
            ctx.sites.open(site)

    for site in ctx.config.route(source):
        threading.Thread(target=connect, args=(site,), daemon=True).start()


def report(config: Config, results: Sequence[Outcome], as_json: bool) -> bool:
    found = [problem for result in results for problem in result.problems]
    if as_json:
        sent = Counter({(link.sender, link.receiver): 0 for link in config.links})
        for result in results:
            sent.update(result.sent)
        output.show_json(
            {
                "files": sum(result.files for result in results),
                "bytes": sum(result.size for result in results),
                "volumes": sum(result.volumes for result in results),
                "links": [{"from": a, "to": b, "sent_bytes": n} for (a, b), n in sent.items()],
                "problems": [problem_json(problem) for problem in found],
            }
        )
    else:
        for result in results:
            for line in result.summary():
                output.show(line)
        show_problems(found)
    for result in results:
        if not result.ok:
            output.say(f"{result.source} isn't complete: {result.shortfall()}", style="red")
    return all(result.ok for result in results)
