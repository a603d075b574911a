"""Routes: the links from where data is to where it is wanted."""

from collections import deque
from collections.abc import Collection, Iterable

Route = dict[str, str | None]
"""Each site on the way, nearest first, with the site it receives from. The first has none."""


def reachable(links: Iterable[tuple[str, str]], start: str, avoid: Collection[str] = ()) -> Route:
    """The way to every site over the fewest links. In a tie, the earlier link wins."""
    if start in avoid:
        return {}
    pairs = list(links)
    tree: Route = {start: None}
    frontier = deque([start])
    while frontier:
        here = frontier.popleft()
        for sender, receiver in pairs:
            if sender == here and receiver not in tree and receiver not in avoid:
                tree[receiver] = here
                frontier.append(receiver)
    return tree


def leading_to(tree: Route, destinations: Iterable[str]) -> Route:
    """The part of the tree that reaches the destinations, so each link is crossed once."""
    needed: set[str] = set()
    for destination in destinations:
        site: str | None = destination
        while site in tree and site is not None:
            needed.add(site)
            site = tree[site]
    return {site: upstream for site, upstream in tree.items() if site in needed}
