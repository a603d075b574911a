"""`shotrelay get`."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from shotrelay import config, text
from shotrelay.admin import get as step
from shotrelay.cancel import Cancel
from shotrelay.cli import output
from shotrelay.errors import UsageError
from shotrelay.steps.context import Progress

_BY_SIZE = (
    "this copy is not verified: only its size is known to be that of the source's file. "
    "`shotrelay locate` shows whether another site has a verified copy"
)


def get(
    config_path: Path,
    source: str,
    shots: Sequence[int],
    site: str | None,
    store: str | None,
    into: Path,
    as_json: bool,
) -> bool:
    if site and not store:
        settings = config.load(config_path)
        settings.source(source)
        opened = step.at_site(settings, site)
    elif store and not site:
        if not re.fullmatch(r"\w[\w-]*", source, re.ASCII):
            raise UsageError(
                f"{source} is not a valid source name: give the name of its folder in the store"
            )
        opened = step.at_path(store)
    else:
        raise UsageError("give either --site or --store")

    got = step.Got()
    brought: list[int] = []
    absent: list[int] = []
    with opened as held, output.progress_bars() as bars:

        def progress(shot: int, done: int, total: int) -> None:
            bars(Progress(f"get shot {shot}", done, total))

        for shot in dict.fromkeys(shots):
            one = step.get(held, source, shot, into, functools.partial(progress, shot), Cancel())
            got.copies += one.copies
            got.problems |= one.problems
            got.by_size |= one.by_size
            if one.copies:
                brought.append(shot)
            elif not one.problems:
                absent.append(shot)

    unproven = [copy.key for copy in got.copies if copy.key in got.by_size]
    if as_json:
        output.show_json(_json(got))
    elif got.copies:
        files, size = text.count(len(got.copies), "file"), sum(copy.size for copy in got.copies)
        which = f"shot{'s' * (len(brought) > 1)} {', '.join(map(str, brought))}"
        done = f"Copied {files} of {which} to" if unproven else f"Checked {files} of {which} in"
        output.show(f"{done} {into}, {text.size(size)}.")
    for key in unproven:
        output.say(f"{text.decode(key)}: {_BY_SIZE}", style="yellow")
    for key, reason in got.problems.items():
        output.say(f"{text.decode(key)}: {reason}", style="red")
    for shot in absent:
        output.say(
            f"The store {held.described.path} has no shot {shot} of {source}. "
            f"`shotrelay locate {source} --shot {shot}` shows where it is."
        )
    return not (absent or got.problems or unproven)


def _json(got: step.Got) -> dict[str, object]:
    return {
        "files": [
            {
                "key": text.decode(c.key),
                "path": str(c.path),
                "size": c.size,
                "blake3": c.blake3,
                "verified": c.key not in got.by_size,
            }
            for c in got.copies
        ],
        "bytes": sum(copy.size for copy in got.copies),
        "problems": [{"key": text.decode(k), "reason": why} for k, why in got.problems.items()],
    }
