"""What the catalog has recorded of a site's nodes."""

from collections import Counter


def work(world, site, state="verified"):
    query = "SELECT node FROM replica WHERE site = :site AND state = :state"
    return Counter(node for (node,) in world.sql(query, site=site, state=state))


def noted(world):
    return [(p["site"], p["reason"]) for p in world.json("status")["problems"] if not p["blocking"]]
