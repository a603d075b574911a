"""Damage in a store, and what its operators do to it."""

import os
import shutil

from tests.model import formats
from tests.model.moves.registry import move
from tests.model.sources import NAME, flipped


def _site(model, only_directories=False):
    stores = [s for s in model.stores.values() if not (s.away or (only_directories and s.in_s3))]
    return model.pick(store.site for store in stores)


def _copy(model, site):
    """Its path and version. Paths end in random names, so the versions give the order."""
    copies = model.copies[site] if site else set()
    if copies and model.chance.random() < 0.7:
        verified = (file["paths"].get(site, "") for file in model.claims.files.values())
        paths = set(map(model.stores[site].inside, verified))
        copies = {(path, version) for path, version in copies if path in paths}
    version, path = model.pick((version, path) for path, version in copies) or (None, None)
    return path, version


def _is_link(model, site, path):
    return not model.stores[site].in_s3 and path not in model.trees[site].modes


@move(3)
def rot_copy(model):
    path, version = _copy(model, site := _site(model))
    if not (path and version.data) or _is_link(model, site, path):
        return None
    data = model.trees[site].items[path].data
    offset = data.index(version.data) + model.chance.randrange(len(version.data))
    if formats.is_image(data) and model.chance.random() < 0.25:
        offset = model.chance.randrange(len(data))
        model.broken_images.add((site, path))
    rotten = flipped(data, offset)
    if not formats.is_image(data):
        model.oracle.by_data[rotten].add(version)
    with model.harming(site) as store:
        store.overwrite(path, rotten)
    model.say(f"{site}: {path} rots at byte {offset}, with {version}")
    return True


@move(2.5)
def delete_copy(model):
    """Now and then, all that is in its folder."""
    path, _ = _copy(model, site := _site(model))
    if not path:
        return None
    prefix = path if model.chance.random() < 0.8 else f"{os.path.dirname(path)}/"
    victims = [other for other in model.trees[site].items if other.startswith(prefix)]
    with model.harming(site) as store:
        for victim in victims:
            store.remove(victim)
    model.say(f"{site}: {prefix} is deleted")
    return True


@move(1)
def displace_copy(model):
    """A folder or a symlink takes its place."""
    path, _ = _copy(model, site := _site(model, only_directories=True))
    if not path:
        return None
    with model.harming(site) as store:
        store.remove(path)
        if by_folder := model.chance.random() < 0.5:
            (store.disk / path).mkdir()
        else:
            (store.disk / path).symlink_to("nowhere")
    model.say(f"{site}: {path} is replaced by a {'folder' if by_folder else 'symlink'}")
    return True


@move(1)
def spoil_record(model):
    """A receipt or a shot's record rots or goes."""
    items = model.trees[site].items if (site := _site(model)) else ()
    kinds = (".shotrelay/receipts/", ".shotrelay/shots/")
    if not (path := model.pick(path for path in items if path.startswith(kinds))):
        return None
    data = items[path].data
    with model.harming(site) as store:
        if rots := model.chance.random() < 0.5:
            store.overwrite(path, flipped(data, int(model.chance.random() * len(data))))
        else:
            store.remove(path)
    model.oracle.spoiled_records = True
    model.say(f"{site}: {path} {'rots' if rots else 'is deleted'}")
    return True


@move(1.5)
def unmount(model):
    if not (site := _site(model)) or (model.oracle.unrebuilt and len(model.mounted()) == 1):
        return None
    model.stores[site].unmount()
    model.oracle.unnoticed_away.add(site)
    model.forget()
    model.say(f"{site} is unmounted")
    return True


@move(lambda model: 12 * any(store.away for store in model.stores.values()), after=unmount)
def mount(model):
    away = [store for store in model.stores.values() if store.away]
    for store in away:
        if litter := store.mount():
            model.fault("a bare mount point was written to", store.site, litter)
            if not store.in_s3:
                shutil.rmtree(store.top)
                os.mkdir(store.top)
                store.mount()
        model.oracle.unnoticed_away.discard(store.site)
        model.forget()
        model.say(f"{store.site} is mounted")
    return bool(away) or None


@move(0.7)
def relocate_folder(model):
    """An operator moves a campaign's folder to another disk, and leaves a symlink."""
    if not (site := _site(model, only_directories=True)):
        return None
    store, folders = model.stores[site], model.trees[site].modes
    folder = model.pick(path for path in folders if os.path.dirname(path) == NAME)
    if not folder or store.relocated:
        return None
    store.relocated[folder] = model.world.root / site / "other-disk"
    (store.disk / folder).rename(store.relocated[folder])
    (store.disk / folder).symlink_to(store.relocated[folder])
    model.read_store(site)
    model.say(f"{site}: {folder} moves to another disk, and a symlink leads there")
    return True


def _relocated(model):
    return [store for store in model.stores.values() if store.relocated and not store.away]


@move(lambda model: 12 * bool(_relocated(model)), after=relocate_folder)
def move_folder_back(model):
    stores = _relocated(model)
    for store in stores:
        folder, disk = store.relocated.popitem()
        if not (store.disk / folder).is_symlink():
            model.fault("an operator's symlink was replaced", store.site, folder)
            continue
        (store.disk / folder).unlink()
        disk.rename(store.disk / folder)
        model.read_store(store.site)
        model.say(f"{store.site}: {folder} moves back")
    return bool(stores) or None
