"""A few real files of a source, for `doctor`."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice

from shotrelay import text
from shotrelay.cancel import Cancel
from shotrelay.config import Source
from shotrelay.domain.layouts import LAYOUTS, NO_CAMPAIGN, Place
from shotrelay.errors import ShotrelayError
from shotrelay.sources import SourceReader
from shotrelay.sources.interface import Listed

_FILES = 1000
_BATCHES = 20
_SHOWN = 3


def take(archive: SourceReader, source: Source, cancel: Cancel) -> list[Listed]:
    """The first files with data that a sync would copy."""
    folders = source.keys.tops_of(source.campaigns, lambda: archive.folders(cancel))
    files, unreadable = list[Listed](), []
    with closing(archive.listing(folders, cancel)) as batches:
        for batch in islice(batches, _BATCHES):
            unreadable += [one for one in batch.unreadable if not source.excludes(one[0])]
            files += [file for file in batch.files if _is_copied(source, file)]
            if len(files) >= _FILES:
                break
    if unreadable and not files:
        key, reason = unreadable[0]
        raise ShotrelayError(f"{source.url}/{text.printable(key)}: {reason}")
    return sorted(files)


def _is_copied(source: Source, file: Listed) -> bool:
    key, kind, size, *_ = file
    wanted = source.campaigns is None or source.keys.place(key).campaign in source.campaigns
    return (
        wanted and kind == "file" and size > 0 and not (source.excludes(key) or key.endswith(b"/"))
    )


def describe(source: Source, files: Sequence[Listed]) -> str:
    """Says how the layout reads some of the keys."""
    if not files:
        return f"{source.url} can be listed, but its first keys include no file to copy"
    keys = [file[0] for file in files]
    in_shots = [key for key in keys if source.keys.place(key).shot is not None] or keys
    shown = in_shots[:: -(-len(in_shots) // _SHOWN)]
    readings = (f"{text.printable(key)} as {_reading(source.keys.place(key))}" for key in shown)
    said = f"{source.url} can be listed. The layout {source.layout} reads {'; '.join(readings)}"

    def shots_by(name: str) -> int:
        layout = LAYOUTS.get(name, source.keys)
        return len({layout.place(key)[1:] for key in keys} - {Place()[1:]})

    best = max([source.layout, *LAYOUTS], key=shots_by)
    return said if best == source.layout else f"{said}. The layout {best} may fit better"


def _reading(place: Place) -> str:
    parts = (
        f"{name} {text.printable(str(value))}"
        for name, value in place._asdict().items()
        if value not in (None, NO_CAMPAIGN)
    )
    return ", ".join([*parts, *["no shot"] * (place.shot is None)])
