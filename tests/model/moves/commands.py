"""The commands that deliver and check copies."""

import os

from tests.model import properties
from tests.model.layouts import OLD_SHOTS, collide
from tests.model.moves.registry import move
from tests.model.oracle import Backfill, Version
from tests.model.sources import NAME, flipped


def run_sync(model, *flags, complete=True):
    """Unless the source is `complete`, a sync may succeed and leave a shot waiting."""
    oracle = model.oracle
    if "--yes" in flags:
        oracle.accept_accidents()
    answer = model.run("sync", *flags)
    oracle.scanned = complete
    oracle.unnoticed_away.clear()
    for site, store in model.stores.items():
        if not (store.away or store.relocated or site in oracle.unrebuilt):
            oracle.note_closing(site, model.source_tree())
    model.look()
    if complete and not answer.status:
        properties.all_is_verified(model, "sync", oracle.wants)
        oracle.rewritten = {
            folder
            for folder in oracle.rewritten
            if model.layout.campaign(folder) != model.layout.wanted
        }
    return answer


@move(16)
def sync(model):
    return bool(run_sync(model).json.get("files"))


@move(lambda model: 8 if model.before_accident else 1)
def sync_and_accept(model):
    asked = bool(model.before_accident)
    model.before_accident.clear()
    run_sync(model, "--yes")
    return asked


@move(2)
def backfill(model):
    oracle, layout = model.oracle, model.layout
    rule = Backfill(model.pick(model.stores), model.chance.choice((None, *OLD_SHOTS, *OLD_SHOTS)))
    shots = ("--shots", f"{rule.shot}-{rule.shot}") if rule.shot else ()
    oracle.evicted[rule.site].clear()
    answer = model.run("backfill", NAME, "--to", rule.site, "--campaigns", layout.old, *shots)
    if "rule" in answer.json:
        oracle.backfills.add(rule)
    model.look()
    if not answer.status:

        def wants(site, key):
            chosen = layout.campaign(key) == layout.old and rule.shot in (None, layout.shot(key))
            return chosen and site == rule.site

        properties.all_is_verified(model, "backfill", wants)
        if not (oracle.unrebuilt or any(store.away for store in model.stores.values())):
            oracle.stored_backfills.add(rule)
    return bool(answer.json.get("files"))


@move(2.5)
def adopt(model):
    """Somebody has copied files into the store by other means, and not all of them well."""
    stores = [s for s in model.stores.values() if s.holds_files and not (s.in_s3 or s.away)]
    if not (site := model.pick(store.site for store in stores if not store.relocated)):
        return None
    tree = model.trees[site]
    absent = [
        key
        for key in model.source.regular()
        if (path := f"{NAME}/{key}") not in tree.modes
        and not any(path == other or collide(path, other) for other in tree.items)
    ]
    if not absent:
        return None
    for key in model.chance.sample(absent, min(len(absent), 4)):
        _copy_by_hand(model, site, key)
    return bool(model.run("adopt", NAME, "--site", site).json.get("files"))


def _copy_by_hand(model, site, key):
    version = Version(key, model.source.files[key].data)
    is_sound = model.chance.random() < 0.7
    path = model.stores[site].disk / NAME / key
    # Whoever copies closed files keeps them closed.
    is_open = model.shape.source != "private-bucket" and model.oracle.was_always_open(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(version.data if is_sound else flipped(version.data, 0))
    os.chmod(path, 0o644 if is_open else 0o600)
    model.oracle.foreign[site].add(version)
    model.oracle.evicted[site].discard(key)
    model.say(f"{site}: {key} is copied by hand{'' if is_sound else ', with a flipped bit'}")


def run_audit(model, site, *flags):
    """These stores are small, so any audit reads all of one."""
    answer, oracle = model.run("audit", site, *flags), model.oracle
    if has_read := "read_files" in answer.json and not answer.json["awaits"]:
        oracle.unread_damage[site].clear()
    elif not (answer.json.get("awaits") or model.stores[site].away or oracle.unrebuilt):
        model.fault("an audit fails for no reason", site)
    if not answer.status and not has_read:
        model.fault("an audit that read nothing exits with 0", site)
    return answer


def _damaged_sites(model):
    """Those where a file that the source still has is damaged."""
    files = model.source.files
    return [
        site
        for site, lost in model.destroyed.items()
        if any(key in files and files[key].data == data for _, (key, data) in lost)
    ]


def _damaged_site(model):
    return model.pick(_damaged_sites(model) or model.stores)


def _more_after_damage(model):
    return 4 if _damaged_sites(model) else 1


@move(_more_after_damage)
def audit(model):
    found = run_audit(model, _damaged_site(model), *model.chance.choice([(), ("--full",)])).json
    return bool(found.get("missing") or found.get("corrupt"))


@move(_more_after_damage)
def repair(model):
    flags = model.chance.choice([("--repair",), ("--repair", "--full", "--yes")])
    return bool(run_audit(model, _damaged_site(model), *flags).json.get("repaired"))
