"""When a shot is complete: by a marker, by having been quiet, or by both."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from shotrelay import text

MOST_FILES = 500_000
TOO_MANY = f"it has over {MOST_FILES:,} files, which can't appear at once: use fewer, larger ones"
HELD = "it looks damaged at the source, which is a problem until a person accepts it"
REWRITE_SETTLE = timedelta(seconds=10)
"""For a shot that changes under its old marker, where no `settle` is set."""


class Sighting(NamedTuple):
    """What a scan saw of a shot that differs from the catalog's."""

    name: bytes
    campaign: str
    number: int | None
    digest: int
    """Of the differences."""
    written_at: datetime | None
    """The newest mtime of its files, the marker aside."""
    marked_at: datetime | None
    newly_marked: bool
    unreadable: bool
    files: int
    known_digest: int | None
    known_changed_at: datetime | None
    in_parts: bool = False
    """A new object came in parts, so its time is only that at which its upload began."""
    dangling: bool = False
    """A link to its data points to nothing."""
    harmed: bool = False
    """One of its changes looks like loss or damage."""
    stripped: bool = False
    """That is the loss of a file."""
    standing: bool = False
    """An earlier scan held it for that."""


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
        """For what no new marker vouches for."""
        return REWRITE_SETTLE if self.settle is None else self.settle

    def judge(self, seen: Sighting, now: datetime) -> Verdict:
        """Damage counts once the shot is complete, since until then its writer may be at work."""
        verdict = self._progress(seen, now)
        # A purge takes the marker too. A watcher would mistake the start of a rewrite for one.
        purged = seen.stripped and not self.watched and not verdict.again_at
        if seen.standing or purged or (seen.harmed and not verdict.waiting):
            return Verdict(verdict.changed_at, HELD, held=True)
        return verdict

    def _progress(self, seen: Sighting, now: datetime) -> Verdict:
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
