"""The tasks of `shotrelay_audit`, for each site: audit >> approve >> repair, and last conclude."""

from collections.abc import Sequence
from typing import Any

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Context as TaskContext
from airflow.sdk import TriggerRule
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from shotrelay import text
from shotrelay.catalog import history
from shotrelay.catalog.audit import audits, findings
from shotrelay.catalog.audit.audits import Audit
from shotrelay.catalog.history import Action
from shotrelay.catalog.problems import problems
from shotrelay.errors import ShotrelayError
from shotrelay.operators import runs
from shotrelay.operators.approval import APPROVE, REJECT, as_responder
from shotrelay.operators.base import OpensContext, StepOperator
from shotrelay.steps.audit import audit as step
from shotrelay.steps.audit.read_store import SkippedError
from shotrelay.steps.audit.repair import repair
from shotrelay.steps.context import Context, log

_MOST_LOGGED = 100
_ANSWERS = ("accept_new_store", "accept_loss")
_COUNTS = ("read_files", "read_bytes", "missing", "corrupt", "unknown", "receipts")


class _OfSite(StepOperator):
    template_fields: Sequence[str] = ("site",)

    def __init__(self, *, site: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.site = site


class AuditOperator(_OfSite):
    """Compares a store with the catalog, and records the damage. Returns what it counted.

    It fails on a loss that needs approval unless an ApproveAuditOperator follows it, and on damage
    unless a ConcludeAuditOperator does.

    :param site: the site's name in the configuration.
    :param full: read everything; by default, `full` in the run's form, or else only a slice.
    """

    ui_color = "#e6dcf5"

    def __init__(self, *, full: bool | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.full = full

    def step(self, ctx: Context, task: TaskContext) -> dict[str, int]:
        full = bool(task["params"].get("full")) if self.full is None else self.full
        # An answer is about one store, so it never applies to a site that wasn't named.
        named = self.site in (task["params"].get("sites") or ())
        is_new, is_lost = (named and bool(task["params"].get(name)) for name in _ANSWERS)
        if is_new or is_lost:
            what = "a new store" if is_new else "the loss of many files"
            with ctx.catalog.transaction() as db:
                history.record(db, ctx.person, Action.APPROVE, None, f"{what} at {self.site}")
        if is_new:
            step.accept_new_store(ctx, self.site)
        found = _audit(ctx, self.site, full or is_new, approved=is_new or is_lost)
        following = self.get_flat_relatives(upstream=False)
        approvals = [t.task_id for t in following if isinstance(t, ApproveAuditOperator)]
        repairs = [t.task_id for t in following if isinstance(t, RepairOperator)]
        if found.awaits and not approvals:
            raise ShotrelayError(f"{found.awaits}: check its disks, or audit it with --yes")
        if not found.awaits:
            if not any(isinstance(t, ConcludeAuditOperator) for t in following):
                _fail_if_damaged(ctx, self.site)
            damaged = found.missing + found.corrupt + found.receipts > found.repaired
            damaged = damaged or bool(_open_problems(ctx, self.site))
            runs.skip(approvals if damaged else approvals + repairs)
        return {name: getattr(found, name) for name in _COUNTS}


class ApproveAuditOperator(OpensContext, HITLOperator):
    """Asks for approval in the UI if too much of a store seems lost, and then continues the audit.

    :param site: the site's name in the configuration.
    """

    template_fields: Sequence[str] = ("site",)

    def __init__(self, *, site: str, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(subject="Are these files lost?", options=[APPROVE, REJECT], **kwargs)
        self.site = site
        self.config = config

    def execute(self, context: TaskContext) -> Any:
        with self.opened(context) as ctx:
            audit = self._unfinished(ctx)
            if not audit.awaits:
                # An earlier try was approved, and failed afterwards.
                _audit(ctx, self.site, audit.full, approved=True)
                return None
        self.body = (
            f"{audit.awaits}. Check its disks and mounts first. If you approve, the audit checks "
            "the store again. Files that are still gone then count as lost, and are repaired."
        )
        return super().execute(context)

    def execute_complete(self, context: TaskContext, event: dict[str, Any]) -> None:
        if "error" in event:
            raise AirflowFailException("nobody answered in time: the next audit asks again")
        approved = super().execute_complete(context, event)["chosen_options"] == [APPROVE]
        with self.opened(context) as ctx:
            person, answer = (
                as_responder(ctx, event).person,
                Action.APPROVE if approved else Action.REJECT,
            )
            with ctx.catalog.transaction() as db:
                history.record(db, person, answer, None, f"the loss of many files at {self.site}")
            if not approved:
                raise AirflowFailException(
                    "the loss was rejected, and nothing was recorded or moved"
                )
            _audit(ctx, self.site, self._unfinished(ctx).full, approved=True)

    def _unfinished(self, ctx: Context) -> Audit:
        with ctx.catalog.transaction() as db:
            audit = audits.latest(db, self.site)
        if not audit or audit.finished_at:
            raise AirflowSkipException("the site's last audit needs no approval")
        if audit.holder != ctx.holder:
            raise ShotrelayError(
                f"a later audit of {self.site} has replaced this one: answer the question in that "
                "run"
            )
        return audit


class _AfterAudit(_OfSite):
    def __init__(
        self, *, trigger_rule: str = TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS, **kwargs: Any
    ) -> None:
        super().__init__(trigger_rule=trigger_rule, **kwargs)


class RepairOperator(_AfterAudit):
    """Repairs receipts and modes, and plans the repair of files. Returns the plans' ids.

    :param site: the site's name in the configuration.
    """

    def step(self, ctx: Context, task: TaskContext) -> list[int]:
        plans = repair(ctx, self.site) if task["params"].get("repair", True) else []
        runs.start_admitted(ctx)
        return plans


class ConcludeAuditOperator(_AfterAudit):
    """Fails if damage is left at the site that nobody has acknowledged.

    :param site: the site's name in the configuration.
    """

    def step(self, ctx: Context, task: TaskContext) -> None:
        _fail_if_damaged(ctx, self.site)


def _audit(ctx: Context, site: str, full: bool, *, approved: bool) -> Audit:
    try:
        found = step.audit(ctx, site, full=full, approved=approved)
    except SkippedError as reason:
        raise AirflowSkipException(str(reason)) from None
    for line in step.summary(found):
        log.info("%s", line)
    with ctx.catalog.transaction() as db:
        for problem in problems.read(db, findings.of_site(site), most=_MOST_LOGGED):
            (log.error if problem.is_open else log.warning)("%s", problem)
    return found


def _open_problems(ctx: Context, site: str) -> int:
    with ctx.catalog.transaction() as db:
        return problems.count(db, findings.of_site(site)).open


def _fail_if_damaged(ctx: Context, site: str) -> None:
    if count := _open_problems(ctx, site):
        raise ShotrelayError(
            f"{site} has {text.count(count, 'open problem')} (`shotrelay problems`), "
            f"and an audit repairs what it can (`shotrelay audit {site} --repair`)"
        )
