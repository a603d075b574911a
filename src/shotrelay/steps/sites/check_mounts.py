"""Checks that all nodes of a site see the same store and the same sources."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

from shotrelay.agent.node import Mark, Sees
from shotrelay.cancel import Cancel, together
from shotrelay.codes import Code
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node


def filled(node: Node, sources: Sequence[str], cancel: Cancel) -> set[str]:
    """Those of the source directories that are not empty on this node."""
    if not sources:
        return set()
    seen = Sees(sources).call(node.agent, cancel).filled
    return {source for source, any_there in zip(sources, seen, strict=True) if any_there}


def unmounted(seen: Mapping[Node, set[str]]) -> Iterator[tuple[Node, ShotrelayError]]:
    """The nodes on which a source is empty although another node sees files in it.

    The scan reports a source that is empty on all nodes.
    """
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
    """The nodes among `others` that cannot see a lock which `first` holds in the store.

    If such a node published, it could remove or overwrite what another node is writing.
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
            # Raises if `first` has died, which would also have freed the lock.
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
            f"{node.title}: {store} isn't the directory that {other} has at that path: mount the "
            "same store on every node",
            Code.UNMOUNTED,
        )
    if lock == "free":
        return ShotrelayError(
            f"{node.title}: a lock that {other} holds in {store} has no effect on this node: "
            "mount the store so that flock works across nodes",
            Code.UNMOUNTED,
        )
    return None
