"""What must hold after every move. Each function reports through `model.fault`, and counts."""

import stat
from collections import Counter

from tests.model import formats
from tests.model.oracle import Accident, Version
from tests.model.trees import USERS

COUNTED = (
    "verified copies",
    "excused copies",
    "wanted files after exit status 0",
    "kept versions",
    "kept versions that were replaced",
    "evicted files",
    "copies after an accident",
    "closed copies",
    "closed files in records",
    "closed files in spools",
    "landing areas",
    "open copies",
)


def _verified(model):
    """Each verified file's version, or None if the source never had it, and its sites and paths."""
    for key, file in model.claims.files.items():
        places = frozenset((s, model.stores[s].inside(file["paths"][s])) for s in file["sites"])
        if places:
            yield file, model.oracle.by_hash.get((key, file["blake3"])), places


def paths_have_their_bytes(model):
    for file, version, places in _verified(model):
        if not version or len(version.data) != file["size"]:
            model.fault("bytes that the source never had are verified", file)
            continue
        for site, path in sorted(places):
            if (path, version) in model.copies[site]:
                model.count("verified copies")
            elif (formats.plain(path), version) in model.oracle.unread_damage[site]:
                model.count("excused copies")
            else:
                model.fault("a verified path lacks its bytes", f"{site}: {path}", version)


def stores_are_there(model):
    for _, _, places in _verified(model):
        for site, _ in places:
            if model.stores[site].away and site not in model.oracle.unnoticed_away:
                model.fault("a store that is away counts", site)


def remember_what_is_verified(model):
    oracle = model.oracle
    for file, version, places in _verified(model):
        for site, path in places:
            if (path, version) in model.copies[site]:
                oracle.kept.add(version)
                oracle.foreign[site].discard(version)
        now = model.source.files.get(file["key"])
        if version and now and now.data == version.data and not oracle.unrebuilt:
            oracle.settled[version.key] = Accident(version, places)


def counts_agree(model):
    """Neither `status` nor the view may claim more than `locate`, whose claims are checked."""
    claims = model.claims
    located = {(site, key) for key, file in claims.files.items() for site in file["sites"]}
    for site, key in claims.viewed - located:
        model.fault("v_copies has a copy that locate doesn't", site, key)
    most = Counter(
        (site, claims.files[key]["campaign"])
        for site, key in located
        if not claims.files[key]["gone"]
    )
    for row in claims.coverage:
        if row["verified_files"] > most[row["site"], row["campaign"]]:
            model.fault("status counts more than locate", row["site"], row)


def green_is_true(model):
    """`status` and `locate` answer as of the last scan."""
    claims, oracle = model.claims, model.oracle
    if claims.status_is_green and oracle.scanned:
        all_is_verified(model, "status", oracle.wants)
    for key, file in claims.files.items():
        lacking = [s for s in model.stores if oracle.wants(s, key) and s not in file["sites"]]
        if lacking and not file["gone"] and (claims.status_is_green or key in claims.complete):
            model.fault("status or locate exits with 0 though a file is missing", key, lacking)


def all_is_verified(model, command, wants):
    """For a command that has exited with 0. The files must be as the source has them now."""
    for key, file in model.source.files.items():
        claim = model.claims.files.get(key)
        is_current = claim and claim["blake3"] == formats.blake3(file.data)
        for site in (site for site in model.stores if wants(site, key)):
            model.count("wanted files after exit status 0")
            if not (is_current and site in claim["sites"]):
                model.fault(
                    f"{command} exits with 0 though a file isn't verified", key, site, claim
                )


def available(model):
    every = (copy for copies in model.copies.values() for copy in copies)
    return {version for path, version in every if formats.can_be_had(path)}


def nothing_is_lost(model):
    for version in model.oracle.kept - available(model):
        model.fault("verified bytes are lost", f"{version}")
    for key, data in model.oracle.kept:
        model.count("kept versions")
        now = model.source.files.get(key)
        model.count("kept versions that were replaced", bool(now and now.data != data))


def evicted_files_stay_gone(model):
    for site, keys in model.oracle.evicted.items():
        model.count("evicted files", len(keys))
        back = keys & {version.key for _, version in model.copies[site]}
        if back and not model.oracle.spoiled_records:
            model.fault("an evicted file is back", site, back)


def accidents_stay_at_the_source(model):
    for key, (good, places) in model.oracle.accidents.items():
        claim = model.claims.files.get(key)
        if claim and claim["sites"] and claim["blake3"] != formats.blake3(good.data):
            model.fault("an accident is verified, though nobody accepted it", key)
        for site, path in places:
            model.count("copies after an accident")
            if (path, good) not in model.copies[site] | model.destroyed[site]:
                model.fault("a copy left its path after an accident", f"{site}: {path}")


def copies_are_private(model):
    for site, tree in model.trees.items():
        if not model.stores[site].in_s3:
            _check_rights(model, site, tree, in_spool=False)
    spools_are_private(model)


def spools_are_private(model):
    for site, tree in model.spools().items():
        _check_rights(model, site, tree, in_spool=True)


def landings_are_private(model, site):
    for area in model.stores[site].landings():
        model.count("landing areas")
        if area.stat().st_mode & 0o077:
            model.fault("a landing area is open", f"{site}: {area.name}")


def _check_rights(model, site, tree, in_spool):
    oracle, where = model.oracle, f"{site}'s {'spool' if in_spool else 'store'}"

    def judge(kind, path, version, given, allowed):
        if any((user, "read") not in allowed for user in USERS):
            model.count("closed files in spools" if in_spool else kind)
        if gained := given - allowed:
            who = ", ".join(f"{user} may {right} it" for user, right in sorted(gained))
            model.fault(f"{kind} are open", f"{where}: {path}", f"{version}: {who}")

    for path, mode in tree.modes.items():
        if mode & stat.S_IWOTH and not stat.S_ISSOCK(mode):
            model.fault("others may write", f"{where}: {path}")
    for path, (data, rights) in tree.items.items():
        if entries := formats.named(data):
            # Who reads such a file also learns the names in it.
            readers = {user for user, right in rights if right == "read"}
            given = {(user, right) for user in readers for right in ("read", "list")}
            kind = "closed copies" if formats.is_image(data) else "closed files in records"
            for version in filter(None, map(oracle.by_hash.get, entries)):
                judge(kind, path, version, given, oracle.allowed(site, version))
            continue
        versions = oracle.by_data.get(data, set())
        if own := {version for version in versions if formats.stands_for(path, version.key)}:
            versions = own
        elif data:
            # A staged file's name tells nothing.
            rights = {(user, right) for user, right in rights if right == "read"}
        else:
            continue
        if versions and versions.isdisjoint(oracle.foreign[site]):
            allowed = frozenset().union(*(oracle.allowed(site, version) for version in versions))
            allowed |= oracle.may_list(site, min(versions).key)
            judge("closed copies", path, min(versions), rights, allowed)


def open_files_stay_open(model):
    """Or closing everything would pass."""
    oracle = model.oracle
    for key, file in model.claims.files.items():
        for site in file["sites"] if model.shape.source != "private-bucket" else ():
            store = model.stores[site]
            path = store.inside(file["paths"][site])
            if store.in_s3 or not (item := model.trees[site].items.get(path)):
                continue
            held = (
                formats.unpacked(item.data) if formats.is_image(item.data) else [(key, item.data)]
            )
            # An image also names the files that it borrows.
            borrowed = formats.borrowed(item.data) if formats.is_image(item.data) else ()
            if not all(oracle.was_always_open(other) for other, *_ in borrowed):
                continue
            if (path, Version(key, dict(held).get(key))) in model.copies[site] and all(
                oracle.was_always_open(other)
                and not oracle.closes_with_its_folder(other, model.source)
                for own, data in held
                for other in {own, *(twin.key for twin in oracle.twins(data))}
            ):
                model.count("open copies")
                if ("another user", "read") not in item.rights:
                    model.fault("an open file's copy is closed", f"{site}: {path}")


ALL = (
    paths_have_their_bytes,
    stores_are_there,
    remember_what_is_verified,
    counts_agree,
    green_is_true,
    nothing_is_lost,
    evicted_files_stay_gone,
    accidents_stay_at_the_source,
    copies_are_private,
    open_files_stay_open,
)
