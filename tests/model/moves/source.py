"""Changes and accidents at the source."""

import posixpath

from tests.model.layouts import OLD_SHOTS, WANTED_SHOTS, collide, folders_of
from tests.model.moves.registry import in_directories, move
from tests.model.sources import flipped


def put(model, key, file):
    """On purpose. Whatever is in its way goes."""
    for other in [other for other in model.source.files if collide(other, key)]:
        remove(model, other)
    model.source.put(key, file)
    changed(model, key)
    model.say(f"{key} {f'links to {file.data.decode()}' if file.is_link else 'is written'}")
    return True


def remove(model, key):
    model.source.remove(key)
    changed(model, key)


def changed(model, key):
    if key in model.acknowledged:
        # Or a later problem of the new file would fail no run.
        model.run("problems", "withdraw", "--all")
    model.before_accident.pop(key, None)
    model.oracle.note_change(key, model.source)


def _befall(model, key, file, what):
    model.before_accident.setdefault(key, model.source.files[key])
    if file:
        model.source.put(key, file)
    else:
        model.source.remove(key)
    model.oracle.note_accident(key, model.source)
    model.say(f"{key} {what}")
    return True


def free_keys(model, shots=(*WANTED_SHOTS, *OLD_SHOTS)):
    taken = model.source.files
    keys = (key for shot in shots for key in model.layout.keys(shot))
    return [key for key in keys if key not in taken and not any(collide(key, k) for k in taken)]


def _folder(model):
    """One that has files, and that something else may replace."""
    depth = model.layout.fixed_depth
    return model.pick({folder for key in model.source.files for folder in folders_of(key)[depth:]})


def write_shot(model, shot, fewest=1):
    free = free_keys(model, [shot])
    for key in model.chance.sample(free, min(len(free), model.chance.randint(fewest, fewest + 2))):
        put(model, key, model.new_file())
    return bool(free) or None


@move(7)
def write(model):
    return write_shot(model, model.pick((*WANTED_SHOTS, *OLD_SHOTS)))


@move(6)
def revise(model):
    """Half of the time the size stays."""
    if key := model.pick(model.source.regular()):
        size = len(model.source.files[key].data)
        data = model.chance.randbytes(size) if model.chance.random() < 0.5 else None
        return put(model, key, model.new_file(data))
    return None


@move(2)
def append(model):
    key = model.pick(key for key, file in model.source.files.items() if not file.is_link)
    return key and put(
        model, key, model.new_file(model.source.files[key].data + model.new_file().data)
    )


@move(2)
def rename(model):
    """To a new name, or over another file."""
    old = model.pick(model.source.regular())
    new = model.pick({*free_keys(model), model.pick(model.source.regular())} - {old, None})
    if not (old and new):
        return None
    model.source.rename(old, new)
    changed(model, old)
    changed(model, new)
    model.say(f"{old} becomes {new}")
    return True


@move(1)
def shorten(model):
    key = model.pick(
        key for key in model.source.regular() if len(model.source.files[key].data) > 40
    )
    return key and put(model, key, model.new_file(model.source.files[key].data[:-20]))


def _victims(model, keys):
    """One file, its folder's, or all."""
    if not (key := model.pick(keys)):
        return []
    prefix = model.chance.choices([key, f"{posixpath.dirname(key)}/", ""], [5, 2, 1])[0]
    return sorted(other for other in keys if other.startswith(prefix))


@move(1.5)
def truncate(model):
    victims = _victims(model, model.source.regular())
    for key in victims:
        _befall(model, key, model.new_file(b""), "is emptied")
    return bool(victims) or None


@move(2)
def purge(model):
    victims = _victims(model, list(model.source.files))
    for key in victims:
        _befall(model, key, None, "is purged")
    return bool(victims) or None


@move(2)
def rot(model):
    """Size and mtime stay, and in a bucket the ETag."""
    if not (key := model.pick(model.source.regular())):
        return None
    if model.shape.source != "directory":
        model.source.rotten.add(key)
        model.say(f"{key} rots under its ETag")
        return True
    file = model.source.files[key]
    data = flipped(file.data, model.chance.randrange(len(file.data)))
    return _befall(model, key, file._replace(data=data), "rots")


@move(3)
def put_back(model):
    """From the source's own backup, with the old mtimes."""
    rotten = {key: model.source.files[key] for key in getattr(model.source, "rotten", ())}
    files = rotten | model.before_accident
    for key, file in sorted(files.items()):
        put(model, key, file)
    return bool(files) or None


@move(1)
def folder_takes_a_files_place(model):
    key = model.pick(key for key in model.source.files if key.count("/") < 6)
    return key and put(model, f"{key}/{posixpath.basename(key)}", model.new_file())


@move(1)
def file_takes_a_folders_place(model):
    folder = _folder(model)
    return folder and put(model, folder, model.new_file())


@move(in_directories(1))
def link_takes_a_files_place(model):
    files = model.source.regular()
    key = model.pick(files)
    folder = key and posixpath.dirname(key)
    target = model.pick(k for k in files if k != key and posixpath.dirname(k) == folder)
    return target and put(model, key, model.new_file(posixpath.basename(target).encode(), True))


@move(in_directories(2), after=link_takes_a_files_place)
def file_takes_a_links_place(model):
    key = model.pick(key for key, file in model.source.files.items() if file.is_link)
    return key and put(model, key, model.new_file())


@move(in_directories(1))
def link_takes_a_folders_place(model):
    """The folder moves, and a symlink leads to its new name."""
    if not (old := _folder(model)):
        return None
    new, keys = f"{old}{next(model.serial)}", model.source.below(old)
    model.source.rename(old, new)
    for key in (*keys, *model.source.below(new)):
        changed(model, key)
    model.say(f"{old} becomes {new}")
    return put(model, old, model.new_file(posixpath.basename(new).encode(), True))


def links_out(model):
    return [key for key, file in model.source.files.items() if file.is_link and b"/" in file.data]


@move(in_directories(0.5))
def link_leaves_the_source(model):
    outside = model.world.root / "outside"
    outside.write_bytes(b"This file is no part of the source.")
    key = model.pick(model.source.regular())
    return key and put(model, key, model.new_file(bytes(outside), True))


@move(lambda model: 10 if links_out(model) else 0, after=link_leaves_the_source)
def remove_links_out(model):
    keys = links_out(model)
    for key in keys:
        put(model, key, model.new_file())
    return bool(keys) or None
