"""Runs a program as if the kernel were RHEL 8's 4.18: later system calls don't exist."""

import ctypes
import errno
import os
import platform
import struct
import sys

LAST_CALL = {"x86_64": 334, "aarch64": 293}[platform.machine()]
LOAD_NUMBER, JUMP_IF_ABOVE, RETURN = 0x20, 0x25, 0x06
FAIL, ALLOW = 0x0005_0000, 0x7FFF_0000
SET_SECCOMP, FILTER, NO_NEW_PRIVILEGES, OLD_UNAME = 22, 2, 38, 0x0002_0000

if __name__ == "__main__":
    steps = [
        (LOAD_NUMBER, 0, 0, 0),
        (JUMP_IF_ABOVE, 0, 1, LAST_CALL),
        (RETURN, 0, 0, FAIL | errno.ENOSYS),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, libc = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None)
    assert libc.personality(OLD_UNAME) >= 0
    assert (
        libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == libc.prctl(SET_SECCOMP, FILTER, program) == 0
    )
    os.execvp(sys.argv[1], sys.argv[1:])
