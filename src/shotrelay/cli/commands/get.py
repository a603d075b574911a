"""`shotrelay get`."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shotrelay import config, text
from shotrelay.admin import get as step
from shotrelay.admin.get_nearest import get_nearest
from shotrelay.cancel import Cancel
from shotrelay.cli import output
from shotrelay.cli.asked import Asked
from shotrelay.config.units import parse_moment, parsed
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import UsageError
from shotrelay.steps.context import Progress

_MOST_NAMED = 10
_BY_SIZE = (
    "this copy is not verified: only its size is known to be that of the source's file. "
    "`shotrelay locate` shows whether another site has a verified copy"
)


def get(
    config_path: Path,
    source: str,
    asked: Asked,
    as_of: str | None,
    site: str | None,
    store: str | None,
    into: Path,
    as_json: bool,
) -> bool:
    if site and store:
        raise UsageError("give either --site or --store")
    moment = parsed("as-of", functools.partial(parse_moment, end=True), as_of)
    got, brought, seen = step.Got(), list[int | None](), set[int | None]()
    with output.progress_bars() as bars:

        def progress(shot: int | None, done: int, total: int) -> None:
            bars(Progress("get" if shot is None else f"get shot {shot}", done, total))

        order = step.Order(source, asked.selection, into, moment, progress)
        for shot, one in _shots(config_path, order, site, store):
            got.copies += one.copies
            got.problems |= one.problems
            got.by_size |= one.by_size
            got.campaigns |= one.campaigns
            seen.add(shot)
            brought += [shot] if one.copies and shot not in brought[-1:] else []

    unproven = [copy.key for copy in got.copies if copy.key in got.by_size]
    if as_json:
        output.show_json(_json(got))
    elif got.copies:
        files, size = text.count(len(got.copies), "file"), sum(copy.size for copy in got.copies)
        shots = [str(shot) for shot in brought if shot is not None]
        which = f" of shot{'s' * (len(shots) > 1)} {', '.join(shots)}"
        if len(shots) > _MOST_NAMED or not shots:
            which = f" of {text.count(len(shots), 'shot')}" if shots else ""
        done = f"Copied {files}{which} to" if unproven else f"Checked {files}{which} in"
        output.show(f"{done} {into}, {text.size(size)}.")
    for key in unproven:
        output.say(f"{text.decode(key)}: {_BY_SIZE}", style="yellow")
    for key, reason in got.problems.items():
        output.say(f"{text.decode(key)}: {reason}", style="red")
    keys = {*(copy.key for copy in got.copies), *got.problems}
    for what in (absent := asked.unmatched(got.campaigns, seen, keys)):
        where = f"The store {store or f'at {site}'} has no" if store or site else "No store has"
        when = f" as of {as_of}" if as_of else ""
        output.say(f"{where} {what} of {source}{when}. `shotrelay locate` shows where a file is.")
    return not (absent or got.problems or unproven)


def _shots(
    config_path: Path, order: step.Order, site: str | None, store: str | None
) -> Iterator[tuple[int | None, step.Got]]:
    if store:
        if not re.fullmatch(r"\w[\w-]*", order.source, re.ASCII):
            raise UsageError(
                f"{order.source} is not a valid source name: give the name of its folder in the "
                "store"
            )
        opened = step.at_path(store)
    else:
        settings = config.load(config_path)
        order = replace(order, layout=settings.source(order.source).keys)
        if not site:
            with open_catalog(settings) as catalog:
                yield from get_nearest(settings, catalog, order)
            return
        opened = step.at_site(settings, site)
    with opened as held:
        yield from step.get(held, order, Cancel())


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
