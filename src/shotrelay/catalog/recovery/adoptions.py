"""Copies that reached a store by other means become a verified volume with no image."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from shotrelay.catalog.audit import findings
from shotrelay.catalog.database import any_of, records
from shotrelay.catalog.delivery import hashes, holdings, replicas
from shotrelay.catalog.delivery.hashes import Hashed
from shotrelay.catalog.delivery.volumes import FILE_COLUMNS, File
from shotrelay.catalog.models import Evidence, Kind, Member, Replica, Revision, State, Volume
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.problems import unproven
from shotrelay.catalog.totals import coverage


def candidates(
    db: sa.Connection, source: str, campaign: str, site: str, after: bytes, most: int, in_s3: bool
) -> list[File]:
    """The next current revisions, by key, that aren't verified at the site.

    With `in_s3`, also the uploads in parts whose hash was never checked against the source.
    """
    wanted = ~holdings.verified_at(site)
    if in_s3:
        wanted |= hashes.UNCHECKED
    query = (
        sa.select(*FILE_COLUMNS)
        .where(Revision.source == source, Revision.campaign == campaign, Revision.key > after)
        .where(Revision.current, Revision.gone_at.is_(None), wanted)
        .order_by(Revision.key)
        .limit(most)
    )
    return records(db, File, query)


def doubtful_keys(db: sa.Connection, source: str, campaign: str, site: str) -> set[bytes]:
    """The keys for which the site is known to have had an older revision or a bad copy."""
    query = holdings.members(site, Revision.key).join(Volume, Volume.id == Replica.volume_id)
    there = (Volume.source == source, Volume.campaign == campaign, holdings.VERIFIED)
    return set(db.scalars(query.where(*there, ~Revision.current | ~holdings.GOOD)))


def verified_among(db: sa.Connection, site: str, files: Sequence[File]) -> set[int]:
    chosen = Revision.id == any_of(file.id for file in files)
    return set(db.scalars(sa.select(Revision.id).where(chosen, holdings.verified_at(site))))


def unproven_among(db: sa.Connection, source: str, site: str, files: Sequence[File]) -> set[int]:
    chosen = Member.revision_id == any_of(file.id for file in files)
    return set(db.scalars(unproven.at(source, site).where(chosen)))


def record(
    db: sa.Connection,
    plan: Plan,
    volume: tuple[int, str],
    campaign: str,
    site: str,
    manifest_hash: str,
    adopted: Mapping[File, tuple[Hashed, Evidence]],
    escaped: Mapping[bytes, bytes],
) -> None:
    proven = {f.id: found for f, (found, how) in adopted.items() if how != Evidence.SIZE}
    hashes.check_against_known(db, plan.source, proven)
    replicas.record_escaped(db, plan.source, site, escaped, replicas.keys_of(f.id for f in adopted))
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
            {"revision_id": file.id, "evidence": evidence, **found._asdict()}
            for file, (found, evidence) in adopted.items()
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
    findings.note_repaired(db, site, number)
