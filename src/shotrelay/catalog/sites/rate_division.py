"""How a link's one rate is divided between the pairs of nodes that use it."""

from collections.abc import Mapping
from typing import NamedTuple

_TRICKLE = 0.02
"""For all that is overtaken, so that its connections stay open and nothing stalls."""


class Claim(NamedTuple):
    priority: int
    most_bps: int | None = None
    """None where the pair could use any rate."""


def divide(rate: int, claims: Mapping[str, Claim]) -> dict[str, int]:
    """The more urgent first, and equals equally. What one can't use goes to the others."""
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
    # Where all are held back, the rest lets them speed up at once when they can.
    return {pair: share + left // len(claims) for pair, share in shares.items()}
