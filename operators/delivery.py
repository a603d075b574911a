"""The tasks of `<source>_deliver`: stage >> pack >> transfer >> publish, then release."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from airflow.sdk import AssetAlias, TriggerRule
from airflow.sdk import Context as TaskContext
from airflow.sdk.exceptions import AirflowSkipException

from shotrelay.catalog.delivery import replicas, spools, volumes
from shotrelay.catalog.models import State, Step
from shotrelay.codes import Code
from shotrelay.errors import ShotrelayError
from shotrelay.operators import runs
from shotrelay.operators.base import StepOperator
from shotrelay.provider.assets import delivered
from shotrelay.steps.context import Context
from shotrelay.steps.deliver.by_name import STEPS
from shotrelay.steps.deliver.release import release

DELIVERED = AssetAlias("shotrelay_delivered")


class ReplicaOperator(StepOperator):
    """
    :param replica: the replica's id; by default, `replica` in the run's conf.
    :param source: if given, another source's replica is refused.
    """

    def __init__(
        self, *, replica: int | str | None = None, source: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.replica = replica
        # Any template field costs each task a call to the API server.
        self.template_fields = () if replica is None else ("replica",)

    def replica_id(self, task: TaskContext) -> int:
        named = (
            (task["dag_run"].conf or {}).get("replica") if self.replica is None else self.replica
        )
        if not str(named).isdigit():
            raise ShotrelayError("this run names no replica: trigger the source's sync DAG instead")
        return int(str(named))

    def refuse_other_sources(self, ctx: Context, task: TaskContext) -> None:
        """Raises for another source's replica: a user may be allowed to trigger only this DAG."""
        with ctx.catalog.transaction() as db:
            replica = replicas.get(db, self.replica_id(task))
        if self.source not in (None, replica.source):
            raise ShotrelayError(
                f"replica {replica.id} does not belong to {self.source}: trigger the source's "
                "sync DAG instead",
                Code.BAD_REQUEST,
            )


class _ReplicaStepOperator(ReplicaOperator):
    performs: ClassVar[Step]

    def __init__(self, *, trigger_rule: str = TriggerRule.NONE_FAILED, **kwargs: Any) -> None:
        super().__init__(trigger_rule=trigger_rule, **kwargs)

    def perform(self, ctx: Context, task: TaskContext) -> bool:
        return STEPS[self.performs](ctx, self.replica_id(task))

    def step(self, ctx: Context, task: TaskContext) -> None:
        self.refuse_other_sources(ctx, task)
        applied = self.perform(replace(ctx, admit=lambda: runs.start_admitted(ctx)), task)
        if applied:
            runs.start_admitted(ctx)
        with ctx.catalog.transaction() as db:
            replica = replicas.get(db, self.replica_id(task))
            passed_on = not replica.steps_left and spools.is_awaited(db, replica.id)
        runs.skip(list(self._tasks_to_skip(replica.steps_left, passed_on)))
        if not applied:
            raise AirflowSkipException(f"this replica needs no {self.performs}")

    def _tasks_to_skip(self, steps_left: Sequence[Step], passed_on: bool) -> Iterator[str]:
        """The following tasks that have nothing to do. Skipping them saves a process for each."""
        for task in self.downstream_list:
            if task.upstream_task_ids != {self.task_id}:
                continue
            if isinstance(task, _ReplicaStepOperator) and task.performs not in steps_left:
                yield task.task_id
                yield from task._tasks_to_skip(steps_left, passed_on)
            elif isinstance(task, ReleaseOperator) and passed_on:
                yield task.task_id


class S5cmdStageOperator(_ReplicaStepOperator):
    """Downloads the volume's objects into the origin's spool."""

    performs = Step.STAGE
    ui_color = "#fde7c7"


class PackVolumeOperator(_ReplicaStepOperator):
    """Lays the volume out. It hashes the files too, unless the transfer will read them."""

    performs = Step.PACK
    ui_color = "#fdf3c7"


class TransferOperator(_ReplicaStepOperator):
    """Brings the volume over the link, into the site's store or spool."""

    performs = Step.TRANSFER
    ui_color = "#d3e8fb"


class PublishOperator(_ReplicaStepOperator):
    """Verifies every file, puts it into the store, and emits `shotrelay://<site>/<source>`."""

    performs = Step.PUBLISH
    ui_color = "#d5f2dc"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # An alias, because the asset names the site, which is known only at run time.
        self.outlets = [*self.outlets, DELIVERED]

    def perform(self, ctx: Context, task: TaskContext) -> bool:
        """Emits the event even if an earlier try has verified the volume."""
        super().perform(ctx, task)
        with ctx.catalog.transaction() as db:
            replica = replicas.get(db, self.replica_id(task))
            shots = volumes.shots(db, replica.id)
            shown = volumes.shows_any(db, replica.id)
        if replica.state != State.VERIFIED:
            return replica.state == State.RESTORED
        if not shown:
            # All its files are still hidden. The publish that completes their shot emits the event.
            return True
        about: dict[str, Any] = {
            "volume": replica.volume,
            "campaign": replica.campaign or None,
            "shots": shots,
            "files": replica.files,
            "bytes": replica.size,
        }
        asset = delivered(site=replica.site, source=replica.source)
        task["outlet_events"][DELIVERED].add(asset, extra=about)
        return True


class ReleaseOperator(ReplicaOperator):
    """Frees spools and landing areas, and fails an unfinished replica. Use it `as_teardown()`."""

    def step(self, ctx: Context, task: TaskContext) -> None:
        self.refuse_other_sources(ctx, task)
        release(ctx, self.replica_id(task))
        runs.start_admitted(ctx)
