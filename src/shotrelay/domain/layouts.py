"""How a source's keys give campaign, shot and diagnostic.

Every key has a place: one that fits no pattern has no shot, and perhaps no campaign.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from shotrelay import text

NO_CAMPAIGN = ""
GROUPS = ("campaign", "shot", "diagnostic")
TREE_FILES = (b".characteristics", b".datafile", b".tree")


class Place(NamedTuple):
    campaign: str = NO_CAMPAIGN
    shot: int | None = None
    diagnostic: str | None = None


class Layout:
    """The base class is the layout `plain`, whose keys have no campaign, shot or diagnostic."""

    has_campaigns = False
    has_folders = False
    """Each shot is the exact set of files below one folder."""
    can_be_watched = False
    has_shots_anywhere = False
    """Any folder may have files of shots, beside further folders."""
    named_shots: tuple[re.Pattern[bytes], ...] = ()
    """The keys whose file name gives the shot, and which may have been scanned without one."""
    splits_shots_by_diagnostic = False
    """Some diagnostics are only part of a shot's folder."""

    @property
    def has_whole_shots(self) -> bool:
        return self.has_folders or self.has_shots_anywhere

    def place(self, key: bytes) -> Place:
        return Place()

    def tree(self, key: bytes) -> bytes | None:
        """For one of the three files of an MDSplus tree, their keys without the extension."""
        return None

    def trees(self, keys: Iterable[bytes]) -> list[bytes]:
        """The keys of all files of the trees that these keys belong to."""
        stems = set(filter(None, map(self.tree, keys)))
        return [stem + extension for stem in stems for extension in TREE_FILES]

    def folder(self, key: bytes) -> bytes | None:
        """The folder of the key's shot, ending in `/`. Shot folders never nest."""
        return None

    def target(self, link: bytes) -> bytes | None:
        """The key outside its shot's folder that has the data, if this key is a symlink."""
        return None

    def owner(self, target: bytes) -> bytes | None:
        """The folder of the shot that may link to this key."""
        return None

    def campaign_of(self, folder: bytes) -> str:
        """The campaign of every key below this top-level folder, if its name shows one."""
        return NO_CAMPAIGN

    def campaigns_named(self, names: frozenset[str] | None) -> frozenset[str] | None:
        """People also name a campaign by its folder, like `2009-13th`."""
        return names and frozenset(
            self.campaign_of(text.encode(name.rstrip("/"))) or name for name in names
        )

    def may_hold(self, folder: bytes, campaigns: Collection[str]) -> bool:
        """Whether keys of these campaigns can lie below this top-level folder."""
        return self.has_campaigns

    def tops_of(
        self, campaigns: Collection[str] | None, tops: Callable[[], Iterable[bytes]]
    ) -> list[bytes] | None:
        """The top-level folders to list for these campaigns. None for the whole source."""
        if campaigns is None or NO_CAMPAIGN in campaigns:
            return None
        return [top for top in tops() if self.may_hold(top, campaigns)]

    def is_leaf(self, folder: bytes) -> bool:
        """Whether it holds a few shots at most. A watcher passes through the folders above."""
        return self.folder(folder) is not None


class Lhd(Layout):
    """`2025-26th/Bolometer/948600-948699/Bolometer-948609-1.zip`. The campaign is the cycle."""

    has_campaigns = can_be_watched = True

    _CYCLE = re.compile(rb"\d{4}[-_](\d{1,4})(?:st|nd|rd|th)")
    # Diagnostics end in digits and hold dashes, so both forms are anchored on the right.
    _DASHED = re.compile(rb"(.+)-(\d{1,18})-\d+\.[^/]+", re.DOTALL)
    _PADDED = re.compile(rb"(.+)(\d{6})-\d{3}\.[^/]+", re.DOTALL)

    def place(self, key: bytes) -> Place:
        folder, _, file = key.rpartition(b"/")
        campaign, diagnostic = self._of_folder(folder)
        if not (name := self._DASHED.fullmatch(file) or self._PADDED.fullmatch(file)):
            return Place(campaign, None, diagnostic)
        return Place(campaign, int(name[2]), _label(name[1]) if diagnostic is None else diagnostic)

    @staticmethod
    @functools.lru_cache(256)
    def _of_folder(folder: bytes) -> tuple[str, str | None]:
        """A scan asks this for millions of keys, which come folder by folder."""
        top, *below = folder.split(b"/", 2)
        campaign = Lhd().campaign_of(top)
        return campaign, _label(below[0]) if campaign and below else None

    def campaign_of(self, folder: bytes) -> str:
        cycle = self._CYCLE.fullmatch(folder)
        return str(int(cycle[1])) if cycle else NO_CAMPAIGN

    def may_hold(self, folder: bytes, campaigns: Collection[str]) -> bool:
        return self.campaign_of(folder) in campaigns

    def is_leaf(self, folder: bytes) -> bool:
        return folder.count(b"/") >= 3


class Imas(Layout):
    """`iter/3/134173/106/equilibrium.h5`: database, version, pulse, run and IDS.

    With MDSplus, `iter/3/134173/106/ids_001.tree` is a link to `iter/3/0/ids_1341730106.tree`,
    whose folder is the run's number divided by 10,000. Older databases have only those files, and
    the netCDF back end writes one file for each entry, like `101154_0.nc`.
    """

    has_campaigns = has_folders = can_be_watched = splits_shots_by_diagnostic = True

    _PULSE = rb"(?:[^/]*/)*?\d{1,2}(?:\.\d+)*/(\d{1,18})/"
    _ABOVE_RUN = re.compile(_PULSE)
    _RUN = re.compile(_PULSE + rb"\d+/")
    _LINK = re.compile(_PULSE + rb"(\d{1,5})/ids_001(\.\w+)")
    _TARGET = re.compile(_PULSE + rb"ids_(?P<shot>\d{1,14})(\d{4})\.\w+")
    named_shots = (_TARGET, re.compile(rb"(?:[^/]*/)*(?P<shot>\d{1,18})_\d+\.nc"))

    def place(self, key: bytes) -> Place:
        if not (run := self._RUN.match(key)):
            pulse = self._ABOVE_RUN.match(key)
            named = next(filter(None, (form.fullmatch(key) for form in self.named_shots)), None)
            database = self._database(pulse[0].split(b"/")[:-3]) if pulse else NO_CAMPAIGN
            return Place(database, int(named["shot"]) if named else None)
        name = key[run.end() :]
        is_ids = name.endswith(b".h5") and name != b"master.h5"
        database = self._database(run[0].split(b"/")[:-4])
        return Place(database, int(run[1]), _label(name[:-3]) if is_ids else None)

    def _database(self, above_version: list[bytes]) -> str:
        return _label(above_version[-1]) if above_version else NO_CAMPAIGN

    def folder(self, key: bytes) -> bytes | None:
        run = self._RUN.match(key)
        return run[0] if run else None

    def tree(self, key: bytes) -> bytes | None:
        is_flat = key.endswith(TREE_FILES) and self._TARGET.fullmatch(key)
        return key.rpartition(b".")[0] if is_flat else None

    def target(self, link: bytes) -> bytes | None:
        if not (found := self._LINK.fullmatch(link)):
            return None
        high, low = divmod(int(found[2]), 10_000)
        return b"%s%d/ids_%s%04d%s" % (link[: found.start(1)], high, found[1], low, found[3])

    def owner(self, target: bytes) -> bytes | None:
        if not (found := self._TARGET.fullmatch(target)):
            return None
        run = int(found[1]) * 10_000 + int(found[3])
        return b"%s%s/%d/" % (target[: found.start(1)], found[2], run)

    def is_leaf(self, folder: bytes) -> bool:
        return self._ABOVE_RUN.match(folder) is not None


class Mdsplus(Layout):
    """`archives/10/80/32/cmod/cmod_1080326005.tree`. The tree is the diagnostic."""

    can_be_watched = has_shots_anywhere = True

    _ANY = re.compile(
        rb"(?:[^/]*/)*(?P<diagnostic>[\w$-]+)_(?:(?P<shot>\d{1,18})|model)"
        rb"\.(?:tree|datafile|characteristics)"
    )
    named_shots = (_ANY,)

    def place(self, key: bytes) -> Place:
        if not (found := self._ANY.fullmatch(key)):
            return Place()
        shot = found["shot"]
        return Place(NO_CAMPAIGN, int(shot) if shot else None, _label(found["diagnostic"]))

    def tree(self, key: bytes) -> bytes | None:
        return key.rpartition(b".")[0] if self._ANY.fullmatch(key) else None


class Zarr(Layout):
    """`level2/shots/30421.zarr/summary/ip/c/0`. The diagnostic is the top-level group."""

    has_folders = can_be_watched = splits_shots_by_diagnostic = True

    _STORE = re.compile(rb"(?:[^/]*/)*?([^/]*)\.zarr/")
    _NUMBER = re.compile(rb"(?<!\d)\d{1,18}(?!\d)")

    def place(self, key: bytes) -> Place:
        if not (store := self._STORE.match(key)):
            return Place()
        group, slash, _ = key[store.end() :].partition(b"/")
        number = max(self._NUMBER.findall(store[1]), key=len, default=None)
        return Place(NO_CAMPAIGN, number and int(number), _label(group) if slash else None)

    def folder(self, key: bytes) -> bytes | None:
        store = self._STORE.match(key)
        return store[0] if store else None


class Pattern(Layout):
    """A regular expression with named groups. One that ends in `/` matches a shot's folder."""

    def __init__(self, pattern: str) -> None:
        """Raises a ValueError that says how to fix the pattern."""
        example = r"write it in single quotes, like '(?P<campaign>[^/]+)/E(?P<shot>\d+)/'"
        try:
            self._regex = re.compile(pattern, re.DOTALL)
        except (re.error, OverflowError) as error:
            raise ValueError(f"it is not a valid regular expression ({error}): {example}") from None
        groups = self._regex.groupindex
        for name in sorted(groups.keys() - set(GROUPS)):
            raise ValueError(f"the group {name} is unknown; {text.suggestion(name, GROUPS)}")
        if not groups:
            raise ValueError(f"it has no named group: {example}")
        self.has_campaigns = "campaign" in groups
        self.has_folders = self.can_be_watched = pattern.endswith("/")

    def _match(self, key: bytes) -> re.Match[str] | None:
        name = text.decode(key)
        if not self.has_folders:
            return self._regex.search(name)
        ends = (slash.end() for slash in re.finditer("/", name))
        return next(filter(None, (self._regex.search(name, 0, end) for end in ends)), None)

    def place(self, key: bytes) -> Place:
        found = match.groupdict() if (match := self._match(key)) else {}
        campaign, shot, diagnostic = (_label(text.encode(found.get(g) or "")) for g in GROUPS)
        digits = re.search(r"(?<![0-9])[0-9]{1,18}(?![0-9])", shot)
        if re.fullmatch("[0-9]{1,18}", campaign):
            campaign = str(int(campaign))
        return Place(campaign, int(digits[0]) if digits else None, diagnostic or None)

    def folder(self, key: bytes) -> bytes | None:
        match = self._match(key) if self.has_folders else None
        return text.encode(match.string[: match.endpos]) if match else None


def _label(name: bytes) -> str:
    # The catalog's text columns take neither NUL nor broken UTF-8.
    return name.decode(errors="replace").replace("\0", "\ufffd")


LAYOUTS: dict[str, Layout] = {
    "lhd": Lhd(),
    "imas": Imas(),
    "mdsplus": Mdsplus(),
    "zarr": Zarr(),
    "plain": Layout(),
}


def campaign_order(campaign: str) -> tuple[bool, int, str]:
    """A sort key: numbers by value, then names."""
    numeric = campaign.isascii() and campaign.isdigit()
    return (not numeric, int(campaign) if numeric else 0, campaign)


def folders_above(key: bytes) -> Iterator[bytes]:
    """From the top down, each ending in `/`. A directory's own key is the last."""
    end = 0
    while end := key.find(b"/", end) + 1:
        yield key[:end]
