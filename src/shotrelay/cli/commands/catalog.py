"""`shotrelay catalog backup`, `restore` and `upgrade`."""

from pathlib import Path

from shotrelay import text
from shotrelay.admin import backup as step
from shotrelay.cancel import Cancel
from shotrelay.cli import output, session
from shotrelay.config import Config
from shotrelay.embedded.catalog import open_catalog
from shotrelay.monitoring.survey import survey


def backup(config: Config, to: str | None, as_json: bool) -> None:
    with open_catalog(config, any_version=True) as catalog:
        made = step.backup(config, catalog, Cancel(), to)
    if as_json:
        output.show_json({"path": made.path, "bytes": made.size, "removed": made.removed})
        return
    output.show(str(made.path))
    if made.removed:
        output.say(f"Removed {text.count(len(made.removed), 'old backup')}", style="dim")


def restore(config: Config, file: Path, replace: bool, as_json: bool) -> None:
    with open_catalog(config, any_version=True) as catalog:
        change = step.restore(config, catalog, Cancel(), file.expanduser(), replace=replace)
    # If a store hasn't changed since the backup, its copies count as verified again.
    with session.foreground(config) as ctx:
        survey(ctx)
    if as_json:
        output.show_json(_json(change))
    else:
        output.show(
            f"Restored {file}. `shotrelay catalog rebuild` adds the files that arrived later."
        )


def upgrade(config: Config, as_json: bool) -> None:
    with open_catalog(config, any_version=True) as catalog:
        change = step.upgrade(config, catalog, Cancel())
    if as_json:
        output.show_json(_json(change))
    elif change.backup:
        output.show(f"Upgraded the catalog from version {change.found} to {change.version}.")
    else:
        output.show(f"The catalog is up to date, at version {change.version}.")


def _json(change: step.Change) -> dict[str, object]:
    return {"from": change.found, "to": change.version, "backup": change.backup}
