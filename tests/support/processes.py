"""The processes that a test has started, known by its directory in their arguments or as cwd."""

import contextlib
import os
import re
import signal
from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    pid: int
    argv: tuple[str, ...]

    def signal(self, number=signal.SIGKILL):
        """Whether it was still there."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)
            return True
        return False


def under(root):
    """The living ones. A zombie has neither arguments nor a cwd."""
    inside, found = re.compile(re.escape(str(root)) + "(/|$)"), []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as file:
            argv = tuple(file.read().rstrip("\0").split("\0"))
            places = (*argv, os.readlink(f"/proc/{pid}/cwd"))
            if pid != os.getpid() and any(map(inside.match, places)):
                found.append(Process(pid, argv))
    return found


def in_role(root, role, site=None):
    def plays(argv):
        return {
            "agent": argv == (f"{root}/{site}/agent", "serve"),
            "engine": argv[1:] == ("engine", f"{root}/{site}/spool"),
            "s5cmd": argv[0] == f"{root}/s5cmd",
            "postgres": argv[0].endswith("/bin/postgres"),
            "backend": argv[0].startswith("postgres: shotrelay "),
        }[role]

    return [process for process in under(root) if plays(process.argv)]
