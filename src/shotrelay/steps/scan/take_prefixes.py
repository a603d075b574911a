"""Lets a file that never rests, such as a log, arrive as a prefix of itself.

Its present bytes are hashed at once, and become a revision. The delivery reads them a second time,
so they arrive only if the file has done nothing but grow.
"""

from shotrelay.agent.source import Hash
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.scan import grown_files
from shotrelay.steps.context import Context
from shotrelay.steps.deliver.checksums import entry


def take_prefixes(ctx: Context, plan: Plan) -> bool:
    """For the files that grew after the scan. Returns whether there is more to deliver."""
    source = ctx.config.source(plan.source)
    if source.in_s3:
        return False
    with ctx.catalog.transaction() as db:
        changed = {file.key: file for file in grown_files.changed(db, plan)}
    if source.tracks_shots:
        changed = {k: file for k, file in changed.items() if not source.shot_name(k, file.shot)}
    if not changed:
        return False
    grown = [
        old._replace(size=size, mtime_ns=mtime_ns, mode=mode & old.mode, token=token)
        for batch in ctx.sources.open(plan.source).listing(list(changed), ctx.cancel)
        for key, kind, size, mtime_ns, mode, token in batch.files
        if (old := changed.get(key)) and kind == old.kind and size > old.size
    ]
    origin = ctx.sites.open(source.origin)
    entries = [entry(file._replace(token="")) for file in grown]
    work = Hash(source.url, entries, source.follows, ctx.read_rate(plan.source, origin))
    hashes = dict(work.call(origin.agent, ctx.cancel).hashes)
    with ctx.catalog.transaction() as db:
        read = [(file, hashes[file.id]) for file in grown if file.id in hashes]
        return bool(read) and grown_files.record(db, plan.source, read)
