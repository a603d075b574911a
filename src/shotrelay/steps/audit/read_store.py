"""The part of an audit that works at the store: it lists all files, and reads some of them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from shotrelay import stores, text
from shotrelay.agent import audit
from shotrelay.agent.audit import (
    AuditList,
    AuditRead,
    AuditShots,
    Damage,
    Expected,
    Listing,
    OfVolume,
    Verdicts,
    Volume,
)
from shotrelay.agent.operation import Blake3
from shotrelay.agent.values import Checksum, ReadRate
from shotrelay.catalog.audit import findings, pending_findings
from shotrelay.catalog.audit.inventory import UNKNOWN, Copy, Held, Inventory, Kept, Shown
from shotrelay.catalog.audit.pending_findings import PendingFinding
from shotrelay.catalog.delivery.replicas import keys_of, record_escaped
from shotrelay.catalog.models.audit import Flaw
from shotrelay.catalog.sites import pauses
from shotrelay.codes import Code, Fault
from shotrelay.errors import CancelledError, ShotrelayError, TemporaryError
from shotrelay.steps.audit import close_copies
from shotrelay.steps.audit.source_checksums import Checksums, SourceChecksums
from shotrelay.steps.context import Context, Progress, log

_VOLUMES_AT_ONCE = 8
_FILES_AT_ONCE = 100_000
_NOTHING = bytes.fromhex("af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262")
"""The BLAKE3 hash of no bytes. Directories have this hash."""
_UNCONFIRMED = Damage(
    "corrupt", "it was damaged before, and the source has not confirmed its hash", None, False, None
)


class SkippedError(ShotrelayError):
    """The site cannot be audited now, for example because it is paused. This is no failure."""


class StoreReader:
    def __init__(self, ctx: Context, inventory: Inventory) -> None:
        self._ctx, self._inventory, self._db = ctx, inventory, inventory.db
        self._audit, self._name = inventory.audit, inventory.site
        self._site = ctx.config.sites[self._name]
        self.in_place = self._site.store_format == "files"
        self._done = self._total = 0
        self._checksums = SourceChecksums(ctx, inventory)
        self.faults: dict[str, Fault] = {}
        """For each source, why some of it couldn't be read."""

    def list_top(self, sources: Iterable[str]) -> set[str]:
        """Lists the top of the store. Returns the sources that have a folder there.

        Every other name is reported as unknown.
        """
        folders, present = {f"{source}/".encode(): source for source in sources}, set()
        for event in self._list(None):
            names = [file[0] for file in event.files]
            present |= {folders[name] for name in names if name in folders}
            unknown = (name for name in names if name not in folders)
            self._add(PendingFinding(None, Flaw.UNKNOWN, name, UNKNOWN) for name in unknown)
        return present

    def compare(self, source: str) -> None:
        """Lists the source's folder, and reads the files and receipts that look wrong there."""
        inventory, listed = self._inventory, 0
        inventory.begin_listing()
        for event in self._list(source):
            inventory.add_listed(source, event.files, event.receipts)
            listed += len(event.files)
            self._ctx.progress(Progress(f"list {source} at {self._name}", listed, None))
        if self.in_place:
            for copies in inventory.compare_files(source, not self._site.store_in_s3):
                self._read(source, [], copies)
            self._compare_superseded(source)
        else:
            inventory.enqueue(inventory.compare_images(source, self._folder))
            self.read_queue(0)
        inventory.enqueue(inventory.receipts_to_check(source))
        for batch in _batches(inventory.queued()):
            self._read(source, batch, [])
        for shots in inventory.shots(source):
            self._add(self._flawed_records(source, shots))
        for found in close_copies.look(
            self._ctx, self._db, source, self._name, full=self._audit.full
        ):
            self._add(PendingFinding(source, Flaw.TOO_OPEN, one.path, one.reason) for one in found)
        pending_findings.forget_repeats(self._db, self._audit)

    def _compare_superseded(self, source: str) -> None:
        if not self._inventory.keeps_any(source):
            return
        for event in self._list(source, superseded=True):
            rows = event.files
            self._inventory.add_superseded(source, ((p, key, size) for p, key, _, size in rows))
        for kept in self._inventory.kept_to_check(source):
            self._read(source, [], [], kept)

    def read_queue(self, size: int) -> None:
        """Reads all queued volumes. `size` is their total, which is only used to show progress."""
        self._done, self._total = 0, size
        for batch in _batches(self._inventory.queued()):
            ids = [replica.id for replica in batch]
            copies, kept = self._inventory.copies_in(ids), self._inventory.kept_in(ids)
            flawed = self._read(batch[0].source, batch, copies, kept)
            if flawed is not None:
                self._inventory.note_examined(ids, set(ids) - flawed)
            self._done += sum(replica.size for replica in batch)
            self._show(0)

    def _read(
        self,
        source: str,
        replicas: Sequence[Held],
        copies: Sequence[Copy],
        kept: Sequence[Kept] = (),
    ) -> set[int] | None:
        """Reads the replicas' receipts, the copies, and the replaced revisions that are `kept`.

        Returns the replicas that have flaws, or None if the store refused.
        """
        if self._name in pauses.paused(self._db):
            raise SkippedError(f"{self._name} is paused")
        self._db.commit()
        checksums = self._checksums.of(source, copies)
        if (result := self._call(source, replicas, copies, kept, checksums)) is None:
            return None
        verdicts = dict(zip((r.id for r in replicas), result.volumes, strict=True))
        damage = self._damage(source, replicas, copies, checksums, result)
        if doubtful := [copy for copy, one in damage.items() if one.code == Code.CHECKSUM]:
            if (again := self._read_exactly(source, replicas, doubtful)) is None:
                return None
            damage = {c: one for c, one in damage.items() if one.code != Code.CHECKSUM} | again
        if self.in_place:
            lost = dict(zip((one.copy for one in kept), result.kept, strict=True))
        else:
            lost = dict(_in_images((one.copy for one in kept), verdicts))
        found = [_suspicion(source, copy, one) for copy, one in damage.items()]
        found += [self._loss(source, c, one) for c, one in lost.items() if one and not one.intact]
        for replica in replicas:
            found += _receipts(replica, verdicts[replica.id])
        pending_findings.forget_receipts(self._db, self._audit, verdicts)
        good = [copy for copy in copies if copy.damaged and copy not in damage]
        withdrawn = pending_findings.with_withdrawn_hash(self._db, self._name, good)
        found += (_suspicion(source, copy, _UNCONFIRMED) for copy in withdrawn)
        if good := [copy for copy in good if copy not in withdrawn]:
            pending_findings.restore(self._db, source, good)
            if self.in_place and not self._site.store_in_s3:
                # A catalog from a backup may not know that a folder has taken the file's name.
                keys = {copy.key for copy in good}
                found_at = {one.key: one.path for one in result.escaped if one.key in keys}
                placed = keys_of(copy.revision_id for copy in good)
                record_escaped(self._db, source, self._name, found_at, placed)
            log.info("%s: %s found good again", self._name, text.count(len(good), "damaged file"))
        self._add(found)
        return {one.replica_id for one in found if one.replica_id}

    def _damage(
        self,
        source: str,
        replicas: Sequence[Held],
        copies: Sequence[Copy],
        checksums: Checksums,
        result: Verdicts,
    ) -> dict[Copy, Damage]:
        """What is wrong with the copies. The others get the proof of their checksums."""
        if self.in_place:
            damage = {copies[index]: found for index, found in result.files}
        else:
            verdicts = dict(zip((r.id for r in replicas), result.volumes, strict=True))
            damage = dict(_in_images(copies, verdicts))
        self._checksums.record_matches(source, [c for c in copies if c not in damage], checksums)
        return damage

    def _read_exactly(
        self, source: str, replicas: Sequence[Held], copies: Sequence[Copy]
    ) -> dict[Copy, Damage] | None:
        """Reads copies again that didn't match a checksum, which may have had the wrong parts."""
        found = self._checksums.of(source, copies, thorough=True)
        exact = {revision: one for revision, one in found.items() if not one.guessed}
        theirs = {copy.replica_id for copy in copies}
        replicas = [replica for replica in replicas if replica.id in theirs]
        if (result := self._call(source, replicas, copies, (), exact)) is None:
            return None
        return self._damage(source, replicas, copies, exact, result)

    def _loss(self, source: str, copy: Copy, damage: Damage) -> PendingFinding:
        found = _suspicion(source, copy, damage)
        if found.flaw == Flaw.UNREADABLE:
            return found
        digest = _expected(copy, {}).blake3.hex()
        reason = (
            f"an older revision ({text.size(copy.size)}, BLAKE3 {digest[:16]}) is lost at "
            f"{self._name}: {found.reason}. shotrelay cannot repair older revisions: restore it "
            "from a backup or from another site's store, or acknowledge this problem"
        )
        return found._replace(flaw=Flaw.SUPERSEDED, reason=reason)

    def _call(
        self,
        source: str,
        replicas: Sequence[Held],
        copies: Sequence[Copy],
        kept: Sequence[Kept],
        checksums: Checksums,
    ) -> Verdicts | None:
        every = (*copies, *(one.copy for one in kept))
        images = set() if self.in_place else {copy.replica_id for copy in every}
        doubted = defaultdict(list)
        for copy in () if self.in_place else copies:
            # A damaged copy may match its manifest, if the revision's hash has been corrected.
            if copy.damaged or copy.revision_id in checksums:
                doubted[copy.replica_id].append(_expected(copy, checksums))
        rate = self._ctx.config.audit.read_rate
        try:
            node = self._ctx.sites.open(self._name)
            return AuditRead(
                self._ctx.store(self._name, node),
                source,
                files=[_expected(copy, checksums) for copy in copies] if self.in_place else [],
                kept=[(_expected(copy, {}), paths) for copy, paths in kept if self.in_place],
                volumes=[_volume(r, r.id in images, doubted[r.id]) for r in replicas],
                read_rate=ReadRate(node.site.spool, "audit.all", rate) if rate else None,
            ).call(node.agent, self._ctx.cancel, lambda at: self._show(at.done))
        except (TemporaryError, CancelledError):
            raise
        except ShotrelayError as error:
            # One bad object must not stop the audit. If the whole store is broken, this raises.
            deque(self._list(None), maxlen=0)
            reason = f"part of the store wasn't audited: {error}"
            self.faults.setdefault(source, Fault(error.code, reason))
            log.warning("%s", error)
            return None

    def _flawed_records(self, source: str, shots: Sequence[Shown]) -> Iterator[PendingFinding]:
        shown = [audit.Shown(*shot) for shot in shots]
        agent, store = self._ctx.sites.open(self._name).agent, self._ctx.store(self._name)
        found = AuditShots(store, source, shown).call(agent, self._ctx.cancel)
        for flaw, indexes in (("missing", found.missing), ("damaged", found.damaged)):
            for index in indexes:
                path = findings.path_of(source, shots[index].folder)
                yield PendingFinding(source, Flaw.RECEIPT, path, f"its shot record is {flaw}")

    def _add(self, found: Iterable[PendingFinding]) -> None:
        pending_findings.add(self._db, self._audit, found)
        self._db.commit()

    def _list(self, source: str | None, superseded: bool = False) -> Iterator[Listing]:
        agent, store = self._ctx.sites.open(self._name).agent, self._ctx.store(self._name)
        return AuditList(store, source, superseded).stream(agent, self._ctx.cancel)

    def _folder(self, campaign: str) -> str:
        return PurePosixPath(stores.location(self._site, "", campaign, "any", b"")).parent.name

    def _show(self, read: int) -> None:
        if self._total:
            done = min(self._done + read, self._total)
            self._ctx.progress(Progress(f"audit {self._name}", done, self._total))


def _batches(replicas: Iterable[Held]) -> Iterator[list[Held]]:
    """Groups the replicas into batches, each of a single source."""
    waiting: dict[str, list[Held]] = {}
    for replica in replicas:
        batch = waiting.setdefault(replica.source, [])
        if batch and replica.files + sum(other.files for other in batch) > _FILES_AT_ONCE:
            yield batch
            batch = waiting[replica.source] = []
        batch.append(replica)
        if len(batch) == _VOLUMES_AT_ONCE:
            yield waiting.pop(replica.source)
    yield from waiting.values()


def _expected(copy: Copy, checksums: Checksums) -> Expected:
    expected = Expected(copy.key, copy.kind, copy.size, Blake3(copy.blake3 or _NOTHING))
    if found := checksums.get(copy.revision_id):
        # Never as a guess, so that the agent reports every mismatch.
        expected.checksum = Checksum(found.kind, found.digest, found.cuts)
    return expected


def _volume(held: Held, image: bool, doubted: Sequence[Expected]) -> Volume:
    return Volume(
        held.volume, held.campaign, held.manifest_hash, held.receipts or [], image, doubted
    )


def _in_images(
    copies: Iterable[Copy], verdicts: dict[int, OfVolume]
) -> Iterator[tuple[Copy, Damage]]:
    own = {
        (replica, key): damage
        for replica, verdict in verdicts.items()
        for key, damage in verdict.image.files
    }
    for copy in copies:
        rest = verdicts[copy.replica_id].image.rest
        if damage := own.get((copy.replica_id, copy.key), rest):
            yield copy, damage


def _suspicion(source: str, copy: Copy, damage: Damage) -> PendingFinding:
    about = (source, Flaw(damage.flaw), copy.key, text.printable(damage.reason))
    ids = (copy.replica_id, copy.revision_id)
    return PendingFinding(*about, *ids, damage.blake3, damage.intact, code=damage.code)


def _receipts(replica: Held, verdict: OfVolume) -> Iterator[PendingFinding]:
    for path, damage in verdict.receipts:
        about = (replica.source, Flaw(damage.flaw), path.encode(), damage.reason)
        yield PendingFinding(*about, replica.id, code=damage.code)
    if not verdict.receipts and not verdict.has_receipt:
        glob = f".shotrelay/receipts/{replica.source}/*.{replica.volume}.*".encode()
        reason = "the receipt is missing"
        yield PendingFinding(replica.source, Flaw.RECEIPT, glob, reason, replica.id, absent=True)
