"""Reads a directory tree, and works out from its modes and groups what other users may do."""

import os
import stat
from contextlib import suppress
from typing import NamedTuple

TEAM = 4242 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
"""A group that files at the source may have. Without root, it must be one of ours."""
USERS = {
    "another user": (),
    "a member of the agent's group": (os.getegid(),),
    "a member of the source's group": (TEAM,),
}
EVERYTHING = frozenset((user, right) for user in USERS for right in ("read", "list"))
"""To `list` a file is to find its name in its folder."""


class Item(NamedTuple):
    data: bytes
    """A symlink's is its target."""
    rights: frozenset = frozenset()


class Tree(NamedTuple):
    items: dict[str, Item]
    modes: dict[str, int]
    """Of files and folders. The top is ``."""


def read_tree(top, follow=()):
    """Every user can reach the folder that `top` is in. Only the symlinks `follow` are followed."""
    tree = Tree({}, {})

    def visit(path, entering, listing):
        whole = os.path.join(top, path)
        status = os.stat(whole) if path in follow else os.lstat(whole)
        listed = {(user, "list") for user in listing}
        if stat.S_ISLNK(status.st_mode):
            rights = listed | {(user, "read") for user in entering}
            tree.items[path] = Item(os.fsencode(os.readlink(whole)), frozenset(rights))
            return
        tree.modes[path] = status.st_mode
        readers = _allowed(entering, status, stat.S_IROTH)
        if stat.S_ISREG(status.st_mode):
            with open(whole, "rb") as file:
                rights = listed | {(user, "read") for user in readers}
                tree.items[path] = Item(file.read(), frozenset(rights))
        elif stat.S_ISDIR(status.st_mode):
            inside = _allowed(entering, status, stat.S_IXOTH)
            for name in sorted(os.listdir(whole)):
                # A spool is read while it is in use.
                with suppress(FileNotFoundError):
                    visit(os.path.join(path, name), inside, readers)

    if os.path.exists(top):
        visit("", list(USERS), ())
    return tree


def _allowed(users, status, bit):
    """A member of the file's group has the group's rights, even where others have more."""
    return [
        user
        for user in users
        if status.st_mode & (bit << 3 if status.st_gid in USERS[user] else bit)
    ]


def is_open(mode):
    needed = 0o055 if stat.S_ISDIR(mode) else 0o044
    return mode & needed == needed
