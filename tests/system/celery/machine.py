"""Runs a command as on a machine of its own, inside new mount, PID and UTS namespaces.

    machine.py NAME HOME HIDDEN[:HIDDEN...] CODE[:CODE...] COMMAND...

It keeps its home, and may read the code. Every other place where a test writes is empty.
"""

import os
import socket
import subprocess
import sys


def mount(*args, **options):
    subprocess.run(["mount", "--no-canonicalize", *args], check=True, **options)


name, home, hidden, code, *command = sys.argv[1:]
socket.sethostname(name)
kept = {path: os.open(path, os.O_PATH) for path in sorted({home, *code.split(":")})}
for path in sorted(hidden.split(":")):
    os.makedirs(path, exist_ok=True)
    mount("-t", "tmpfs", "tmpfs", path)
for path, handle in kept.items():
    os.makedirs(path, exist_ok=True)
    mount("--bind", f"/proc/self/fd/{handle}", path, pass_fds=[handle])
    mount("-o", f"remount,bind,{'rw' if path == home else 'ro'}", path)
os.chdir(home)
os.execv(command[0], command)
