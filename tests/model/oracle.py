"""What the test knows from its own moves. It shares no code with shotrelay."""

from collections import defaultdict
from typing import NamedTuple

from tests.model import formats
from tests.model.layouts import collide, folders_of
from tests.model.trees import is_open


class Version(NamedTuple):
    key: str
    data: bytes

    def __str__(self):
        return f"{self.key} ({len(self.data)} bytes, {formats.blake3(self.data)[:8]})"


class Backfill(NamedTuple):
    site: str
    shot: int | None
    """None is the whole of the old campaign."""


class Accident(NamedTuple):
    """It befell a verified file at the source, and nobody has accepted it."""

    good: Version
    places: frozenset
    """The site and path of each copy that was verified then."""


def _above(keys):
    return {folder for key in keys for folder in ("", *folders_of(key))}


class Oracle:
    def __init__(self, layout, sites):
        self.layout, self.sites = layout, sites
        self.by_hash: dict[tuple[str, str], Version] = {}
        """Every version that the source has had, by key and hash."""
        self.by_data = defaultdict(set)
        """The same by their bytes, and by what the test has made of their copies' bytes."""
        self.backfills: set[Backfill] = set()
        self.stored_backfills: set[Backfill] = set()
        """Those that every store was told of."""
        self.scanned = False
        """Whether a sync has run since the source or the catalog last changed."""

        self.unread_damage = {site: set() for site in sites}
        """Each path and version that the test has destroyed, until an audit has read the store."""
        self.unnoticed_away = set()
        """The sites whose stores were unmounted, until a sync has run."""
        self.unrebuilt = set()
        """The sites whose stores may refuse the catalog, which was restored or lost."""
        self.spoiled_records = False
        """Whether a rebuild may lack a receipt or a shot's record."""

        self.kept: set[Version] = set()
        """All that was ever verified, less what has lost its last copy to a move."""
        self.settled: dict[str, Accident] = {}
        """What an accident would now put at risk, for each file that is verified as it is."""
        self.accidents: dict[str, Accident] = {}
        self.rewritten = set()
        """The folders of whole shots that were changed on purpose since the last complete sync."""

        self.ever_allowed = defaultdict(frozenset)
        """For each version, all rights that the source gave while it had that version."""
        self.lately_allowed = {site: defaultdict(frozenset) for site in sites}
        """For each key, all rights that the source has given since a sync last reached the site."""
        self.once_closed = set()
        self.once_all_closed = set()
        """The folders that once had only closed files. What has left them closes with those."""
        self.foreign = {site: set() for site in sites}
        """Versions that the test has put into a store, until they are verified there."""
        self.evicted = {site: set() for site in sites}
        """The keys that a person has removed, and has not asked for again."""

    def wants(self, site, key):
        return self.layout.campaign(key) == self.layout.wanted or any(
            rule.site == site and rule.shot in (None, self.layout.shot(key))
            for rule in self.backfills
        )

    def known_keys(self):
        return {key for key, _ in self.by_hash}

    def note_source(self, tree):
        """After any move that changed the source."""
        self.scanned = False
        self.once_closed |= {path for path, mode in tree.modes.items() if not is_open(mode)}
        opened = (key for key in tree.items if self.was_always_open(key))
        self.once_all_closed |= _above(tree.items) - _above(opened)
        for key, item in tree.items.items():
            version = Version(key, item.data)
            self.by_hash[key, formats.blake3(item.data)] = version
            self.by_data[item.data].add(version)
            self.ever_allowed[version] |= item.rights
            for site in self.sites:
                self.lately_allowed[site][key] |= item.rights

    def note_change(self, key, source):
        """Somebody has changed this file on purpose."""
        self.settled.pop(key, None)
        self.accidents = {
            other: accident
            for other, accident in self.accidents.items()
            if other != key and not collide(other, key)
        }
        self.note_rewrite(key, source)

    def note_rewrite(self, key, source):
        """A shot that changes in any other way may also drop files."""
        if folder := self.layout.folder(key):
            self.rewritten.add(folder)
            for lost in [other for other in self.accidents if other not in source.files]:
                if lost.startswith(folder):
                    del self.accidents[lost]

    def note_accident(self, key, source):
        """The file has rotted, been emptied or gone."""
        if at_risk := self.settled.pop(key, None):
            self.accidents[key] = at_risk
        if key not in source.files and self.layout.folder(key) in self.rewritten:
            self.accidents.pop(key, None)

    def accept_accidents(self):
        self.rewritten |= set(filter(None, map(self.layout.folder, self.accidents)))
        self.accidents.clear()

    def note_closing(self, site, tree):
        """A sync has had its chance to close the site's copies."""
        self.lately_allowed[site] |= {key: item.rights for key, item in tree.items.items()}

    def allowed(self, site, version):
        """Whoever may read the bytes under one name may read them under another."""
        each = {version, *self.twins(version.data)}
        rights = (self.ever_allowed[v] & self.lately_allowed[site][v.key] for v in each)
        return frozenset().union(*rights)

    def twins(self, data):
        """The versions with these bytes, which come from moves and links."""
        return {v for v in self.by_data.get(data, ()) if data and v.data == data}

    def may_list(self, site, key):
        """A folder that the source has opened shows all its names, those of older files too."""
        folder = key[: key.rfind("/") + 1]
        below = (r for other, r in self.lately_allowed[site].items() if other.startswith(folder))
        return {(user, "list") for rights in below for user, right in rights if right == "read"}

    def closes_with_its_folder(self, key, source):
        """If it has come back, it opens only with the next sync."""
        away = key not in source.files or not self.scanned
        return away and not self.once_all_closed.isdisjoint(_above([key]))

    def was_always_open(self, key):
        paths = {"", key.rstrip("/"), *folders_of(key)}
        return self.once_closed.isdisjoint(paths)

    def copies(self, tree):
        """The path and version of each sound copy in a store."""
        found = set()
        images = (item.data for item in tree.items.values() if formats.is_image(item.data))
        borrowed = {entry for image in images for entry in formats.borrowed(image)}
        for path, item in tree.items.items():
            if formats.is_image(item.data):
                held = [Version(*entry) for entry in formats.unpacked(item.data)]
                held += [
                    twin
                    for _, data in held
                    for twin in self.twins(data)
                    if (twin.key, formats.blake3(data), path.rpartition("/")[2]) in borrowed
                ]
            else:
                known = self.by_data.get(item.data, ())
                held = (v for v in known if v.data == item.data and formats.stands_for(path, v.key))
            found |= {(path, v) for v in held if v in self.by_data.get(v.data, ())}
        return found
