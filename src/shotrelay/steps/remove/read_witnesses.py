"""Reads again the copies that remain, before others are removed."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import closing

from shotrelay import text
from shotrelay.agent.node import Mark, Sees
from shotrelay.agent.remove import Verify
from shotrelay.agent.source import Hash
from shotrelay.agent.values import faults
from shotrelay.catalog.delivery import volumes
from shotrelay.catalog.models import Kind
from shotrelay.catalog.remove.choice import SOURCE, Choice
from shotrelay.catalog.remove.witnesses import Witness, begin_reading, confirm, to_read
from shotrelay.codes import Code
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, Progress, log
from shotrelay.steps.deliver.checksums import entry
from shotrelay.steps.deliver.lay_out import stored_entry
from shotrelay.steps.sites.check_ownership import check_now, outdate_backups

_DAMAGE = (Code.GONE, Code.CHECKSUM)


def read_witnesses(ctx: Context, choice: Choice, sites: Iterable[str], least: int) -> None:
    """Reads at one site after the other, until each file has enough. A site that fails has none."""
    for site in sites:
        total, done = begin_reading(choice.db, site, least), 0
        try:
            if site == SOURCE and total:
                _refuse_alias(ctx, choice.source, choice.site)
            for batch in to_read(choice.db):
                read = functools.partial(_lacking, ctx, choice.source, site, batch.witnesses)
                confirm(choice.db, batch, ctx.retrying(read, tries=3))
                done += sum(one.file.size for one in batch.witnesses)
                ctx.progress(Progress(f"read again at {site or 'the source'}", done, total))
        except CancelledError:
            raise
        except ShotrelayError as error:
            log.warning("The copies at %s don't count: %s", site or "the source", error)


def _lacking(ctx: Context, source: str, site: str, witnesses: Collection[Witness]) -> set[int]:
    if site == SOURCE:
        return _not_in_source(ctx, source, [w for w in witnesses if w.file.kind != Kind.DIRECTORY])
    node = ctx.sites.open(site)
    check_now(ctx, node)
    entries = [stored_entry(one.file, one.stored) for one in witnesses]
    bad = faults(
        Verify(ctx.store(site, node), source, entries).call(node.agent, ctx.cancel).left_out
    )
    damaged = defaultdict[str, dict[int, str]](dict)
    for one in (one for one in witnesses if one.file.id in bad):
        code, reason = bad[one.file.id]
        log.warning("%s at %s: %s", text.printable(one.file.key), site, reason)
        if code in _DAMAGE and not one.stored.superseded:
            damaged[one.campaign][one.file.id] = reason
    for campaign, reasons in damaged.items():
        with ctx.catalog.transaction() as db:
            volumes.record_damage(db, source, campaign, site, reasons)
    outdate_backups(ctx, site, [source] if damaged else [])
    return set(bad)


def _refuse_alias(ctx: Context, source: str, site: str) -> None:
    """Raises if the source's directory is the store's own, through a link or a mount."""
    settings, place = ctx.config.source(source), ctx.config.sites[site]
    if settings.in_s3 or place.store_in_s3:
        return
    mark = Mark(f"{place.store}/{source}").stream(ctx.sites.open(site).agent, ctx.cancel)
    with closing(mark):
        look = Sees([], f"{settings.url}/{next(mark).path.rpartition('/')[2]}")
        if look.call(ctx.sites.open(settings.origin).agent, ctx.cancel).lock != "absent":
            raise ShotrelayError(f"{settings.url} is the same directory as the store's at {site}")


def _not_in_source(ctx: Context, source: str, witnesses: Collection[Witness]) -> set[int]:
    """An object is only asked for its ETag, since a download would cost egress."""
    settings = ctx.config.source(source)
    if settings.in_s3:
        heads = ctx.sources.bucket(source).heads([one.file.key for one in witnesses], ctx.cancel)
        pairs = zip(witnesses, heads, strict=True)
        return {one.file.id for one, head in pairs if not (head and head.has(one.file.token))}
    origin = ctx.sites.open(settings.origin)
    entries = [entry(one.file._replace(token="")) for one in witnesses]
    # A link may lead to the very copy that is to go.
    work = Hash(settings.url, entries, False, ctx.read_rate(source, origin))
    found = dict(work.call(origin.agent, ctx.cancel).hashes)
    return {one.file.id for one in witnesses if found.get(one.file.id) != one.stored.blake3}
