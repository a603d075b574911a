"""Lists many folders at once, in bounded memory."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator

from shotrelay.cancel import POLL_SECONDS, Cancel
from shotrelay.errors import ShotrelayError
from shotrelay.sources.interface import Batch

AT_ONCE = 16
_MOST_WAITING = 10_000

HandOver = Callable[[str], bool]
"""Gives a folder to another thread. Returns False if too many are already waiting."""
Walk = Callable[[str, HandOver, Cancel], Iterator[Batch]]


def fan_out(walk: Walk, folders: Iterable[str], cancel: Cancel) -> Generator[Batch]:
    """The batches of every walk, in no order. The first walk that fails stops the others."""
    waiting, running, shared = deque(folders), 0, Cancel(cancel)
    results: queue.Queue[Batch | Exception | None] = queue.Queue(AT_ONCE)

    def hand_over(folder: str) -> bool:
        if room := len(waiting) < _MOST_WAITING:
            waiting.appendleft(folder)
        return room

    def give(result: Batch | Exception | None) -> None:
        while True:
            shared.check()
            with contextlib.suppress(queue.Full):
                return results.put(result, timeout=POLL_SECONDS)

    def run(folder: str) -> None:
        # Once it is cancelled, nobody listens.
        with contextlib.suppress(ShotrelayError):
            try:
                for batch in walk(folder, hand_over, shared):
                    give(batch)
                give(None)
            except Exception as error:
                give(error)

    try:
        while waiting or running:
            while waiting and running < AT_ONCE:
                # A request that hangs must not hold up the process's exit.
                threading.Thread(target=run, args=[waiting.popleft()], daemon=True).start()
                running += 1
            cancel.check()
            try:
                result = results.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            if result is None:
                running -= 1
            else:
                yield result
    finally:
        shared.set()
