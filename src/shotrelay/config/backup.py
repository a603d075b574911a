"""The table `[backup]`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from shotrelay.config.fields import Schedule, Table, Text, Zone


class Backup(Table):
    schedule: Schedule = "0 1 * * *"
    timezone: Zone = "UTC"
    directory: Text | None = None
    keep: Annotated[int, Field(ge=1)] = 7
    pg_dump: Text | None = None

    def folder(self, state_dir: Path) -> Path:
        return Path(self.directory) if self.directory else state_dir / "backups"
