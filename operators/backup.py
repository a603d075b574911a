"""The task of `shotrelay_backup`."""

from airflow.sdk import Context as TaskContext

from shotrelay.admin.backup import backup
from shotrelay.operators.base import StepOperator
from shotrelay.steps.context import Context


class BackupOperator(StepOperator):
    """Backs the catalog up on the worker, and removes old backups. Returns path and bytes."""

    def step(self, ctx: Context, task: TaskContext) -> dict[str, object]:
        made = backup(ctx.config, ctx.catalog, ctx.cancel)
        return {"path": str(made.path), "bytes": made.size}
