"""When a shot is complete: by a marker, by a time without changes, or by both."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from shotrelay import text

LIVE_FOR = timedelta(hours=24)
"""A shot that has been complete for longer has no deadline, and is left to the nightly sync."""
MOST_FILES = 500_000
TOO_MANY = f"it has over {MOST_FILES:,} files, too many for one shot: use fewer, larger files"
HELD = "it looks damaged at the source, so it isn't copied until you accept the change"
REWRITE_SETTLE = timedelta(seconds=10)
"""For a shot that changes under its old marker, where no `settle` is set."""


class SeenShot(NamedTuple):
    """What a scan saw of a shot that differs from the catalog's."""

    name: bytes
    campaign: str
    number: int | None
    digest: int
    """A hash of the differences."""
    written_at: datetime | None
    """The newest mtime of its files, not counting the marker."""
    marked_at: datetime | None
    newly_marked: bool
    unreadable: bool
    files: int
    known_digest: int | None
    known_changed_at: datetime | None
    in_parts: bool = False
    """A new object was uploaded in parts, so its time only shows when the upload began."""
    dangling: bool = False
    """A link to its data points to nothing."""
    lacks_a_file: bool = False
    """One of its MDSplus trees doesn't have all three files."""
    looks_damaged: bool = False
    """One of its changes looks like loss or damage."""
    lost_a_file: bool = False
    """That change is the loss of a file."""
    already_held: bool = False
    """An earlier scan already held the shot back for that change."""


class Verdict(NamedTuple):
    changed_at: datetime
    waiting: str | None = None
    completed_at: datetime | None = None
    again_at: datetime | None = None
    """When it will be complete, if nothing more changes."""
    oversized: bool = False
    held: bool = False


@dataclass(frozen=True)
class Completion:
    settle: timedelta | None
    marker: str | None
    listed_at: datetime
    """When the listing began. It shows nothing of what was written later."""
    watched: bool = False
    since: datetime | None = None
    """When a watcher last looked. What is new changed after that, whatever its mtime says."""
    slack: timedelta = timedelta()
    """How much later than its mtime a marker may have been written."""

    @property
    def quiet(self) -> timedelta:
        """How long a shot must stay unchanged if it has no new marker."""
        return REWRITE_SETTLE if self.settle is None else self.settle

    def judge(self, seen: SeenShot, now: datetime) -> Verdict:
        """Damage counts once the shot is complete, since until then it may still be written."""
        verdict = self._progress(seen, now)
        # A purge removes the marker too. To a watcher, the start of a rewrite looks like a purge.
        purged = seen.lost_a_file and not self.watched and not verdict.again_at
        if seen.already_held or purged or (seen.looks_damaged and not verdict.waiting):
            return Verdict(verdict.changed_at, HELD, held=True)
        return verdict

    def _progress(self, seen: SeenShot, now: datetime) -> Verdict:
        times = filter(None, (seen.written_at, seen.marked_at, self.since))
        changed_at = now if seen.in_parts and self.quiet else min(now, max(times, default=now))
        if steady := seen.digest == seen.known_digest:
            changed_at = seen.known_changed_at or changed_at
        if seen.unreadable:
            return Verdict(changed_at, "part of it can't be listed")
        if seen.files > MOST_FILES and seen.name.endswith(b"/"):
            return Verdict(changed_at, TOO_MANY, oversized=True)
        if seen.dangling:
            return Verdict(changed_at, "a file that it links to isn't there yet")
        # In the end, what is there is copied.
        if seen.lacks_a_file and self.listed_at < (end := changed_at + LIVE_FOR):
            return Verdict(changed_at, "one of its trees lacks a file", again_at=end)
        if self.marker:
            if seen.marked_at is None:
                return Verdict(changed_at, f"it has no {self.marker} yet")
            if seen.newly_marked and (seen.written_at or seen.marked_at) <= seen.marked_at:
                if seen.marked_at + self.slack > self.listed_at and not steady:
                    return Verdict(changed_at, "it was marked while it was listed", again_at=now)
                return Verdict(changed_at, completed_at=min(changed_at, seen.marked_at))
        if not self.quiet:
            return Verdict(changed_at, completed_at=changed_at)
        if self.listed_at < (end := changed_at + self.quiet):
            length = text.duration(self.quiet.total_seconds())
            return Verdict(changed_at, f"it hasn't been quiet for {length} yet", again_at=end)
        return Verdict(changed_at, completed_at=end)
