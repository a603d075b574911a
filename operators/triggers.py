"""Waits in the triggerer, so that no worker is held."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from airflow.sdk import Context as TaskContext
from airflow.triggers.base import BaseEventTrigger, BaseTrigger, TriggerEvent

from shotrelay.cancel import Cancel
from shotrelay.catalog import Catalog
from shotrelay.catalog.delivery import admission
from shotrelay.catalog.plan import backfills, outcomes, plans
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import ShotrelayError
from shotrelay.provider.configuration import load

T = TypeVar("T")

_POLL_SECONDS = 0.5
_PATROL_SECONDS = 60
_STUCK_SECONDS = 20
_AFTER_FAULT_SECONDS = 20
_RULE_POLL_SECONDS = 3
# Long enough for the scheduler to give each event a run of its own.
_BETWEEN_RULES_SECONDS = 10


async def in_thread(wait: Callable[[Cancel], T]) -> T:
    """Runs `wait` in a new thread, since long waits would use up the event loop's few threads."""
    cancel, pool = Cancel(), ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, wait, cancel)
    finally:
        cancel.set()
        pool.shutdown(wait=False)


def payloads(task: TaskContext) -> list[dict[str, Any]]:
    """The payloads of the trigger events that started the run. Other events are left out."""
    events = [event for some in task["triggering_asset_events"].values() for event in some]
    found = (event.extra.get("payload") for event in events)
    return [payload for payload in found if isinstance(payload, dict)]


def _path(trigger: BaseTrigger) -> str:
    return f"{type(trigger).__module__}.{type(trigger).__name__}"


class PlanTrigger(BaseTrigger):
    """Fires when the plan is done, outdated or seems stuck, and once a minute anyway."""

    def __init__(self, plan: int, config: str | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.plan = plan
        self.config = config

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return _path(self), {"plan": self.plan, "config": self.config}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            await in_thread(self._wait)
        except ShotrelayError as error:
            # The resumed task usually gets the same error, and reports it. If it does not, as on a
            # worker that was upgraded before the triggerer, it would defer again at once.
            self.log.warning("Can't watch plan %s: %s", self.plan, error)
            await asyncio.sleep(_AFTER_FAULT_SECONDS)
        yield TriggerEvent({"plan": self.plan})

    def _wait(self, cancel: Cancel) -> None:
        with open_catalog(load(self.config)) as catalog:
            self._watch(catalog, cancel)

    def _watch(self, catalog: Catalog, cancel: Cancel) -> None:
        start = time.monotonic()
        while (waited := time.monotonic() - start) < _PATROL_SECONDS:
            with catalog.transaction() as db:
                plan = plans.get(db, self.plan)
                if plan.outdated or not outcomes.has_work_left(db, plan):
                    return
                stuck = waited >= _STUCK_SECONDS
                if stuck and admission.unattended(db, plan.volumes(), _STUCK_SECONDS):
                    return
            cancel.sleep(_POLL_SECONDS)


class SourceTrigger(BaseEventTrigger):
    def __init__(self, source: str, config: str | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.source = source
        self.config = config

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return _path(self), {"source": self.source, "config": self.config}


class RuleTrigger(SourceTrigger):
    """Fires for each unfinished backfill that no run is working on."""

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # After a restart or an outage, running backfills get time to extend their claims.
        grace = backfills.BETWEEN_TASKS.total_seconds()
        settled = time.monotonic() + grace
        while True:
            try:
                rule = await in_thread(functools.partial(self._wait, settled))
                yield TriggerEvent({"rule": rule})
            except ShotrelayError as error:
                self.log.warning("Can't look for waiting rules: %s", error)
                settled = time.monotonic() + grace
            await asyncio.sleep(_BETWEEN_RULES_SECONDS)

    def _wait(self, settled: float, cancel: Cancel) -> int:
        with open_catalog(load(self.config)) as catalog:
            while True:
                with catalog.transaction() as db:
                    expired_too = time.monotonic() > settled
                    if rule := backfills.claim_due(db, self.source, expired_too=expired_too):
                        return rule.id
                cancel.sleep(_RULE_POLL_SECONDS)
