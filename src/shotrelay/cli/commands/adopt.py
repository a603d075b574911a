"""`shotrelay adopt`."""

from shotrelay import text
from shotrelay.admin import adopt as step
from shotrelay.catalog.models import Evidence
from shotrelay.cli import foreground, output, session
from shotrelay.config import Config
from shotrelay.config.units import parse_campaigns, parsed
from shotrelay.domain.selection import Selection

_MOST_SHOWN = 50
_EVIDENCE = {
    Evidence.BLAKE3: "the BLAKE3 hash of the source's bytes",
    Evidence.MD5: "the MD5 in the object's ETag",
    Evidence.ETAG: "the ETag of an upload in parts",
    Evidence.SIZE: "their size alone. They aren't verified, because the source has no checksum",
}


def adopt(
    config: Config,
    source: str,
    site: str,
    campaigns: str | None,
    dry_run: bool,
    fetch_unproven: bool,
    as_json: bool,
) -> bool:
    selection = Selection(parsed("--campaigns", parse_campaigns, campaigns))
    config.site(site)
    foreground.check_runnable(config, source, [site])
    with session.foreground(config) as ctx:
        found = ctx.retrying(
            lambda: step.adopt(
                ctx, source, site, selection, dry_run=dry_run, fetch_unproven=fetch_unproven
            )
        )
    differing = {text.decode(key): why for key, why in sorted(found.mismatched.items())}
    if as_json:
        output.show_json(
            {
                "files": found.files,
                "bytes": found.size,
                "mismatched": list(differing),
                "reasons": differing,
                "evidence": found.evidence,
                "absent": found.absent,
                "to_fetch": found.to_fetch,
            }
        )
        return not differing
    files = text.amount(found.files, found.size)
    output.show(f"{'Would adopt' if dry_run else 'Adopted'} {files} at {site}")
    for evidence, count in found.evidence.items():
        what = _EVIDENCE.get(evidence) or f"the object's {evidence.upper()} checksum"
        output.show(f"  {count:,} matched by {what}")
    if found.to_fetch:
        output.show(f"The next sync fetches the {found.to_fetch:,} that only matched by size")
    if found.absent:
        output.show(f"{found.absent:,} more of those campaigns aren't in the store")
    if differing:
        output.show(
            f"{len(differing):,} didn't match. If a rule wants them at {site}, "
            f"they are fetched again and the old files are kept:"
        )
    for key, why in list(differing.items())[:_MOST_SHOWN]:
        output.show(f"  {key}: {why}")
    if len(differing) > _MOST_SHOWN:
        output.show(f"  and {len(differing) - _MOST_SHOWN:,} more, which --json lists")
    return not differing
