"""Chooses the hash or checksum that the agent compares each file with when it reads it."""

from collections.abc import Collection, Mapping
from dataclasses import asdict

from shotrelay.agent import values
from shotrelay.agent.operation import Blake3
from shotrelay.agent.values import Entry
from shotrelay.catalog.delivery import hashes
from shotrelay.catalog.delivery.hashes import Hashed
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.models import Evidence, Kind
from shotrelay.codes import Fault
from shotrelay.sources.checksums import Checksum
from shotrelay.steps.context import Context


def entry(file: File, md5: str | None = None, blake3: bytes | None = None) -> Entry:
    """Describes a file for the agent, with the hashes that its bytes must match."""
    checked = file.kind == Kind.FILE and file.size
    return Entry(*file, md5 if checked else None, Blake3(blake3) if blake3 else None)


class Expectations:
    """What each file must match: its revision's hash or, before it has one, a source's checksum."""

    def __init__(
        self, ctx: Context, source: str, files: Collection[File], doubted: Collection[int] = ()
    ) -> None:
        """The files in `doubted` must match the source's checksum, and not their known hash."""
        self._ctx, self._source = ctx, source
        self._files = {file.id: file for file in files}
        with ctx.catalog.transaction() as db:
            self.known = hashes.known(db, self._files.keys() - set(doubted))
        self._first_read: dict[int, bytes] = {}
        self._checksums: dict[int, Checksum | None] = {}
        self.faults: dict[int, Fault] = {}
        """The objects that are no longer as they were listed."""
        unhashed = (file for file in files if file.id not in self.known)
        self._ask([file.id for file in unhashed if file.kind == Kind.FILE and file.size], False)

    def entries(self, ids: Collection[int] | None = None) -> list[Entry]:
        chosen = self._files if ids is None else ids
        return [self._entry(self._files[id]) for id in chosen if id not in self.faults]

    def has_evidence(self, id: int) -> bool:
        return id in self.known or bool(self._checksums.get(id))

    def is_certain(self, id: int) -> bool:
        checksum = self._checksums.get(id)
        return id in self.known or bool(checksum and not checksum.guessed)

    def reconsider(self, mismatched: Collection[int]) -> list[int]:
        """Asks S3 for exact checksums of the files that did not match.

        Returns the files that now have a different checksum to match, and so must be read again.
        """
        before = {id: self._checksums.get(id) for id in mismatched}
        self._ask(mismatched, True)
        again = []
        for id, old in before.items():
            new = self._checksums.get(id)
            if id in self.faults or (old and new and (new.guessed or _agree(old, new))):
                self._checksums[id] = old
            elif id not in self.known:
                again += [id] if old else []
            elif new and not new.guessed and not self.known[id].proof:
                # An earlier release recorded this hash from a download that it did not check.
                del self.known[id]
                again.append(id)
        return again

    def unconfirmed(self, found: Mapping[int, bytes], proofs: Collection[int]) -> list[File]:
        """The files that must be downloaded a second time, and compared with the first download.

        They were uploaded in parts of unknown size, and no guessed size gave their checksum.
        """
        guessed = (id for id, sum in self._checksums.items() if sum and sum.guessed)
        ids = [id for id in guessed if id in found and id not in proofs and id not in self.known]
        self._first_read = {id: found[id] for id in ids}
        return [self._files[id] for id in ids]

    def hashed(self, found: Mapping[int, bytes], proofs: Mapping[int, str]) -> dict[int, Hashed]:
        """The hashes to record, from the agent's hashes and the kinds of checksum that matched."""
        return {
            id: self.known.get(id) or Hashed(digest, Evidence(proofs[id]) if id in proofs else None)
            for id, digest in found.items()
        }

    def _entry(self, file: File) -> Entry:
        if known := self.known.get(file.id):
            md5 = file.token.lower() if known.proof == Evidence.MD5 else None
            return entry(file, md5, known.blake3)
        if digest := self._first_read.get(file.id):
            return entry(file, blake3=digest)
        if not (checksum := self._checksums.get(file.id)):
            return entry(file)
        checked = entry(file, checksum.digest if checksum.kind == Evidence.MD5 else None)
        checked.checksum = values.Checksum(**asdict(checksum))
        return checked

    def _ask(self, ids: Collection[int], thorough: bool) -> None:
        if not (ids and self._ctx.config.source(self._source).in_s3):
            return
        objects = [(file.key, file.token, file.size) for file in map(self._files.__getitem__, ids)]
        bucket = self._ctx.sources.bucket(self._source)
        found = bucket.checksums(objects, self._ctx.cancel, thorough=thorough)
        for id, answer in zip(ids, found, strict=True):
            if isinstance(answer, Fault):
                self.faults[id] = answer
            else:
                self._checksums[id] = answer


def _agree(quick: Checksum, thorough: Checksum) -> bool:
    """Whether the quick checksum was right to assume that all parts are as large as the first."""
    if quick.kind != thorough.kind:
        return False
    return quick.cuts == thorough.cuts or set(thorough.cuts[0][:-1]) == set(quick.cuts[0])
