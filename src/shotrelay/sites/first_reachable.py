"""Chooses one of a site's nodes, without waiting for those that are dead."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

from shotrelay.agent.node import Sees
from shotrelay.cancel import Cancel, in_background
from shotrelay.errors import TemporaryError
from shotrelay.sites.node import Node

Error = TypeVar("Error", bound=BaseException)
_HEAD_START_SECONDS = 2


def choose(openers: Sequence[Callable[[], Node]], sources: list[str]) -> Node:
    """The first node that answers and has every mount, or else the one that lacks the fewest."""
    if len(openers) == 1:
        return openers[0]()
    asked: list[Future[tuple[int, Node]]] = []
    pending: set[Future[tuple[int, Node]]] = set()
    while pending or len(asked) < len(openers):
        if len(asked) < len(openers):
            asked.append(in_background(functools.partial(_look, openers[len(asked)], sources)))
            pending.add(asked[-1])
        done, pending = wait(pending, _HEAD_START_SECONDS, FIRST_COMPLETED)
        for lacking, node in (look.result() for look in done if not look.exception()):
            if not lacking:
                return node
    if answers := [look.result() for look in asked if not look.exception()]:
        return min(answers, key=lambda answer: answer[0])[1]
    raise site_error(fault for look in asked if (fault := look.exception()))


def site_error(faults: Iterable[Error]) -> Error:
    """The error to report for a site. A temporary one wins, since one working node is enough."""
    return max(faults, key=lambda fault: isinstance(fault, TemporaryError))


def _look(opener: Callable[[], Node], sources: list[str]) -> tuple[int, Node]:
    node = opener()
    store = node.site.store and not node.site.store_in_s3
    mounts = [*sources, f"{node.site.store}/.shotrelay"] if store else sources
    return Sees(mounts).call(node.agent, Cancel()).filled.count(False), node
