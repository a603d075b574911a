"""The parts of `<source>_drafts`: the event that starts it, and its one task."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from airflow.sdk import Asset, AssetWatcher
from airflow.sdk import Context as TaskContext
from airflow.triggers.base import TriggerEvent

from shotrelay import text
from shotrelay.cancel import Cancel
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import ShotrelayError
from shotrelay.operators.base import StepOperator
from shotrelay.operators.triggers import SourceTrigger, in_thread
from shotrelay.provider.configuration import load
from shotrelay.steps.ahead.send_ahead import needs_a_run, send_ahead
from shotrelay.steps.context import Context, log

_POLL_SECONDS = 0.5
_POLLS_OF_A_CONFIGURATION = 120
# Long enough for the run to start, and take the source's lock.
_BETWEEN_EVENTS_SECONDS = 60


def shots_being_written(source: str, config: str | None = None) -> Asset:
    """An asset with an event when an incomplete shot has data, and no run sends it ahead."""
    watcher = AssetWatcher(name=f"{source}_drafts", trigger=DraftTrigger(source, config))
    return Asset(f"{source}_shots_being_written", watchers=[watcher])


class DraftTrigger(SourceTrigger):
    """It looks only at the catalog, which the live watcher keeps current."""

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while True:
            try:
                if not await in_thread(self._wait):
                    continue
                yield TriggerEvent({"source": self.source})
            except ShotrelayError as error:
                self.log.warning("Can't look for drafts of %s: %s", self.source, error)
            await asyncio.sleep(_BETWEEN_EVENTS_SECONDS)

    def _wait(self, cancel: Cancel) -> bool:
        config = load(self.config)
        with open_catalog(config) as catalog:
            for _ in range(_POLLS_OF_A_CONFIGURATION):
                with catalog.transaction() as db:
                    if needs_a_run(db, config, self.source):
                        return True
                cancel.sleep(_POLL_SECONDS)
        return False


class SendAheadOperator(StepOperator):
    """Sends the files of incomplete shots ahead, until nothing has been written for a while."""

    ui_color = "#d3e8fb"

    def __init__(self, *, source: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.source = source

    def step(self, ctx: Context, task: TaskContext) -> None:
        for (sender, receiver), size in send_ahead(ctx, self.source, follow=True).items():
            log.info("%s>%s: sent %s ahead", sender, receiver, text.size(size))
