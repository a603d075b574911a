"""Whether a site's nodes really share its store and its sources."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

from shotrelay.agent.node import Mark, Sees
from shotrelay.cancel import Cancel, together
from shotrelay.codes import Code
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node


def filled(node: Node, sources: Sequence[str], cancel: Cancel) -> set[str]:
    """The directories in which the node sees anything."""
    if not sources:
        return set()
    seen = Sees(sources).call(node.agent, cancel).filled
    return {source for source, any_there in zip(sources, seen, strict=True) if any_there}


def unmounted(seen: Mapping[Node, set[str]]) -> Iterator[tuple[Node, ShotrelayError]]:
    """A source that is empty for all is the scan's affair."""
    by_any = set().union(*seen.values())
    for node, own in seen.items():
        if lacking := by_any - own:
            yield (
                node,
                ShotrelayError(
                    f"{node.title}: {min(lacking)} is empty here, but not at the site's other "
                    "nodes: mount it",
                    Code.UNMOUNTED,
                ),
            )


def apart(first: Node, others: Sequence[Node], cancel: Cancel) -> dict[Node, ShotrelayError]:
    """The `others` to which a lock that `first` holds in the store means nothing.

    Publishing from both would let one remove or overwrite what the other is writing.
    """
    store = first.site.store
    if not store or first.site.store_in_s3 or not others:
        return {}

    def fault(node: Node, lock: str, cancel: Cancel) -> ShotrelayError | None:
        try:
            found = Sees([], lock).call(node.agent, cancel).lock
        except ShotrelayError as error:
            cancel.check()
            return error
        return _explained(node, first, found)

    with _marked(first, f"{store}/.shotrelay", cancel) as lock:
        faults = together(cancel, *(functools.partial(fault, node, lock) for node in others))
        if any(faults):
            # Had it died meanwhile, its lock would be free through no fault of theirs.
            Sees([]).call(first.agent, cancel)
    return {node: error for node, error in zip(others, faults, strict=True) if error}


@contextmanager
def _marked(node: Node, directory: str, cancel: Cancel) -> Iterator[str]:
    with closing(Mark(directory).stream(node.agent, cancel)) as events:
        yield next(events).path


def _explained(node: Node, first: Node, lock: str | None) -> ShotrelayError | None:
    store, other = node.site.store, first.site.node_name
    if lock == "absent":
        return ShotrelayError(
            f"{node.title}: {store} isn't the directory that {other} has there: "
            "mount the one store at every node",
            Code.UNMOUNTED,
        )
    if lock == "free":
        return ShotrelayError(
            f"{node.title}: a lock that {other} holds in {store} doesn't reach this node: "
            "mount the store with flock across nodes",
            Code.UNMOUNTED,
        )
    return None
