"""adopt: takes copies that reached a store by other means into the catalog."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shotrelay.catalog import adoptions, coverage, plans
from shotrelay.catalog.models import Evidence, Kind, Work
from shotrelay.catalog.plans import Plan
from shotrelay.catalog.volumes import File
from shotrelay.errors import UsageError
from shotrelay.layouts import NO_CAMPAIGN
from shotrelay.selection import Selection
from shotrelay.sites.agent import Message
from shotrelay.sources.directory import Directory
from shotrelay.steps.context import Context, Progress
from shotrelay.steps.pack import entry
from shotrelay.steps.prepare import prepare
from shotrelay.steps.reveal import escaped_paths
from shotrelay.steps.scan import scan

_MOST_FILES = 20_000


@dataclass
class Adoption:
    files: int = 0
    size: int = 0
    evidence: Counter[Evidence] = field(default_factory=Counter)
    mismatched: dict[bytes, str] = field(default_factory=dict)
    """Each key, and how its copy differs."""
    absent: int = 0


def adopt(ctx: Context, source: str, site: str, selection: Selection, *, dry_run: bool) -> Adoption:
    """Each batch is recorded when it is done, so a stopped run loses at most one."""
    settings = ctx.config.site(site)
    if not settings.store or settings.store_in_s3 or settings.store_format != "files":
        raise UsageError(f"adopt needs plain files in a directory: check sites.{site}.store")
    layout = ctx.config.source(source).keys
    root = f"{settings.store}/{source}"
    node = ctx.sites.open(site)
    if not node.agent.call("inspect", ctx.cancel, paths=[root], programs=[])["paths"][0]["is_dir"]:
        raise UsageError(f"{site} has no {root}: move the copies there, each under its key")
    tops = Directory(root, node).folders(ctx.cancel)

    scan(ctx, source, selection)
    if fault := prepare(ctx, [site], create_stores=not dry_run)[site].fault:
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
    return adopter.total


@dataclass(frozen=True)
class _Adopter:
    ctx: Context
    source: str
    site: str
    plan: Plan | None
    total: Adoption

    def batches(self, campaign: str) -> Iterator[list[File]]:
        most = self.ctx.config.sources[self.source].volume_size
        after = b""
        while True:
            with self.ctx.catalog.transaction() as db:
                files = adoptions.candidates(
                    db, self.source, campaign, self.site, after, _MOST_FILES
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
        ctx = self.ctx
        with ctx.catalog.transaction() as db:
            (volume,) = plans.name_volumes(db, self.source, 1)
        by_id = {file.id: file for file in files}
        entries = []
        for candidate in self._with_evidence(files):
            key = by_id[candidate["id"]].key
            if key in doubtful and not (candidate["blake3"] or candidate["md5"]):
                self.total.mismatched[key] = "it may be the older or damaged copy that was here"
            else:
                entries.append(candidate)
        result = ctx.sites.open(self.site).agent.call(
            "adopt",
            ctx.cancel,
            lambda event: self._report(f"adopt {volume[1]} at {self.site}", event),
            store=ctx.store(self.site),
            source=self.source,
            source_url=ctx.config.sources[self.source].url,
            campaign=campaign,
            volume=volume[1],
            dry_run=self.plan is None,
            files=entries,
        )
        adopted = {by_id[id]: (digest, Evidence(how)) for id, digest, how in result["adopted"]}
        if self.plan and adopted:
            with ctx.catalog.transaction() as db:
                adoptions.record(
                    db,
                    self.plan,
                    volume,
                    campaign,
                    self.site,
                    result["manifest_hash"],
                    adopted,
                    escaped_paths(result),
                )
        counted = {file: how for file, (_, how) in adopted.items() if file.kind != Kind.DIRECTORY}
        self.total.files += len(counted)
        self.total.size += sum(file.size for file in counted)
        self.total.evidence.update(counted.values())
        self.total.mismatched |= {by_id[m["id"]].key: m["reason"] for m in result["mismatched"]}
        self.total.absent += len(result["missing"])

    def _with_evidence(self, files: Sequence[File]) -> list[Message]:
        ctx, source = self.ctx, self.ctx.config.sources[self.source]
        with ctx.catalog.transaction() as db:
            hashes = adoptions.known_hashes(db, files)
        if source.in_s3:
            opaque = self._etags_are_opaque(files)
            return [
                entry(file, None if opaque else source.md5_in(file.token))
                | {"blake3": hashes.get(file.id), "etag": _etag_of_parts(file)}
                for file in files
            ]
        origin = ctx.sites.open(source.origin)
        found = origin.agent.call(
            "hash",
            ctx.cancel,
            lambda event: self._report(f"hash {self.source} at {source.origin}", event),
            root=source.url,
            files=[entry(file) for file in self._present(files) if file.id not in hashes],
            read_rate=ctx.read_rate(self.source, origin),
        )
        hashes |= dict(found["hashes"])
        # The source can be read, so nothing less than its hash will do.
        for file in found["left_out"]:
            key = next(f.key for f in files if f.id == file["id"])
            self.total.mismatched[key] = f"the source's own file can't be hashed: {file['reason']}"
        self.total.absent += len(files) - len(hashes) - len(found["left_out"])
        return [entry(f) | {"blake3": hashes[f.id], "etag": None} for f in files if f.id in hashes]

    def _present(self, files: Sequence[File]) -> list[File]:
        """The source is spared the files that the store doesn't have anyway."""
        node = self.ctx.sites.open(self.site)
        root = f"{node.site.store}/{self.source}"
        named = [file for file in files if file.kind == Kind.FILE and file.key.isascii()]
        paths = [f"{root}/{file.key.decode()}" for file in named]
        seen = node.agent.call("inspect", self.ctx.cancel, paths=paths, programs=[])["paths"]
        absent = {file.id for file, found in zip(named, seen, strict=True) if not found["exists"]}
        return [file for file in files if file.id not in absent]

    def _etags_are_opaque(self, files: Sequence[File]) -> bool:
        """Judged by one object, since buckets are encrypted as a whole."""
        bucket = self.ctx.sources.bucket(self.source)
        (head,) = bucket.heads([max(files, key=lambda file: file.size).key], self.ctx.cancel)
        return bool(head and head.etag_is_opaque)

    def _report(self, label: str, event: Message) -> None:
        self.ctx.progress(Progress(label, event["bytes"], event["total"]))


def _etag_of_parts(file: File) -> str | None:
    return file.token if re.fullmatch(r"[0-9a-f]{32}-[0-9]+", file.token) else None
