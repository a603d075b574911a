"""The tasks of `<source>_deliver`: stage >> pack >> transfer >> publish, then release."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from airflow.sdk import Context as TaskContext
from airflow.sdk import TriggerRule
from airflow.sdk.exceptions import AirflowSkipException

from shotrelay.catalog import replicas
from shotrelay.catalog.models import Step
from shotrelay.errors import ShotrelayError
from shotrelay.operators import runs
from shotrelay.operators.base import StepOperator
from shotrelay.steps.context import Context
from shotrelay.steps.deliver import STEPS
from shotrelay.steps.release import release


class ReplicaOperator(StepOperator):
    """
    :param replica: the replica's id; by default, `replica` in the run's conf.
    """

    template_fields: Sequence[str] = ("replica",)

    def __init__(
        self, *, replica: int | str = "{{ dag_run.conf.get('replica') }}", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.replica = replica

    @property
    def replica_id(self) -> int:
        if not str(self.replica).isdigit():
            raise ShotrelayError("this run names no replica: trigger the source's sync DAG instead")
        return int(self.replica)


class _StepOfDelivery(ReplicaOperator):
    performs: ClassVar[Step]

    def __init__(self, *, trigger_rule: str = TriggerRule.NONE_FAILED, **kwargs: Any) -> None:
        super().__init__(trigger_rule=trigger_rule, **kwargs)

    def step(self, ctx: Context, task: TaskContext) -> None:
        applied = STEPS[self.performs](ctx, self.replica_id)
        if applied:
            runs.start_admitted(ctx)
        with ctx.catalog.transaction() as db:
            left = replicas.get(db, self.replica_id).steps_left
        runs.skip(list(self._idle_followers(left)))
        if not applied:
            raise AirflowSkipException(f"this replica needs no {self.performs}")

    def _idle_followers(self, left: Sequence[Step]) -> Iterator[str]:
        """The next tasks that would have nothing to do. Skipping saves a process for each."""
        for task in self.downstream_list:
            if (
                isinstance(task, _StepOfDelivery)
                and task.performs not in left
                and task.upstream_task_ids == {self.task_id}
            ):
                yield task.task_id
                yield from task._idle_followers(left)


class S5cmdStageOperator(_StepOfDelivery):
    """Downloads the volume's objects into the origin's spool."""

    performs = Step.STAGE
    ui_color = "#fde7c7"


class PackVolumeOperator(_StepOfDelivery):
    """Hashes the files and writes the volume's image."""

    performs = Step.PACK
    ui_color = "#fdf3c7"


class TransferOperator(_StepOfDelivery):
    """Brings the image over the link."""

    performs = Step.TRANSFER
    ui_color = "#d3e8fb"


class PublishOperator(_StepOfDelivery):
    """Verifies every file and puts it into the store."""

    performs = Step.PUBLISH
    ui_color = "#d5f2dc"


class ReleaseOperator(ReplicaOperator):
    """Frees the spools, and gives up a replica that didn't finish. Use it `as_teardown()`."""

    def step(self, ctx: Context, task: TaskContext) -> None:
        release(ctx, self.replica_id)
        runs.start_admitted(ctx)
