"""While an audit reads an upload in parts, it also checks a hash that has no proof yet."""

from collections.abc import Mapping, Sequence

from shotrelay.catalog.audit.inventory import Copy, Inventory
from shotrelay.catalog.delivery import hashes
from shotrelay.catalog.delivery.hashes import Hashed
from shotrelay.catalog.models import Evidence
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.sources.checksums import Checksum
from shotrelay.steps.context import Context, log

Checksums = Mapping[int, Checksum]
"""By revision."""


class SourceChecksums:
    def __init__(self, ctx: Context, inventory: Inventory) -> None:
        self._ctx, self._inventory = ctx, inventory
        sources = ctx.config.sources.items()
        self._askable = {name for name, source in sources if source.in_s3 and source.check_etag}

    def of(self, source: str, copies: Sequence[Copy], *, thorough: bool = False) -> Checksums:
        """The checksums of those copies that need one. Unless `thorough`, they may be wrong."""
        if source not in self._askable or not (files := self._inventory.unchecked(copies)):
            return {}
        objects = [(file.key, file.token, file.size) for file in files]
        try:
            bucket = self._ctx.sources.bucket(source)
            found = bucket.checksums(objects, self._ctx.cancel, thorough=thorough)
        except CancelledError:
            raise
        except ShotrelayError as error:
            # A store must be audited even when its source is down, or gone for good.
            self._askable.remove(source)
            log.warning("A later audit will compare %s with its checksums: %s", source, error)
            return {}
        pairs = zip(files, found, strict=True)
        return {file.id: one for file, one in pairs if isinstance(one, Checksum)}

    def record_matches(self, source: str, good: Sequence[Copy], checksums: Checksums) -> None:
        if proved := {
            copy.revision_id: Hashed(copy.blake3, Evidence(checksum.kind))
            for copy in good
            if (checksum := checksums.get(copy.revision_id))
        }:
            hashes.prove(self._inventory.db, source, proved)
            self._inventory.db.commit()
