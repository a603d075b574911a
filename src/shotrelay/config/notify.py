"""The table `[notify]`."""

from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator

from shotrelay.config.fields import Duration, Schedule, Table, Zone, words

Occasion = Literal["failure", "summary"]
_ONE_TABLE_EACH = "start each notifier with [[notify.to]], in double brackets"


def _import_path(typed: str) -> str:
    path = typed.replace(":", ".")
    if "." not in path or not all(part.isidentifier() for part in path.split(".")):
        raise ValueError(
            f"{typed!r} is not an import path: write it like "
            '"airflow.providers.smtp.notifications.smtp.SmtpNotifier"'
        )
    return path


def _tables(value: object) -> object:
    if not isinstance(value, list) or not all(isinstance(one, dict | Recipient) for one in value):
        raise ValueError(_ONE_TABLE_EACH)
    return value


class Recipient(Table):
    notifier: Annotated[str, AfterValidator(_import_path)]
    arguments: dict[str, Any] = {}
    on: Annotated[list[Occasion], BeforeValidator(words)] = ["failure", "summary"]


class Notify(Table):
    to: Annotated[list[Recipient], BeforeValidator(_tables)] = []
    schedule: Schedule = "0 8 * * *"
    timezone: Zone = "UTC"
    repeat_after: Duration = timedelta(hours=1)

    @model_validator(mode="before")
    @classmethod
    def _no_stray_notifier(cls, table: object) -> object:
        if isinstance(table, list) or (isinstance(table, dict) and "notifier" in table):
            raise ValueError(_ONE_TABLE_EACH)
        return table

    def recipients(self, occasion: Occasion) -> dict[str, Recipient]:
        """The recipients for this occasion, by their keys in the configuration."""
        return {f"notify.to[{n}]": one for n, one in enumerate(self.to) if occasion in one.on}
