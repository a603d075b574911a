"""A base is what a site has already of a file that is coming: an earlier copy, or a draft."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from shotrelay.agent.values import Bases, Drafts
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import copies_alike, drafts
from shotrelay.catalog.delivery.copies_alike import Copy
from shotrelay.catalog.sites import registry
from shotrelay.config import Config
from shotrelay.steps.deliver.lay_out import stored_entry


def place_of_drafts(db: Connection, config: Config, source: str, site: str) -> Drafts | None:
    """None if the site can't keep drafts. A spool would hide them from the site's other nodes."""
    settings = config.sites[site]
    if not (settings.store and (store_id := registry.store_id(db, site))):
        return None
    if settings.lands_in_store:
        return Drafts(settings.store, store_id, source)
    return None if settings.has_several else Drafts(settings.spool, None, source)


@dataclass
class SiteBases:
    """One site's bases for the files of a volume, by their ids."""

    copies: Mapping[int, list[Copy]]
    drafted: Mapping[int, tuple[bytes, bytes]]
    """The shot's name and the key."""
    place: Drafts | None

    def __contains__(self, id: int) -> bool:
        return id in self.copies or id in self.drafted

    def twin(self, id: int, blake3: bytes) -> Copy | None:
        """The copy that has exactly these bytes."""
        return next((c for c in self.copies.get(id, ()) if c.stored.blake3 == blake3), None)

    def of(self, hashes: Mapping[int, bytes]) -> Bases:
        """One base for each of these files. Pack and publish must come to the same choice."""
        copies, linkable, drafted = [], [], []
        for id in filter(self.__contains__, hashes):
            twin = self.twin(id, hashes[id])
            if id in self.drafted and not twin:
                drafted.append((id, *self.drafted[id]))
                continue
            copy = twin or self.copies[id][0]
            copies.append(stored_entry(copy.file._replace(id=id), copy.stored))
            linkable += [id] * (copy.is_same_file or copy.stored.superseded)
        return Bases(copies, linkable, drafted, self.place if drafted else None)


def at(
    db: Connection, config: Config, source: str, site: str, files: Collection[tuple[int, bytes]]
) -> SiteBases:
    """`files` are ids with their keys."""
    copies = copies_alike.find(db, source, site, [id for id, _ in files])
    place = config.source(source).live and place_of_drafts(db, config, source, site)
    shots = drafts.at(db, source, site, [key for _, key in files]) if place else {}
    drafted = {id: (shots[key], key) for id, key in files if key in shots}
    return SiteBases(copies, drafted, place or None)
