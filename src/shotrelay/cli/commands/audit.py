"""`shotrelay audit SITE`."""

from collections.abc import Sequence

from shotrelay import text
from shotrelay.catalog.audit import audits, findings
from shotrelay.catalog.audit.audits import Audit
from shotrelay.catalog.plan import runs
from shotrelay.catalog.plan.outcomes import Outcome
from shotrelay.catalog.problems import problems
from shotrelay.cli import findings as printing
from shotrelay.cli import foreground, output, session
from shotrelay.config import Config
from shotrelay.steps.audit import audit as step
from shotrelay.steps.audit.read_store import SkippedError
from shotrelay.steps.audit.repair import repair as begin_repair
from shotrelay.steps.context import Context


def audit(
    config: Config, site: str, *, full: bool, repair: bool, yes: bool, accept: bool, as_json: bool
) -> bool:
    store = config.site(site).store or ""
    with session.foreground(config) as ctx:
        try:
            if accept:
                ctx.retrying(lambda: step.accept_new_store(ctx, site))
            found = _audit(ctx, site, full or accept, yes or accept)
        except SkippedError as reason:
            output.say(f"Skipped: {reason}")
            if as_json:
                printing.show_json(store, tuple, {"site": site, "skipped": str(reason)})
            return True
        repairs = []
        if repair and not found.awaits:
            with runs.syncing(ctx.catalog, config.sources):
                repairs = foreground.deliver(ctx, ctx.retrying(lambda: begin_repair(ctx, site)))
        with ctx.catalog.snapshot() as db:
            found = audits.get(db, found.id)
            open_problems = problems.count(db, findings.of_site(site)).open
            if as_json:
                printing.show_json(
                    store, lambda: findings.read(db, found.id), _json(found, repairs)
                )
            else:
                printing.show(store, lambda: findings.read(db, found.id))
                for line in step.summary(found):
                    output.show(line)
    _say_what_is_left(found, open_problems, repairs if repair else None)
    return not open_problems and not found.awaits


def _audit(ctx: Context, site: str, full: bool, yes: bool) -> Audit:
    """On a terminal, asks the user before it records a very large loss."""
    found = ctx.retrying(lambda: step.audit(ctx, site, full=full, approved=yes))
    question = f"{found.awaits}. Are its disks mounted, and the files really lost?"
    if found.awaits and output.can_ask() and output.agrees(question):
        return _audit(ctx, site, full, yes=True)
    return found


def _say_what_is_left(found: Audit, open_problems: int, repairs: Sequence[Outcome] | None) -> None:
    if found.awaits:
        output.say(
            f"{found.awaits}, so nothing was recorded or moved: check its disks and mounts. "
            "If they are really lost, run it again with --yes",
            style="red",
        )
    elif open_problems:
        for outcome in repairs or ():
            for problem in outcome.problems[:10]:
                if problem.is_open and problem.plan_id:
                    output.say(f"{outcome.source}: {problem}", style="red")
        advice = (
            f"`shotrelay audit {found.site} --repair` repairs the damage"
            if repairs is None and found.missing + found.corrupt + found.receipts + found.too_open
            else "`shotrelay problems` shows the details"
        )
        output.say(
            f"{found.site} has {text.count(open_problems, 'open problem')}: {advice}", style="red"
        )


def _json(found: Audit, repairs: Sequence[Outcome]) -> dict[str, object]:
    fields = ("site", "full", "awaits", "held_files", "held_bytes", "read_files", "read_bytes")
    return {name: getattr(found, name) for name in fields} | {
        "skipped": None,
        "moved_files": sum(outcome.files for outcome in repairs),
        "moved_bytes": sum(outcome.size for outcome in repairs),
        "links": [
            {"from": sender, "to": receiver, "sent_bytes": size}
            for outcome in repairs
            for (sender, receiver), size in outcome.sent.items()
        ],
    }
