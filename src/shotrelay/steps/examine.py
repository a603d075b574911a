"""An audit's work at the store: it lists everything, and reads what it is asked to."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from shotrelay import stores, text
from shotrelay.catalog import findings, pauses, suspicions
from shotrelay.catalog.inventory import UNKNOWN, Copy, Held, Inventory, Shown
from shotrelay.catalog.models.audit import Flaw
from shotrelay.catalog.suspicions import Suspicion
from shotrelay.codes import Fault
from shotrelay.errors import CancelledError, PassingError, ShotrelayError
from shotrelay.sites.agent import Message, from_wire, to_wire
from shotrelay.steps.context import Context, Progress, log

_VOLUMES_AT_ONCE = 8
_FILES_AT_ONCE = 100_000
_NOTHING = "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"
"""The hash of no bytes, which is a directory's."""


class SkippedError(ShotrelayError):
    """The site is not to be audited now, and that is no fault."""


class Examiner:
    def __init__(self, ctx: Context, inventory: Inventory) -> None:
        self._ctx, self._inventory, self._db = ctx, inventory, inventory.db
        self._audit, self._name = inventory.audit, inventory.site
        self._site = ctx.config.sites[self._name]
        self.in_place = self._site.store_format == "files"
        self._done = self._total = 0
        self.faults: dict[str, Fault] = {}
        """For each source, why some of it couldn't be read."""

    def list_top(self, sources: Iterable[str]) -> set[str]:
        """Returns the sources that have a folder. Whatever else is there is unknown."""
        folders, present = {f"{source}/".encode(): source for source in sources}, set()
        for event in self._list(None):
            names = [from_wire(file[0]) for file in event["files"]]
            present |= {folders[name] for name in names if name in folders}
            unknown = (name for name in names if name not in folders)
            self._add(Suspicion(None, Flaw.UNKNOWN, name, UNKNOWN) for name in unknown)
        return present

    def compare(self, source: str) -> None:
        """Lists the source's folder, and reads only what is in doubt after that."""
        inventory, listed = self._inventory, 0
        inventory.begin_listing()
        for event in self._list(source):
            rows = (
                (from_wire(path), None if key is None else from_wire(key), kind, size)
                for path, key, kind, size in event["files"]
            )
            inventory.add_listed(source, rows, event["receipts"])
            listed += len(event["files"])
            self._ctx.progress(Progress(f"list {source} at {self._name}", listed, None))
        if self.in_place:
            for copies in inventory.compare_files(source, not self._site.store_in_s3):
                self._read(source, [], copies)
        else:
            inventory.enqueue(inventory.compare_images(source, self._folder))
            self.read_queue(0)
        inventory.enqueue(inventory.doubtful_receipts(source))
        for batch in _batches(inventory.queued()):
            self._read(source, batch, [])
        for shots in inventory.shots(source):
            self._add(self._flawed_records(source, shots))

    def read_queue(self, size: int) -> None:
        """`size` is for the progress that it shows."""
        self._done, self._total = 0, size
        for batch in _batches(self._inventory.queued()):
            ids = [replica.id for replica in batch]
            flawed = self._read(batch[0].source, batch, self._inventory.copies_in(ids))
            if flawed is not None:
                self._inventory.note_examined(ids, set(ids) - flawed)
            self._done += sum(replica.size for replica in batch)
            self._show({"bytes": 0})

    def _read(
        self, source: str, replicas: Sequence[Held], copies: Sequence[Copy]
    ) -> set[int] | None:
        """Reads the replicas' receipts and the copies.

        Returns the replicas that have flaws, or None if the store refused.
        """
        if self._name in pauses.paused(self._db):
            raise SkippedError(f"{self._name} is paused")
        self._db.commit()
        if (result := self._call(source, replicas, copies)) is None:
            return None
        verdicts = dict(zip((r.id for r in replicas), result["volumes"], strict=True))
        if self.in_place:
            damage = {copies[index]: found for index, found in result["files"]}
        else:
            damage = dict(_in_images(copies, verdicts))
        found = [_suspicion(source, copy, one) for copy, one in damage.items()]
        for replica in replicas:
            found += _receipts(replica, verdicts[replica.id])
        suspicions.forget_receipts(self._db, self._audit, verdicts)
        if good := [copy for copy in copies if copy.damaged and copy not in damage]:
            suspicions.restore(self._db, source, good)
            log.info("%s: %s found good again", self._name, text.count(len(good), "damaged file"))
        self._add(found)
        return {one.replica_id for one in found if one.replica_id}

    def _call(
        self, source: str, replicas: Sequence[Held], copies: Sequence[Copy]
    ) -> Message | None:
        images = set() if self.in_place else {copy.replica_id for copy in copies}
        rate = self._ctx.config.audit.read_rate
        try:
            node = self._ctx.sites.open(self._name)
            return node.agent.call(
                "audit_read",
                self._ctx.cancel,
                self._show,
                store=self._ctx.store(self._name, node),
                source=source,
                files=list(map(_expected, copies)) if self.in_place else [],
                volumes=[_volume(replica, replica.id in images) for replica in replicas],
                read_rate=rate and {"spool": node.site.spool, "name": "audit.all", "bps": rate},
            )
        except (PassingError, CancelledError):
            raise
        except ShotrelayError as error:
            # One object must not cost the rest. If the whole store is at fault, this fails too.
            deque(self._list(None), maxlen=0)
            reason = f"part of the store wasn't audited: {error}"
            self.faults.setdefault(source, Fault(error.code, reason))
            log.warning("%s", error)
            return None

    def _flawed_records(self, source: str, shots: Sequence[Shown]) -> Iterator[Suspicion]:
        shown = [shot._asdict() | {"folder": to_wire(shot.folder)} for shot in shots]
        agent, store = self._ctx.sites.open(self._name).agent, self._ctx.store(self._name)
        found = agent.call("audit_shots", self._ctx.cancel, store=store, source=source, shots=shown)
        for flaw, indexes in found.items():
            for index in indexes:
                path = findings.path_of(source, shots[index].folder)
                yield Suspicion(source, Flaw.RECEIPT, path, f"its shot record is {flaw}")

    def _add(self, found: Iterable[Suspicion]) -> None:
        suspicions.add(self._db, self._audit, found)
        self._db.commit()

    def _list(self, source: str | None) -> Iterator[Message]:
        agent, store = self._ctx.sites.open(self._name).agent, self._ctx.store(self._name)
        return agent.stream("audit_list", self._ctx.cancel, store=store, source=source)

    def _folder(self, campaign: str) -> str:
        return PurePosixPath(stores.location(self._site, "", campaign, "any", b"")).parent.name

    def _show(self, event: Message) -> None:
        if self._total:
            done = min(self._done + event["bytes"], self._total)
            self._ctx.progress(Progress(f"audit {self._name}", done, self._total))


def _batches(replicas: Iterable[Held]) -> Iterator[list[Held]]:
    """Each of one source."""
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


def _expected(copy: Copy) -> Message:
    digest = copy.blake3.hex() if copy.blake3 else _NOTHING
    return {"key": to_wire(copy.key), "kind": copy.kind, "size": copy.size, "blake3": digest}


def _volume(replica: Held, image: bool) -> Message:
    return {
        "name": replica.volume,
        "campaign": replica.campaign,
        "manifest_hash": replica.manifest_hash,
        "receipts": replica.receipts or [],
        "image": image,
    }


def _in_images(copies: Iterable[Copy], verdicts: dict[int, Any]) -> Iterator[tuple[Copy, Message]]:
    own = {
        (replica, from_wire(key)): damage
        for replica, verdict in verdicts.items()
        for key, damage in verdict["image"]["files"]
    }
    for copy in copies:
        rest = verdicts[copy.replica_id]["image"]["rest"]
        if damage := own.get((copy.replica_id, copy.key), rest):
            yield copy, damage


def _suspicion(source: str, copy: Copy, damage: Message) -> Suspicion:
    digest = damage["blake3"] and bytes.fromhex(damage["blake3"])
    about = (source, Flaw(damage["flaw"]), copy.key, text.printable(damage["reason"]))
    return Suspicion(*about, copy.replica_id, copy.revision_id, digest, damage["intact"])


def _receipts(replica: Held, verdict: Message) -> Iterator[Suspicion]:
    for path, damage in verdict["receipts"]:
        yield Suspicion(replica.source, Flaw.RECEIPT, path.encode(), damage["reason"], replica.id)
    if not verdict["receipts"] and not verdict["has_receipt"]:
        glob = f".shotrelay/receipts/{replica.source}/*.{replica.volume}.*".encode()
        reason = "the receipt is missing"
        yield Suspicion(replica.source, Flaw.RECEIPT, glob, reason, replica.id, absent=True)
