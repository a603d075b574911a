"""The tasks that evict, move, prune and restore. Each takes its request from the run's params."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Context as TaskContext
from airflow.sdk import Param
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from shotrelay import text
from shotrelay.admin.evict import USUAL_COPIES, Eviction
from shotrelay.admin.move import Move
from shotrelay.admin.prune import Pruning, cutoff
from shotrelay.admin.restore import Restore
from shotrelay.catalog import history
from shotrelay.catalog.history import Action
from shotrelay.catalog.plan.plans import Request
from shotrelay.config import Config
from shotrelay.config.units import parse_age, parsed
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.operators import runs
from shotrelay.operators.approval import APPROVE, REJECT, as_responder
from shotrelay.operators.backfill import selection_form, selection_in
from shotrelay.operators.base import OpensContext, tell
from shotrelay.operators.planning import SourceOperator
from shotrelay.steps.context import Context
from shotrelay.steps.remove.remove import Removed

Kind = Literal["evict", "move", "prune", "restore"]
Params = Mapping[str, Any]
_MOST_SHOWN = 20
_OWN_PARAMS = ("site", "from", "to", "min_copies", "older_than", "dry_run", "yes", "most_files")


def form(config: Config, kind: Kind) -> dict[str, Param]:
    def site(title: str) -> Param:
        return Param(None, type=["null", "string"], examples=config.stores, title=title)

    def flag(title: str, description: str) -> Param:
        return Param(False, type="boolean", title=title, description=description)

    copies = Param(USUAL_COPIES, type="integer", minimum=0, maximum=100, title="Other copies")
    age = Param("1y", type="string", title="Superseded for", description="Like 1y or 90d.")
    own: dict[Kind, dict[str, Param]] = {
        "evict": {"site": site("Site"), **selection_form(), "min_copies": copies},
        "move": {"from": site("From"), "to": site("To"), **selection_form()},
        "prune": {"site": site("Site"), "older_than": age},
        "restore": {"from": site("From"), **selection_form()},
    }
    return own[kind] | {
        "dry_run": flag("Dry run", "Only show what would happen, on the Replication page."),
        "yes": flag("Don't ask", "Go on without waiting for approval."),
        "most_files": Param(
            None,
            type=["null", "integer"],
            title="At most this many files",
            description="Change nothing if it would be about more files.",
        ),
    }


def _refuse_typos(task: TaskContext) -> None:
    """A selection with a wrong name would be left out, and so select everything."""
    known = {*task["dag"].params, *selection_form(), *_OWN_PARAMS}
    for name in sorted(set(task["dag_run"].conf or ()) - known):
        raise UsageError(f"the run has no param {name!r}; {text.suggestion(name, sorted(known))}")


def _site(params: Params, name: str) -> str:
    if not params.get(name):
        raise UsageError(f"{name}: name a site")
    return str(params[name])


def _eviction(ctx: Context, source: str, params: Params) -> Eviction:
    return Eviction(ctx, source, _site(params, "site"), selection_in(ctx, source, params))


def _move(ctx: Context, source: str, params: Params) -> Move:
    return Move(
        ctx,
        source,
        Request(selection_in(ctx, source, params), _site(params, "from"), _site(params, "to")),
    )


def _pruning(ctx: Context, source: str, task: TaskContext) -> Pruning:
    """The age counts from the run's start, so that waiting for approval adds no file."""
    age = parsed("older_than", parse_age, task["params"].get("older_than") or "") or timedelta()
    before = min(cutoff(ctx, age), task["dag_run"].run_after - age)
    return Pruning(ctx, source, _site(task["params"], "site"), before)


def _restore(ctx: Context, source: str, params: Params) -> Restore:
    return Restore(ctx, source, _site(params, "from"), selection_in(ctx, source, params))


def _refusals(removed: Removed) -> list[str]:
    named = [f"{text.printable(key)}: {why}" for key, why in removed.reasons.items()]
    more = [f"and {removed.refused - _MOST_SHOWN:,} more"] * (removed.refused > _MOST_SHOWN)
    heading = f"{text.count(removed.refused, 'file')} must stay:"
    return [heading, *named[:_MOST_SHOWN], *more] * bool(named)


class ApproveUpkeepOperator(OpensContext, HITLOperator):
    """Shows what would happen, and asks. Returns who agreed, and to how many files.

    :param kind: `evict`, `move`, `prune` or `restore`.
    """

    template_fields: Sequence[str] = ("source",)

    def __init__(
        self, *, source: str, kind: Kind, config: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(subject=f"{kind.capitalize()}?", options=[APPROVE, REJECT], **kwargs)
        self.source, self.kind, self.config = source, kind, config

    def _preview(self, ctx: Context, task: TaskContext) -> tuple[int, list[str]]:
        _refuse_typos(task)
        params = task["params"]
        if self.kind == "restore":
            lacking = (restore := _restore(ctx, self.source, params)).preview()
            problems = map(str, lacking.problems[:_MOST_SHOWN])
            return lacking.files, [f"Put back {lacking}: {restore}", *problems]
        if self.kind == "evict":
            eviction = _eviction(ctx, self.source, params)
            found, what = eviction.preview(params.get("min_copies", USUAL_COPIES)), str(eviction)
        else:
            work = (
                _move(ctx, self.source, params)
                if self.kind == "move"
                else _pruning(ctx, self.source, task)
            )
            found, what = work.preview(), str(work)
        verb = "Move" if self.kind == "move" else "Delete"
        return found.files, [f"{verb} {found}: {what}", *_refusals(found)]

    def execute(self, context: TaskContext) -> Any:
        with self.opened(context) as ctx:
            files, lines = self._preview(ctx, context)
            tell(ctx, lines, files)
            if (most := context["params"].get("most_files")) is not None and files > most:
                raise ShotrelayError(
                    f"these are more than the {text.count(most, 'file')} that you agreed to: "
                    "nothing was changed, so start again"
                )
        if context["params"].get("dry_run"):
            raise AirflowSkipException("it was a dry run")
        if context["params"].get("yes"):
            return {"by": ctx.person, "files": context["params"].get("most_files")}
        context["ti"].xcom_push("shown", {"files": files, "line": lines[0]})
        # Indented, so that Markdown shows the keys as text.
        self.body = "\n".join(f"    {line}" for line in lines)
        return super().execute(context)

    def execute_complete(self, context: TaskContext, event: dict[str, Any]) -> Any:
        if "error" in event:
            raise AirflowFailException("nobody answered in time, so nothing was changed")
        approved = event["chosen_options"] == [APPROVE]
        shown = context["ti"].xcom_pull(task_ids=self.task_id, key="shown")
        with self.opened(context) as opened, opened.catalog.transaction() as db:
            person, answer = (
                as_responder(opened, event).person,
                Action.APPROVE if approved else Action.REJECT,
            )
            history.record(db, person, answer, self.source, shown["line"])
        if not approved:
            with self.opened(context):
                raise ShotrelayError(f"{person} has rejected it, and nothing was changed")
        return {"by": person, "files": shown["files"]}


class _UpkeepOperator(SourceOperator):
    """
    :param approval: the output of an ApproveUpkeepOperator. Without one, nobody is asked.
    """

    template_fields: Sequence[str] = ("source", "approval")
    did = "Deleted"

    def __init__(self, *, approval: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.approval = approval

    def perform(self, ctx: Context, task: TaskContext, most_files: int | None) -> Any:
        raise NotImplementedError

    def step(self, ctx: Context, task: TaskContext) -> Any:
        if task["params"].get("dry_run"):
            raise AirflowSkipException("it was a dry run")
        _refuse_typos(task)
        agreed = self.approval or {}
        done = self.perform(
            replace(ctx, person=agreed.get("by", ctx.person)), task, agreed.get("files")
        )
        if not isinstance(done, Removed):
            runs.start_admitted(ctx)
            return done
        tell(ctx, [f"{self.did} {done}", *_refusals(done)])
        if done.refused:
            raise ShotrelayError(f"{text.count(done.refused, 'file')} had to stay")
        return {"files": done.files, "bytes": done.size}


class EvictOperator(_UpkeepOperator):
    """Deletes the selected copies at `site`, after reading `min_copies` others again."""

    def perform(self, ctx: Context, task: TaskContext, most_files: int | None) -> Removed:
        least = task["params"].get("min_copies", USUAL_COPIES)
        return _eviction(ctx, self.source, task["params"]).run(least, most_files)


class MovePlanOperator(_UpkeepOperator):
    """Plans to fill the site `to` with what the site `from` has. Returns the plan's id."""

    def perform(self, ctx: Context, task: TaskContext, most_files: int | None) -> int:
        return _move(ctx, self.source, task["params"]).plan()


class FinishMoveOperator(_UpkeepOperator):
    """Deletes at `from` what `to` has, after reading it there again."""

    did = "Moved"

    def perform(self, ctx: Context, task: TaskContext, most_files: int | None) -> Removed:
        return _move(ctx, self.source, task["params"]).finish(most_files)


class PruneOperator(_UpkeepOperator):
    """Deletes the source's files at `site` that were superseded `older_than` ago."""

    def perform(self, ctx: Context, task: TaskContext, most_files: int | None) -> Removed:
        return _pruning(ctx, self.source, task).run(most_files)


class RestorePlanOperator(_UpkeepOperator):
    """Plans to put what the source lacks back from the site `from`. Returns the plan's id."""

    def perform(self, ctx: Context, task: TaskContext, most_files: int | None) -> int:
        return _restore(ctx, self.source, task["params"]).plan()
