"""Cancellation that reaches every thread of a piece of work."""

import contextvars
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from typing import TypeVar, cast

from shotrelay.errors import CancelledError, ShotrelayError

T = TypeVar("T")
U = TypeVar("U")
POLL_SECONDS = 0.2
Chore = Generator[float, None, None]
"""Work that is done again and again. It yields the seconds until its next round."""


class Cancel:
    """Once it or its parent is set, `check` raises. It takes no lock, so a signal may set it."""

    def __init__(self, parent: "Cancel | None" = None) -> None:
        self._parent = parent
        self._error: ShotrelayError | None = None

    def set(self, error: ShotrelayError | None = None) -> None:
        self._error = self._error or error or CancelledError("stopped on request")

    def check(self) -> None:
        if self._parent:
            self._parent.check()
        if self._error:
            raise self._error

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))
            self.check()


def together(cancel: Cancel, *jobs: Callable[[Cancel], T]) -> list[T]:
    """Run the jobs at once. The first that fails stops the others, and its error is raised."""
    shared = Cancel(cancel)
    with ThreadPoolExecutor(max(1, len(jobs))) as pool:
        futures = [pool.submit(job, shared) for job in jobs]
        try:
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
            return [future.result() for future in futures]
        finally:
            shared.set()


def both(cancel: Cancel, one: Callable[[Cancel], T], other: Callable[[Cancel], U]) -> tuple[T, U]:
    """As `together`, for results of two types."""
    return cast(tuple[T, U], tuple(together(cancel, one, other)))


def in_background(work: Callable[[], T]) -> Future[T]:
    """For work that may hang: unlike a pool's thread, it doesn't keep the process from ending."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


@contextmanager
def meanwhile(cancel: Cancel, chore: Chore, timeout: float | None = None) -> Iterator[Cancel]:
    """Runs the chore beside the block. If it fails, the Cancel that the block gets is set.

    At the end the chore is closed, and waited for: at most for `timeout` seconds.
    """
    held, done = Cancel(cancel), threading.Event()

    def run() -> None:
        try:
            with closing(chore):
                for pause in chore:
                    if done.wait(pause):
                        return
        except ShotrelayError as error:
            held.set(error)

    running = in_background(run)
    try:
        yield held
    finally:
        done.set()
        with suppress(TimeoutError):
            running.result(timeout)
