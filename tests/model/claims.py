"""What shotrelay says, by `locate`, `status` and the view `v_copies`."""

from typing import NamedTuple

import psycopg

from tests.model.sources import NAME


class Claims(NamedTuple):
    files: dict[str, dict]
    """By key, as `locate --json` gives them."""
    complete: set[str]
    """The keys for which `locate` exited with 0."""
    status_is_green: bool
    coverage: list[dict]
    viewed: set[tuple[str, str]]
    """Each site and key in `v_copies`."""


def ask(world):
    status = world.run("status", "--json", status=None)
    with psycopg.connect(world.settings["catalog"]) as db:
        known = db.execute("SELECT shot, key FROM shotrelay.v_files").fetchall()
        viewed = set(db.execute("SELECT site, key FROM shotrelay.v_copies"))
    files, complete = {}, set()
    for question in sorted({("--shot", shot) if shot else ("--key", key) for shot, key in known}):
        answer = world.run("locate", NAME, *question, "--json", status=None)
        found = {file["key"]: file for file in answer.json["files"]}
        files |= found
        complete |= set() if answer.status else found.keys()
    return Claims(files, complete, not status.status, status.json["coverage"], viewed)
