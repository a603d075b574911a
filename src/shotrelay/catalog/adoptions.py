"""Copies that reached a store by other means become a verified volume with no image."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from shotrelay.catalog import coverage, findings, holdings, inventory, replicas
from shotrelay.catalog.database import any_of, records
from shotrelay.catalog.models import Evidence, Kind, Member, Replica, Revision, State, Volume
from shotrelay.catalog.plans import Plan
from shotrelay.catalog.volumes import FILE_COLUMNS, File


def candidates(
    db: sa.Connection, source: str, campaign: str, site: str, after: bytes, most: int
) -> list[File]:
    """The next current revisions, by key, that aren't verified at the site."""
    query = (
        sa.select(*FILE_COLUMNS)
        .where(Revision.source == source, Revision.campaign == campaign, Revision.key > after)
        .where(Revision.current, Revision.gone_at.is_(None), ~holdings.verified_at(site))
        .order_by(Revision.key)
        .limit(most)
    )
    return records(db, File, query)


def doubtful_keys(db: sa.Connection, source: str, campaign: str, site: str) -> set[bytes]:
    """Those of which the site is known to have had an older revision, or a bad copy."""
    query = inventory.members(site, Revision.key).join(Volume, Volume.id == Replica.volume_id)
    there = (Volume.source == source, Volume.campaign == campaign, holdings.VERIFIED)
    return set(db.scalars(query.where(*there, ~Revision.current | ~inventory.GOOD)))


def known_hashes(db: sa.Connection, files: Sequence[File]) -> dict[int, str]:
    """Those that go back to the source's own bytes."""
    ids = any_of(file.id for file in files)
    query = sa.select(Member.revision_id, Member.blake3).where(
        Member.revision_id == ids, Member.evidence.is_distinct_from(Evidence.SIZE)
    )
    return {revision: digest.hex() for revision, digest in db.execute(query) if digest}


def record(
    db: sa.Connection,
    plan: Plan,
    volume: tuple[int, str],
    campaign: str,
    site: str,
    manifest_hash: str,
    adopted: Mapping[File, tuple[str, Evidence]],
    escaped: Mapping[bytes, bytes],
) -> None:
    replicas.record_escaped(db, plan.source, site, escaped)
    number, name = volume
    files = sum(file.kind != Kind.DIRECTORY for file in adopted)
    size = sum(file.size for file in adopted)
    db.execute(
        sa.insert(Volume)
        .values(id=number, name=name, plan_id=plan.id, source=plan.source, campaign=campaign)
        .values(sites=[site], files=files, size=size, image_size=0, manifest_hash=manifest_hash)
    )
    db.execute(
        sa.insert(Member).values(volume_id=number),
        [
            {"revision_id": file.id, "blake3": bytes.fromhex(digest), "evidence": evidence}
            for file, (digest, evidence) in adopted.items()
        ],
    )
    now = sa.func.now()
    replica = db.execute(
        sa.insert(Replica)
        .values(volume_id=number, site=site, publishes=True, state=State.SPOOLED)
        .values(verified_files=files, verified_bytes=size, admitted_at=now, finished_at=now)
        .returning(Replica.id)
    ).scalar_one()
    coverage.add(db, plan.source, campaign, site, replica)
    db.execute(sa.update(Replica).where(Replica.id == replica).values(state=State.VERIFIED))
    findings.note_mended(db, site, number)
