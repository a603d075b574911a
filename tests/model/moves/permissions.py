"""Changes of modes and groups at the source."""

import os
import stat

from tests.model.moves.registry import in_directories, move
from tests.model.trees import TEAM, is_open

# 604 and 705 shut out only the group, and 711 hides the names but not the bytes.
_FILE_MODES = (0o600, 0o600, 0o640, 0o640, 0o604, 0o660, 0o666)
_FOLDER_MODES = (0o700, 0o700, 0o750, 0o750, 0o705, 0o711, 0o777)


def _set(model, path, mode, group):
    whole = model.source.top / path
    os.chown(whole, -1, group)
    whole.chmod(mode)
    model.oracle.note_rewrite(path, model.source)
    model.say(f"{path or 'the top folder'} gets mode {mode:o}, group {group}")
    return True


def _change(model, is_of_kind, modes):
    paths = [path for path, mode in model.source_tree().modes.items() if is_of_kind(mode)]
    # A closed folder near the top leaves few open files to check.
    weights = [len(path.split("/")) ** 2 for path in paths]
    if not paths:
        return None
    (path,) = model.chance.choices(paths, weights)
    return _set(model, path, model.pick(modes), model.chance.choice((os.getegid(), TEAM)))


@move(in_directories(3))
def chmod_file(model):
    return _change(model, stat.S_ISREG, _FILE_MODES)


@move(in_directories(1.5))
def chmod_folder(model):
    return _change(model, stat.S_ISDIR, _FOLDER_MODES)


@move(in_directories(1.5))
def reopen(model):
    modes = model.source_tree().modes
    path = model.pick(path for path, mode in modes.items() if not is_open(mode))
    if path is None:
        return None
    return _set(model, path, 0o755 if stat.S_ISDIR(modes[path]) else 0o644, os.getegid())
