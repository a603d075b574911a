"""A preset's input, and the command that it builds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from shotrelay.agent.node import Inspect, Run
from shotrelay.cancel import Cancel
from shotrelay.codes import Code
from shotrelay.engines.interface import Ends
from shotrelay.errors import ShotrelayError, TemporaryError
from shotrelay.sites import Node
from shotrelay.text import printable

STALL_SECONDS = 120
CONNECT_SECONDS = 30


def is_plain_path(path: str) -> bool:
    """Whether a path that one node has named may go into a tool's arguments on another."""
    return bool(re.fullmatch(r"/|(/\.?\w[\w.@+-]*)+", path))


@dataclass(frozen=True)
class ImageCopy:
    """One image to copy, from a path at the sender to a path at the receiver."""

    ends: Ends
    source: str
    target: str
    size: int
    cancel: Cancel

    @property
    def rate_kib(self) -> int:
        return max(1, self.ends.link.rate // 8 // 1024)

    @property
    def is_local(self) -> bool:
        return self.ends.sender.ssh is None and self.ends.receiver.ssh is None

    def need(self, node: Node, package: str, *names: str) -> str:
        """The path of the first of these programs that the node has."""
        found = Inspect(programs=names).call(node.agent, self.cancel).programs
        for name in names:
            if path := found.get(name):
                return path if is_plain_path(path) else name
        raise ShotrelayError(
            f"{node.title}: {self.ends.link.name} needs {names[0]}, which is missing: "
            f"install it there (Debian's package is {package})",
            Code.PROGRAM_MISSING,
        )


@dataclass(frozen=True)
class KnownError:
    """A failure that is recognised by a line of the tool's output."""

    pattern: str
    fix: str
    kind: type[ShotrelayError] = ShotrelayError


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """Written to a private directory while it runs. `{files}` in argv names that."""
    script: str = ""
    """If there is one, sh runs it in that directory, with argv as its arguments."""
    resumes: bool = False
    """The tool writes the part in order, and can resume from its end."""
    known_errors: Sequence[KnownError] = ()

    def run(self, spool: str, lock: str) -> Run:
        argv = self.argv
        if self.script:
            argv = ["sh", "-ec", f'cd "$1"; shift\n{self.script}', "sh", "{files}", *argv]
        return Run(spool, argv, self.env, self.files, lock)

    def failure(self, site: str, status: int, output: str) -> ShotrelayError:
        """The error for a failed run. A failure that isn't recognised counts as temporary."""
        ended = f"{site}: {PurePosixPath(self.argv[0]).name} ended with status {status}"
        lines = [line.strip() for line in output.splitlines() if line.strip()]
        for known in self.known_errors:
            for line in lines:
                if re.search(known.pattern, line, re.IGNORECASE):
                    return known.kind(
                        f"{ended} ({printable(line)}): {known.fix}", Code.ENGINE_FAILED
                    )
        said = printable("; ".join(lines[-3:])) or "it gave no reason"
        return TemporaryError(
            f"{ended}: {said}: if this repeats, test the link with `shotrelay doctor`",
            Code.ENGINE_FAILED,
        )
