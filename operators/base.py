"""What every operator does around its step: the context, the log, and retries."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk import Context as TaskContext
from airflow.sdk.exceptions import AirflowFailException, AirflowRescheduleException

from shotrelay import text
from shotrelay.cancel import Cancel
from shotrelay.catalog.plan import backfills, runs
from shotrelay.codes import Code
from shotrelay.errors import CancelledError, ShotrelayError, TemporaryError, VersionError
from shotrelay.operators.hooks import AirflowConnections
from shotrelay.provider.configuration import celery_redelivers, load
from shotrelay.steps.context import Context, Progress, log, open_context

_BETWEEN_LOOKS = timedelta(seconds=20)
_LONGEST_UPGRADE = timedelta(hours=6)
_LOG_SECONDS = 5
_SMALLEST_VOLUME = 2**30


class OpensContext(BaseOperator):
    config: str | None

    @cached_property
    def _cancel(self) -> Cancel:
        return Cancel()

    @contextmanager
    def opened(self, task: TaskContext) -> Iterator[Context]:
        """Opens a step's context. Airflow retries the task only after a temporary error."""
        if celery_redelivers(self.executor):
            log.warning(
                "Airflow may end this try if it outlasts Celery's visibility_timeout: "
                "set [celery] task_acks_late = False"
            )
        try:
            with open_context(
                load(self.config, self.executor),
                f"{self.dag_id}/{task['run_id']}",
                connections=AirflowConnections(),
                progress=ProgressLog(),
                cancel=self._cancel,
            ) as ctx:
                person = task["dag_run"].triggering_user_name or "airflow"
                with _errors_noted(ctx):
                    yield replace(ctx, smallest_volume=_SMALLEST_VOLUME, person=person)
        except VersionError as error:
            # The package and the catalog are never upgraded at the same moment, so wait for the
            # other one. Rescheduling uses up no retry.
            if task["task_reschedule_count"] >= _LONGEST_UPGRADE / _BETWEEN_LOOKS:
                raise AirflowFailException(str(error)) from None
            log.warning("Waiting for the upgrade: %s", error)
            raise AirflowRescheduleException(datetime.now(UTC) + _BETWEEN_LOOKS) from None
        except (TemporaryError, CancelledError):
            raise
        except ShotrelayError as error:
            raise AirflowFailException(str(error)) from None

    def on_kill(self) -> None:
        self._cancel.set()


class StepOperator(OpensContext):
    """
    :param config: the path of shotrelay.toml on the worker; by default `$SHOTRELAY_CONFIG`, or
        the one in Airflow's home.
    """

    def __init__(self, *, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config

    def step(self, ctx: Context, task: TaskContext) -> Any:
        raise NotImplementedError

    def execute(self, context: TaskContext) -> Any:
        with self.opened(context) as ctx:
            return self.step(ctx, context)


@contextmanager
def _errors_noted(ctx: Context) -> Iterator[None]:
    try:
        yield
    except ShotrelayError as error:
        if not (error.code == Code.CATALOG or isinstance(error, CancelledError | VersionError)):
            with suppress(ShotrelayError), ctx.catalog.transaction() as db:
                runs.tell_error(db, ctx.holder, str(error))
        raise


def tell(ctx: Context, lines: Iterable[str], files: int | None = None) -> None:
    """Logs the run's result, and keeps it for the Replication page."""
    for line in (lines := list(lines)):
        log.info("%s", line)
    with ctx.catalog.transaction() as db:
        runs.tell(db, ctx.holder, lines, files)


@contextmanager
def claiming_rule(ctx: Context, rule_id: int | None) -> Iterator[None]:
    """Keeps Airflow from starting another run for a backfill, until this run's next task is due."""
    if not rule_id:
        yield
        return
    with backfills.claiming(ctx.catalog, rule_id):
        try:
            yield
        except ShotrelayError:
            with suppress(TemporaryError), ctx.catalog.transaction() as db:
                backfills.postpone(db, rule_id, backfills.RETRY_AFTER)
            raise
        finally:
            with suppress(TemporaryError), ctx.catalog.transaction() as db:
                backfills.extend_claim(db, rule_id)


class ProgressLog:
    """Logs progress every few seconds, with the rate since the previous line."""

    def __init__(self) -> None:
        self._time = time.monotonic()
        self._done = 0

    def __call__(self, progress: Progress) -> None:
        seconds = time.monotonic() - self._time
        just_finished = progress.done == progress.total != self._done
        if seconds < _LOG_SECONDS and not just_finished:
            return
        speed = max(0, progress.done - self._done) / seconds
        self._time, self._done = time.monotonic(), progress.done
        if progress.total is None:
            line = f"{text.count(progress.done, 'key')}, {speed:,.0f} a second"
        else:
            line = f"{text.size(progress.done)} of {text.size(progress.total)}"
            line += f", {text.rate(8 * speed)}"
        log.info(
            "%s: %s", progress.label, f"{line} ({progress.remark})" if progress.remark else line
        )
