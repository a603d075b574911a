"""Puts a program on a node through its shell. SFTP would break if the login prints anything."""

import contextlib
import functools
import hashlib
import platform
import re
import secrets
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path

from shotrelay.cancel import POLL_SECONDS, in_background
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError, TemporaryError
from shotrelay.sites import shell
from shotrelay.sites.shell import Shell
from shotrelay.text import printable

_PIECE = 2**20
_KEPT_OUTPUT = 2**12
_ANSWER_SECONDS = 120
_ANSWER = re.compile(rb"shotrelay:([^\n]*)\n")
# It takes a file's name, a size and directories. It names the system, and the first directory that
# has room for the file and lets it run. A missing spool gets ordinary parents.
_CHOOSE = """
    umask 022; name=$1 size=$2 found=; shift 2;
    for d; do
        mkdir -p "${d%/*/*}/" && (umask 077; mkdir -p "$d") && true >"$d/$name" &&
            chmod 700 "$d/$name" && [ -x "$d/$name" ] &&
            head -c "$size" /dev/zero >"$d/$name" && found=$d;
        rm -f "$d/$name";
        if [ -n "$found" ]; then break; fi;
    done;
    echo "shotrelay:$(uname -sm):$found"
"""
# A node that shares this directory may be running the same program, and would crash if NFS
# replaced it. So only a file that differs is replaced.
_RECEIVE = """
    umask 077; part=$1 size=$2 path=$3 answer=;
    mkdir -p "${path%/*}" && echo shotrelay:ready && head -c "$size" >"$part" &&
        [ "$(wc -c <"$part")" -eq "$size" ] && chmod 700 "$part" &&
        { ln "$part" "$path" 2>/dev/null || cmp -s "$part" "$path" || mv -f "$part" "$path"; } &&
        chmod 700 "$path" && answer=done;
    rm -f "$part";
    find "${path%/*}" -name "*.part" -mmin +60 -exec rm -f {} +;
    if [ -n "$answer" ]; then echo "shotrelay:$answer"; fi
"""


def places(site: Site, program: Path) -> list[str]:
    """Where this version of the program may be."""
    return [f"{folder}/{_digest(program)}/{program.name}" for folder in site.tools_dirs]


def from_home(path: str) -> str:
    # A command starts in the home directory.
    return f".{path[1:]}" if path.startswith("~/") else path


def script(text: str, *arguments: str) -> str:
    """The command that has sh run it. It is on one line, which csh needs."""
    return shell.command(["exec", "/bin/sh", "-c", " ".join(text.split()), "sh", *arguments])


def upload(node: Shell, name: str, site: Site, program: Path, key: str) -> str:
    """Returns the program's path. `key` is the setting that names an installed one instead."""
    title, part = site.title(name), f"{secrets.token_hex(8)}.part"
    folders, size = list(map(from_home, site.tools_dirs)), str(program.stat().st_size)
    install = f"install {program.name} there, and set sites.{name}.{key}"
    answer, said = _ask(node, title, script(_CHOOSE, part, size, *folders))
    system, _, found = (answer or b"").partition(b":")
    if (theirs := printable(system).split()) != ["Linux", platform.machine()]:
        raise ShotrelayError(
            f"{title} runs {' '.join(theirs) or f'no shell ({said})'}, "
            f"not Linux {platform.machine()}: {install}",
            Code.AGENT_UNUSABLE,
        )
    if (folder := found.decode(errors="replace")) in folders:
        path = places(site, program)[folders.index(folder)]
        receive = script(_RECEIVE, f"{from_home(path)}.{part}", size, from_home(path))
        answer, said = _ask(node, title, receive, program)
        if answer:
            return path
    raise ShotrelayError(
        f"{title}: can't put {program.name} into {' or '.join(site.tools_dirs)} "
        f"({said or 'programs may not run there'}): set sites.{name}.tools_dir to a writable "
        f"directory in which programs may run, or {install}",
        Code.AGENT_UNUSABLE,
    )


def _ask(
    node: Shell, title: str, command: str, sent: Path | None = None
) -> tuple[bytes | None, str]:
    """The script's answer among whatever the login prints, or else its last errors."""
    pipes = node.run(command)
    errors = in_background(functools.partial(_read, pipes.stderr))

    def next_answer() -> bytes | None:
        printed = in_background(functools.partial(_read, pipes.stdout, _ANSWER))
        found = _ANSWER.search(printed.result(_ANSWER_SECONDS))
        return found and found[1]

    try:
        # Only after its first answer, since the login may read its input too.
        if (answer := next_answer()) and sent:
            with contextlib.suppress(OSError, EOFError), sent.open("rb") as file:
                while piece := file.read(_PIECE):
                    pipes.write(piece)
            answer = next_answer()
    except TimeoutError:
        raise TemporaryError(
            f"{title}: the login doesn't answer: check that the node isn't overloaded, and that "
            "its login doesn't wait for input",
            Code.AGENT_LOST,
        ) from None
    finally:
        wait([errors], POLL_SECONDS)
        with contextlib.suppress(OSError, EOFError):
            pipes.close()
    said = printable(b"; ".join(errors.result().strip().splitlines()[-2:])) if errors.done() else ""
    if not answer and (fault := node.fault(said)):
        raise fault
    return answer, said


def _read(read: Callable[[int], bytes], until: re.Pattern[bytes] | None = None) -> bytes:
    """The end of the output."""
    kept = b""
    with contextlib.suppress(OSError, EOFError):
        while not (until and until.search(kept)) and (data := read(_PIECE)):
            kept = kept[-_KEPT_OUTPUT:] + data
    return kept


@functools.cache
def _digest(program: Path) -> str:
    with program.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
