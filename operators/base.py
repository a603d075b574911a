"""What every operator does around its step: the context, the log, and retries."""

import time
from datetime import timedelta
from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk import Context as TaskContext
from airflow.sdk.exceptions import AirflowFailException

from shotrelay import text
from shotrelay.cancel import Cancel
from shotrelay.config import load
from shotrelay.errors import CancelledError, PassingError, ShotrelayError
from shotrelay.operators.hooks import AirflowConnections
from shotrelay.steps.context import Context, Progress, log, open_context

RETRIES = {
    "retries": 5,
    "retry_delay": timedelta(seconds=5),
    "retry_exponential_backoff": 2.0,
    "max_retry_delay": timedelta(minutes=5),
}
_LOG_SECONDS = 5


class StepOperator(BaseOperator):
    """
    :param config: the path of shotrelay.toml on the worker; by default `$SHOTRELAY_CONFIG`.
    """

    def __init__(self, *, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config
        self._cancel = Cancel()

    def step(self, ctx: Context, task: TaskContext) -> Any:
        raise NotImplementedError

    def execute(self, context: TaskContext) -> Any:
        try:
            with open_context(
                load(self.config),
                f"{self.dag_id}/{context['run_id']}",
                connections=AirflowConnections(),
                progress=ProgressLog(),
                cancel=self._cancel,
            ) as ctx:
                return self.step(ctx, context)
        except (PassingError, CancelledError):
            raise
        except ShotrelayError as error:
            raise AirflowFailException(str(error)) from None

    def on_kill(self) -> None:
        self._cancel.set()


class ProgressLog:
    """A line every few seconds, with the rate since the line before."""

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
