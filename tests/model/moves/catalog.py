"""What happens to the catalog, and to the clock that orders its revisions."""

from tests.model import properties
from tests.model.moves.registry import move
from tests.model.sources import NAME
from tests.support import loss

_DAY = 86400


@move(lambda model: 1.5 if model.backups else 8)
def backup(model):
    path = model.world.root / f"backup-{len(model.backups)}"
    if model.run("catalog", "backup", "--to", path).status:
        model.fault("a backup fails")
        return False
    model.backups.append((path, set(model.oracle.backfills)))
    return True


def _go_back(model, backfills):
    oracle = model.oracle
    oracle.backfills, oracle.scanned = set(backfills), False
    oracle.unrebuilt = set(model.stores)
    oracle.settled.clear()


@move(1.5)
def restore(model):
    if not model.backups:
        return None
    path, backfills = model.chance.choice(model.backups)
    if model.run("catalog", "restore", path, "--replace").status:
        model.fault("a restore fails")
    _go_back(model, backfills)
    return True


@move(0.8)
def lose_catalog(model):
    """The old one may turn up again."""
    if not model.mounted():
        return None
    model.other_catalogs.append(model.world.settings["catalog"])
    loss.lose_catalog(model.world, model.postgres)
    _go_back(model, ())
    model.forget()
    model.say("the catalog is lost")
    return True


def run_rebuild(model, *flags):
    answer, oracle = model.run("catalog", "rebuild", *flags), model.oracle
    read = {site["site"] for site in answer.json.get("sites", ()) if not site["error"]}
    if oracle.unrebuilt and (oracle.spoiled_records or read != set(model.stores)):
        # The catalog may never learn of the good revisions.
        oracle.accept_accidents()
    for site, store in model.stores.items():
        if site not in read and not (store.away or store.relocated):
            model.fault("a rebuild fails for no reason", site)
    oracle.unrebuilt -= read
    if not oracle.unrebuilt:
        oracle.backfills |= oracle.stored_backfills
    return answer


@move(lambda model: 25 if model.oracle.unrebuilt else 0.5, after=lose_catalog)
def rebuild(model):
    answer = run_rebuild(model, *model.chance.choice([(), (), ("--full",)]))
    return any(site["files"] for site in answer.json.get("sites", ()))


@move(1.5)
def second_catalog(model):
    """A command runs with the same sites and another catalog: an empty one, or a lost one."""
    if model.oracle.unrebuilt or not model.mounted():
        return None
    settings, site = model.world.settings, model.pick(model.stores)
    own = settings["catalog"]
    if not model.other_catalogs or model.chance.random() < 0.2:
        loss.lose_catalog(model.world, model.postgres)
        model.other_catalogs.append(settings["catalog"])
    settings["catalog"] = other = model.chance.choice(model.other_catalogs)
    model.say(f"with catalog {model.other_catalogs.index(other) + 2}:")
    others = [
        ("audit", site, "--repair", "--yes"),
        ("backfill", NAME, "--to", site, "--campaigns", model.layout.old),
    ]
    command = model.chance.choice([("sync",)] * 3 + others)
    answer = model.run(*command)
    if command == ("sync",):
        model.look()
        properties.paths_have_their_bytes(model)
        if not answer.status:
            model.fault("a second catalog's sync exits with 0")
    settings["catalog"] = own
    model.forget()
    return True


@move(lambda model: 5 if model.clock_error else 2)
def wrong_clock(model):
    """That of the source, too."""
    model.clock_error = 0 if model.clock_error else model.chance.choice((_DAY, _DAY, -_DAY))
    model.say(f"the clock is off by {model.clock_error} s")
    return True
