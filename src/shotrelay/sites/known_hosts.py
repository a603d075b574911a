"""OpenSSH's known_hosts files."""

import contextlib
import fnmatch
from collections.abc import Iterable
from pathlib import Path

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey


def known_keys(name: str, files: Iterable[str]) -> list[paramiko.PKey]:
    """The keys that the files trust for `host` or `[host]:port`."""
    trusted, revoked = [], []
    for file in files:
        for line in _lines(Path(file).expanduser()):
            fields = line.split()
            if len(fields) > 3 and fields[0] == "@revoked":
                revoked += parse_key(" ".join(fields[2:4]))
            elif len(fields) > 2 and fields[0][0] not in "#@" and _matches(name, fields[0]):
                trusted += parse_key(" ".join(fields[1:3]))
    return [key for key in trusted if key not in revoked]


def parse_key(text: str) -> list[paramiko.PKey]:
    """`ssh-ed25519 AAAA...`, or nothing for a kind of key that paramiko can't use."""
    with contextlib.suppress(InvalidHostKey, paramiko.SSHException, ValueError):
        if entry := HostKeyEntry.from_line(f"host {text}"):
            return [entry.key]
    return []


def _matches(name: str, patterns: str) -> bool:
    if patterns.startswith("|1|"):
        return paramiko.HostKeys.hash_host(name, patterns) == patterns
    hits = [
        pattern
        for pattern in patterns.lower().split(",")
        if fnmatch.fnmatchcase(name.lower(), pattern.lstrip("!").replace("[", "[[]"))
    ]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return []
