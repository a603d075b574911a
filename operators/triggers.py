"""Waits in the triggerer, so that no worker is held."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from shotrelay.cancel import Cancel
from shotrelay.catalog import admission, outcomes, plans
from shotrelay.config import load
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import open_catalog

_POLL_SECONDS = 0.5
_PATROL_SECONDS = 60
_STUCK_SECONDS = 20


class PlanTrigger(BaseTrigger):
    """Fires when the plan's volumes are done, when one seems stuck, and once a minute anyway."""

    def __init__(self, plan: int, config: str | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.plan = plan
        self.config = config

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"plan": self.plan, "config": self.config}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        cancel = Cancel()
        try:
            await asyncio.to_thread(self._wait, cancel)
        finally:
            cancel.set()
        yield TriggerEvent({"plan": self.plan})

    def _wait(self, cancel: Cancel) -> None:
        start = time.monotonic()
        # The task meets the same fault when it wakes, and reports it where people look.
        with contextlib.suppress(ShotrelayError), open_catalog(load(self.config)) as catalog:
            while (waited := time.monotonic() - start) < _PATROL_SECONDS:
                with catalog.transaction() as db:
                    plan = plans.get(db, self.plan)
                    if not outcomes.has_work_left(db, plan):
                        return
                    patient = waited < _STUCK_SECONDS
                    if not patient and admission.unattended(db, [plan.source], _STUCK_SECONDS):
                        return
                cancel.sleep(_POLL_SECONDS)
