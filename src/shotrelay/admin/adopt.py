"""adopt: takes copies that reached a store by other means into the catalog."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shotrelay.agent import values
from shotrelay.agent.node import Inspect
from shotrelay.agent.source import Hash
from shotrelay.agent.store import Adopt
from shotrelay.agent.values import faults
from shotrelay.catalog.delivery import hashes, volumes
from shotrelay.catalog.delivery.hashes import Hashed
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.models import Evidence, Kind, Work
from shotrelay.catalog.plan import plans
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.problems import unproven
from shotrelay.catalog.recovery import adoptions
from shotrelay.catalog.totals import coverage
from shotrelay.domain.layouts import NO_CAMPAIGN
from shotrelay.domain.selection import Selection
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.sources.directory import Directory
from shotrelay.steps.audit.amend_receipts import amend_receipts
from shotrelay.steps.audit.close_copies import close_all, open_folders
from shotrelay.steps.context import Context, Progress
from shotrelay.steps.deliver.checksums import Expectations, entry
from shotrelay.steps.deliver.reveal import escaped_paths
from shotrelay.steps.scan.scan import scan
from shotrelay.steps.sites.check_ownership import outdate_backups, record_sequence
from shotrelay.steps.sites.check_site import prepare

_MOST_FILES = 20_000
_PLAIN = re.compile(rb"(?:(?:\A|/)[\w+=-][\w+=. -]{0,254})+")
"""A key that matches needs no escaping, so it is also its path in the store."""


@dataclass
class Adoption:
    files: int = 0
    size: int = 0
    evidence: Counter[Evidence] = field(default_factory=Counter)
    mismatched: dict[bytes, str] = field(default_factory=dict)
    """Each key, and how its copy differs."""
    absent: int = 0
    to_fetch: int = 0
    """How many copies matched only by size, and will be fetched by the next sync."""


def adopt(
    ctx: Context,
    source: str,
    site: str,
    selection: Selection,
    *,
    dry_run: bool,
    fetch_unproven: bool = False,
) -> Adoption:
    """Adopt the selected copies at the site. A run that is stopped loses at most one batch."""
    settings = ctx.config.site(site)
    if not settings.store or settings.store_in_s3 or settings.store_format != "files":
        raise UsageError(
            f"can't adopt at {site}: its store must be a directory of plain files. "
            f"Check sites.{site}.store and store_format"
        )
    layout = ctx.config.source(source).keys
    root = f"{settings.store}/{source}"
    node = ctx.sites.open(site)
    if not Inspect([root]).call(node.agent, ctx.cancel).paths[0].is_dir:
        raise UsageError(f"{site} has no {root}: move the copies there, each under its key")
    tops = Directory(root, node).folders(ctx.cancel)

    scan(ctx, source, selection)
    if fault := prepare(ctx, [site], create_stores=not dry_run)[site].for_source(source).fault:
        raise fault
    with ctx.catalog.transaction() as db:
        campaigns = [
            name
            for name in coverage.campaigns(db, source, selection)
            if name == NO_CAMPAIGN or any(layout.may_hold(top, [name]) for top in tops)
        ]
        plan = None if dry_run else plans.create(db, source, Work.ADOPTION)
    adopter = _Adopter(ctx, source, site, plan, Adoption())
    for campaign in campaigns:
        with ctx.catalog.transaction() as db:
            doubtful = adoptions.doubtful_keys(db, source, campaign, site)
        for batch in adopter.batches(campaign):
            adopter.take(campaign, batch, doubtful)
    if plan:
        with ctx.catalog.transaction() as db:
            hashes.verify_adopted(db, source)
            if fetch_unproven:
                adopter.total.to_fetch = unproven.give_up(db, source, site, selection)
        amend_receipts(ctx, source)
        # In this order, or a copy that is too open would be in reach meanwhile.
        if left_open := close_all(ctx, source, site) or open_folders(ctx, source, site):
            raise ShotrelayError(left_open.reason, left_open.code)
    return adopter.total


@dataclass(frozen=True)
class _Adopter:
    ctx: Context
    source: str
    site: str
    plan: Plan | None
    total: Adoption

    def batches(self, campaign: str) -> Iterator[list[File]]:
        settings = self.ctx.config.sources[self.source]
        most = settings.volume_size
        after = b""
        while True:
            with self.ctx.catalog.transaction() as db:
                files = adoptions.candidates(
                    db, self.source, campaign, self.site, after, _MOST_FILES, settings.in_s3
                )
            if not files:
                return
            after = files[-1].key
            batch: list[File] = []
            size = 0
            for file in files:
                if batch and size + file.size > most:
                    yield batch
                    batch, size = [], 0
                batch.append(file)
                size += file.size
            yield batch

    def take(self, campaign: str, files: Sequence[File], doubtful: set[bytes]) -> None:
        in_s3 = self.ctx.config.sources[self.source].in_s3
        present = self._present(files)
        self.total.absent += len(files) - len(present)
        with self.ctx.catalog.transaction() as db:
            by_size = adoptions.unproven_among(db, self.source, self.site, present)
            unchecked = adoptions.verified_among(db, self.site, present)
        expected = Expectations(self.ctx, self.source, present, unchecked)
        if not in_s3:
            self._hash_at_the_source(present, expected)
        by_id, chosen = {file.id: file for file in present}, []
        for file in (file for file in present if file.id not in expected.faults):
            if file.id in unchecked and not expected.is_certain(file.id):
                continue
            if file.size and file.id in by_size and not expected.has_evidence(file.id):
                self.total.evidence[Evidence.SIZE] += 1
            elif file.size and file.key in doubtful and not expected.is_certain(file.id):
                self.total.mismatched[file.key] = (
                    "it has the right size, but may be an older or damaged copy that this site had "
                    "before"
                )
            else:
                chosen.append(file.id)
        mismatched = self._adopt(campaign, by_id, expected, chosen)
        # A mismatch may be false: the ETag may not be an MD5, or the parts may differ in size.
        again = expected.reconsider(mismatched)
        again = [id for id in again if expected.is_certain(id) or by_id[id].key not in doubtful]
        mismatched = {id: why for id, why in mismatched.items() if id not in again}
        again = [id for id in again if expected.is_certain(id) or id not in unchecked]
        mismatched |= self._adopt(campaign, by_id, expected, again)
        for id, fault in expected.faults.items():
            mismatched[id] = f"the source's own file can't be checked: {fault.reason}"
        self.total.mismatched |= {by_id[id].key: why for id, why in mismatched.items()}
        wrong = (by_size | unchecked) & mismatched.keys() - expected.faults.keys()
        if self.plan and wrong:
            with self.ctx.catalog.transaction() as db:
                hashes.disprove(db, self.source, wrong & unchecked)
                damaged = {id: mismatched[id] for id in wrong}
                volumes.record_damage(db, self.source, campaign, self.site, damaged)
            outdate_backups(self.ctx, self.site, [self.source])

    def _adopt(
        self, campaign: str, files: dict[int, File], expected: Expectations, ids: list[int]
    ) -> dict[int, str]:
        """Adopt these files as one volume. Returns how each copy that doesn't match differs."""
        if not ids:
            return {}
        ctx = self.ctx
        with ctx.catalog.transaction() as db:
            (volume,) = plans.name_volumes(db, self.source, 1)
        node = ctx.sites.open(self.site)
        if self.plan:
            record_sequence(ctx, node, self.source, max(files[id].sequence for id in ids))
        result = Adopt(
            store=ctx.store(self.site, source=self.source, campaign=campaign),
            source=self.source,
            source_url=ctx.config.sources[self.source].url,
            campaign=campaign,
            volume=volume[1],
            dry_run=self.plan is None,
            files=expected.entries(ids),
        ).call(
            node.agent, ctx.cancel, lambda at: self._report(f"adopt {volume[1]} at {self.site}", at)
        )
        rows = result.adopted
        proofs = {id: how for id, _, how in rows if how not in (Evidence.BLAKE3, Evidence.SIZE)}
        hashed = expected.hashed({id: digest for id, digest, _ in rows}, proofs)
        adopted = {files[id]: (hashed[id], Evidence(how)) for id, _, how in rows}
        if self.plan and adopted:
            with ctx.catalog.transaction() as db:
                adoptions.record(
                    db,
                    self.plan,
                    volume,
                    campaign,
                    self.site,
                    result.manifest_hash,
                    adopted,
                    escaped_paths(result.escaped),
                )
        counted = {file: how for file, (_, how) in adopted.items() if file.kind != Kind.DIRECTORY}
        self.total.files += len(counted)
        self.total.size += sum(file.size for file in counted)
        self.total.evidence.update(counted.values())
        self.total.absent += len(result.missing)
        return {id: fault.reason for id, fault in faults(result.mismatched).items()}

    def _hash_at_the_source(self, files: Sequence[File], expected: Expectations) -> None:
        """Hash the files at a directory source, so that each copy is compared by its hash."""
        ctx, source = self.ctx, self.ctx.config.sources[self.source]
        origin = ctx.sites.open(source.origin)
        found = Hash(
            root=source.url,
            follow=source.follows,
            files=[entry(file) for file in files if file.id not in expected.known],
            read_rate=ctx.read_rate(self.source, origin),
        ).call(
            origin.agent,
            ctx.cancel,
            lambda at: self._report(f"hash {self.source} at {source.origin}", at),
        )
        expected.known |= {id: Hashed(digest) for id, digest in found.hashes}
        expected.faults |= faults(found.left_out)

    def _present(self, files: Sequence[File]) -> list[File]:
        """Leave out the files that the store lacks, so that the source needn't read them."""
        node = self.ctx.sites.open(self.site)
        root = f"{node.site.store}/{self.source}"
        named = [file for file in files if file.kind == Kind.FILE and _PLAIN.fullmatch(file.key)]
        paths = [f"{root}/{file.key.decode()}" for file in named]
        seen = Inspect(paths).call(node.agent, self.ctx.cancel).paths
        absent = {file.id for file, found in zip(named, seen, strict=True) if not found.exists}
        return [file for file in files if file.id not in absent]

    def _report(self, label: str, at: values.Progress) -> None:
        self.ctx.progress(Progress(label, at.done, at.total))
