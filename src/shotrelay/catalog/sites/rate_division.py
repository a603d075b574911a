"""How a link's one rate is divided between the pairs of nodes that use it."""

from collections.abc import Mapping
from typing import NamedTuple

_TRICKLE = 0.02
"""The share for lower priorities, so that their connections stay open and don't stall."""


class Claim(NamedTuple):
    priority: int
    most_bps: int | None = None
    """None where the pair could use any rate."""


def divide(rate: int, claims: Mapping[str, Claim]) -> dict[str, int]:
    """Serve higher priorities first, and equal ones equally. Unused rate goes to the others."""
    shares = dict.fromkeys(claims, int(_TRICKLE * rate) // len(claims))
    left = rate - sum(shares.values())
    levels = sorted({claim.priority for claim in claims.values()}, reverse=True)
    for level in levels:
        wants = sorted(
            (rate if claim.most_bps is None else max(0, claim.most_bps - shares[pair]), pair)
            for pair, claim in claims.items()
            if claim.priority == level
        )
        for served, (want, pair) in enumerate(wants):
            more = min(want, left // (len(wants) - served))
            shares[pair] += more
            left -= more
    # If no pair can use the rest, share it out, so that they can speed up at once.
    return {pair: share + left // len(claims) for pair, share in shares.items()}
