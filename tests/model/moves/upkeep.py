"""The commands that remove copies, and the one that refills the source."""

import os

from tests.model import formats
from tests.model.layouts import OLD_SHOTS
from tests.model.moves.commands import backfill
from tests.model.moves.registry import move
from tests.model.moves.source import changed, purge
from tests.model.oracle import Accident, Backfill
from tests.model.sources import NAME, File


def _with_old_files(model):
    files = model.claims.files.values()
    return {site for f in files if f["campaign"] == str(model.layout.old) for site in f["sites"]}


def _remove(model, site, *command):
    """The oracle goes on expecting all versions somewhere, since no last copy may go."""
    oracle, layout = model.oracle, model.layout
    shot = model.chance.choice((None, None, *OLD_SHOTS))
    shots = ("--shots", shot) if shot else ()
    before = {version.key for _, version in model.copies[site]}
    answer = model.run(*command, "--campaigns", layout.old, *shots, "--yes")
    for rules in (oracle.backfills, oracle.stored_backfills, *(b for _, b in model.backups)):
        if Backfill(site, None) in rules:
            rules |= {Backfill(site, other) for other in OLD_SHOTS if shot}
        rules -= {Backfill(site, one) for one in (None, *([shot] if shot else OLD_SHOTS))}
    model.look()
    gone = before - {version.key for _, version in model.copies[site]}
    oracle.evicted[site] |= gone
    if stray := {
        k for k in gone if layout.campaign(k) != layout.old or shot not in (None, layout.shot(k))
    }:
        model.fault("a file outside the selection is removed", stray)
    _forget_places(model, site, gone)
    # A former name may go if another store has its bytes under the new one.
    others = (copies for name, copies in model.copies.items() if name != site)
    elsewhere = {version.data for copies in others for _, version in copies}
    former = gone - model.source.files.keys()
    oracle.kept -= {v for v in oracle.kept if v.key in former and v.data in elsewhere}
    return bool(answer.json.get("files"))


def _forget_places(model, site, keys):
    for risks in (model.oracle.settled, model.oracle.accidents):
        for key in keys & risks.keys():
            good, places = risks[key]
            risks[key] = Accident(good, frozenset(p for p in places if p[0] != site))


@move(lambda model: 3 if _with_old_files(model) else 0.01, after=backfill)
def evict(model):
    if not (site := model.pick(_with_old_files(model))):
        return None
    least = model.chance.choice((0, 1, 1))
    at_source = {v for v in model.oracle.kept if model.source.files.get(v.key, [None])[0] == v.data}
    effective = _remove(model, site, "evict", NAME, "--site", site, "--min-copies", least)
    if not least:
        # Then the source's own file is the copy that remains.
        model.oracle.kept -= at_source
    return effective


@move(lambda model: 3 if _with_old_files(model) else 0.01, after=backfill)
def move_copies(model):
    if not (sender := model.pick(_with_old_files(model))):
        return None
    (receiver,) = model.stores.keys() - {sender}
    model.oracle.evicted[receiver].clear()
    return _remove(model, sender, "move", NAME, "--from", sender, "--to", receiver)


@move(1.5)
def prune(model):
    site = model.pick(model.stores)
    before, claims = model.copies[site], model.claims.files
    answer = model.run("prune", site, "--older-than", 0, "--yes")
    model.look()
    for path, version in before - model.copies[site]:
        claim = claims.get(version.key, {})
        is_newest = claim.get("blake3") == formats.blake3(version.data) and site in claim["sites"]
        if is_newest and not any(version == other for _, other in model.copies[site]):
            model.fault("prune removes a verified copy", path)
        model.oracle.kept.discard(version)
    return bool(answer.json.get("files"))


@move(lambda model: 2 if model.shape.source == "directory" else 0, after=purge)
def restore_source(model):
    site, oracle = model.pick(model.stores), model.oracle
    before = model.source_tree().items
    allowed = dict(oracle.ever_allowed)
    answer = model.run("restore", NAME, "--from", site, "--yes")
    after = model.source.tree().items
    if lost := {key for key in before if after.get(key, [None])[0] != before[key].data}:
        model.fault("a restore replaces a file", lost)
    for key in after.keys() - before.keys():
        version = oracle.by_hash.get((key, formats.blake3(after[key].data)))
        if not version:
            model.fault("a restore writes bytes that the source never had", key)
        elif {r for r in after[key].rights - allowed[version] if r[1] == "read"}:
            model.fault("a restored file is more open than it ever was", key)
        path = model.source.top / key
        model.source.files[key] = File(
            after[key].data, int(os.lstat(path).st_mtime), path.is_symlink()
        )
        model.before_accident.pop(key, None)
        changed(model, key)
    return bool(answer.json.get("files"))
