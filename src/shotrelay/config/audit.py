"""The table `[audit]`."""

from datetime import datetime, timedelta
from itertools import pairwise
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import AfterValidator

from shotrelay.config.fields import Duration, Rate, Schedule, Size, Table, Zone


def _period(period: timedelta) -> timedelta:
    if period <= timedelta(0):
        raise ValueError('it must be more than zero: write it like "90 days"')
    return period


class Audit(Table):
    schedule: Schedule = "0 5 * * *"
    timezone: Zone = "UTC"
    period: Annotated[Duration, AfterValidator(_period)] = timedelta(days=90)
    min_slice: Size = 2**30
    read_rate: Rate | None = None
    repair: bool = True

    def interval(self, now: datetime) -> timedelta:
        """The longest gap between two scheduled audits around `now`."""
        if self.schedule == "manual":
            return timedelta(days=1)
        from croniter import croniter

        runs = croniter(self.schedule, now.astimezone(ZoneInfo(self.timezone)))
        last, following = runs.get_prev(datetime), runs.get_next(datetime)
        times: list[datetime] = [last, following, runs.get_next(datetime)]
        return max(later - earlier for earlier, later in pairwise(times))
