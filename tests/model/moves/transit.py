"""What happens to data on its way."""

import os
import shutil

from shotrelay.errors import TemporaryError
from tests.model.moves import commands, source
from tests.model.moves.registry import move
from tests.model.sources import flipped


def _sync_with(model, op, site, act):
    """Returns whether `act` found something to do."""
    done = []
    model.upon[op, site] = lambda: done.append(act())
    source.write(model)
    commands.run_sync(model)
    model.upon.clear()
    return any(done)


@move(3)
def harm_landing(model):
    """Data that has arrived in a store is changed or deleted before it is published."""
    if not (site := model.pick(s.site for s in model.stores.values() if not (s.in_s3 or s.away))):
        return None
    choice, harm = model.chance.random(), model.chance.choice(["flip", "cut", "delete", "wipe"])

    def act():
        areas = model.stores[site].landings()
        files = (path for area in areas for path in area.rglob("*") if path.is_file())
        # A file with a second name is published already.
        if not (files := sorted(f for f in files if f.stat().st_size and f.stat().st_nlink == 1)):
            return False
        path = files[int(choice * len(files))]
        if harm == "flip":
            data = path.read_bytes()
            path.write_bytes(flipped(data, min(len(data) - 1, 4096)))
        elif harm == "cut":
            os.truncate(path, path.stat().st_size // 2)
        elif harm == "delete":
            path.unlink()
        else:
            shutil.rmtree(areas[0])
        model.say(f"{site}: {harm} in a landing area, at {path.name}")
        return True

    return _sync_with(model, "publish", site, act)


@move(2)
def interrupt(model):
    """A connection breaks between two steps, and the step is tried again."""
    op, site = model.chance.choice([("pack", "near"), ("publish", "near"), ("publish", "far")])
    happened = []

    def act():
        model.say(f"{site}: the connection breaks before {op}")
        happened.append(op)
        raise TemporaryError("the connection was lost")

    _sync_with(model, op, site, act)
    return bool(happened)


@move(1.5)
def switch_direct(model):
    settings = model.stores[site := model.pick(model.stores)].settings
    settings["direct"] = not settings.get("direct", True)
    model.say(f"{site}: direct = {settings['direct']}")
    return True
