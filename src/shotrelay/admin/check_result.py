"""One line of `doctor`'s report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from shotrelay.errors import ShotrelayError, UsageError


@dataclass(frozen=True)
class CheckResult:
    subject: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


def check(subject: str, look: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(subject, "ok", look())
    except ShotrelayError as error:
        return failure(subject, error)


def failure(subject: str, error: ShotrelayError) -> CheckResult:
    """What only Airflow can reach is skipped."""
    if isinstance(error, UsageError):
        return CheckResult(subject, "skipped", str(error))
    return CheckResult(subject, "failed", str(error))
