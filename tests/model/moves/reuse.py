"""Changes at the source that leave a store with most of the bytes that it needs."""

import time

from tests.model.layouts import WANTED_SHOTS
from tests.model.moves import commands, source
from tests.model.moves.registry import in_directories, move
from tests.model.sources import NAME, flipped

_PIECE = 128 * 2**10


def _sound(model):
    """The files that no accident has befallen."""
    rotten = {*model.before_accident, *getattr(model.source, "rotten", ())}
    return [key for key in model.source.regular() if key not in rotten]


def _large(model):
    return model.new_file(model.new_file().data + model.chance.randbytes(2 * _PIECE))


def _patched(model, file):
    data = flipped(file.data, model.chance.randrange(len(file.data)))
    return model.new_file(data + model.chance.randbytes(model.chance.choice((0, 9, _PIECE))))


@move(2)
def touch(model):
    key = model.pick(_sound(model))
    return key and source.put(model, key, model.new_file(model.source.files[key].data))


@move(2)
def second_name(model):
    """A hard link, or in a bucket a copy."""
    old, new = model.pick(_sound(model)), model.pick(source.free_keys(model))
    if not (old and new):
        return None
    model.source.link(old, new)
    source.changed(model, new)
    model.say(f"{old} is also {new}")
    return True


@move(1)
def new_disk(model):
    model.source.move_to_new_disk()
    model.oracle.scanned = False
    model.say("the source moves to a new disk")
    return True


@move(3)
def patch_large_file(model):
    """It is delivered, and then changed in place and perhaps appended to."""
    large = [key for key in _sound(model) if len(model.source.files[key].data) > _PIECE]
    if not (key := model.pick(large) or model.pick(source.free_keys(model, WANTED_SHOTS))):
        return None
    if not large:
        source.put(model, key, _large(model))
        commands.run_sync(model)
    source.put(model, key, _patched(model, model.source.files[key]))
    return bool(commands.run_sync(model).json.get("reused_bytes"))


@move(in_directories(3))
def write_live(model):
    """A file goes ahead, its draft may be harmed, and its shot is then completed or abandoned."""
    if not (key := model.pick(source.free_keys(model, WANTED_SHOTS))):
        return None
    settings = model.world.settings["sources"][NAME]
    usual, file = dict(settings), _large(model)
    settings |= {"live": True, "settle": "1h"}
    for _ in range(2):
        file = _patched(model, file)
        source.put(model, key, file._replace(mtime=int(time.time())))
        commands.run_sync(model, complete=False)
        model.check()
    drafts = [path for path in model.world.root.glob("far/**/*drafts/*/*/*") if path.stat().st_size]
    for path in drafts if model.chance.random() < 0.5 else ():
        path.write_bytes(flipped(path.read_bytes(), 0))
        model.say(f"far: the draft {path.name} rots")
    if model.chance.random() < 0.25:
        source.remove(model, key)
    else:
        source.put(model, key, model.new_file(file.data))
    settings["settle"] = "0s"
    commands.run_sync(model)
    settings.clear()
    settings |= usual
    return bool(drafts)
