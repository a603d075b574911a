"""The tasks of `shotrelay_monitor` and `shotrelay_summary`."""

from airflow.sdk import Context as TaskContext

from shotrelay import text
from shotrelay.errors import ShotrelayError
from shotrelay.monitoring.summary import summarise
from shotrelay.monitoring.survey import survey
from shotrelay.operators import notifiers, urls
from shotrelay.operators.base import StepOperator
from shotrelay.steps.context import Context, log

_SENDING_SECONDS = 120


class SurveyOperator(StepOperator):
    """Measures every site's spool and store, and counts the totals that are out of date."""

    def step(self, ctx: Context, task: TaskContext) -> None:
        survey(ctx)


class SummaryOperator(StepOperator):
    """Sends the summary. A broken notifier causes no retry, since the others have sent it."""

    def step(self, ctx: Context, task: TaskContext) -> None:
        message = summarise(ctx, urls.absolute("/plugin/replication"))
        for line in message.text.splitlines():
            log.info("%s", line)
        recipients = ctx.config.notify.recipients("summary")
        faults = notifiers.send(recipients, message, task, _SENDING_SECONDS)
        log.info("Sent to %s", text.count(len(recipients) - len(faults), "notifier"))
        # Check the notifiers for failures too, or a mistake would show only when one is needed.
        others = ctx.config.notify.recipients("failure").items()
        faults += notifiers.check({k: r for k, r in others if k not in recipients}, message, task)
        if faults:
            raise ShotrelayError("; ".join(faults))
