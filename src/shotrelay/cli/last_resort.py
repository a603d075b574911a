"""Turns an exception that nothing else has handled into one line on stderr."""

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Iterator

from shotrelay.errors import shortage
from shotrelay.text import printable


@contextlib.contextmanager
def no_tracebacks() -> Iterator[None]:
    """Covers every thread. A failure of the block ends the process with status 1."""
    # Python sets a stream to None if the caller has closed it.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    threading.excepthook = lambda failure: _report(failure.exc_value)
    sys.unraisablehook = lambda failure: _report(failure.exc_value)
    try:
        try:
            yield
        finally:
            _flush_output()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        _report(error)
        sys.exit(1)


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        # Otherwise Python would try again when it exits, and print the exception.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(1)  # The reader, such as `head`, has all that it wants.
        raise


def _report(error: BaseException | None) -> None:
    if error is not None and not isinstance(error, SystemExit):
        with contextlib.suppress(OSError):
            print(printable(f"shotrelay: {_explain(error)}"), file=sys.stderr)


def _explain(error: BaseException) -> str:
    if line := _shortage(error):
        return line
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"can't write {error.filename or 'the output or a file'}: {error.strerror}: "
            "free some space or inodes on its disk (see `df -h` and `df -i`)"
        )
    if isinstance(error, OSError) and error.filename:
        return f"can't use {error.filename}: {error.strerror}: check the path and its permissions"
    return f"unexpected {type(error).__name__}. This is a bug: please report it. {_details(error)}"


def _shortage(error: BaseException) -> str | None:
    """Libraries often wrap the error that names what ran out, so this follows the chain."""
    if found := shortage(error):
        return f"{found.cause}: {found.fix}"
    return _shortage(error.__context__) if error.__context__ else None


def _details(error: BaseException) -> str:
    """They go into a private file, since an exception's text may contain a password."""
    try:
        import tempfile
        import traceback

        handle, path = tempfile.mkstemp(prefix="shotrelay-bug-", suffix=".txt")
        with open(handle, "w", errors="backslashreplace") as file:
            traceback.print_exception(error, file=file)
    except (OSError, MemoryError, ImportError):
        return "To save its details, set TMPDIR to a directory with free space, and try again"
    return f"Its details are in {path}"
