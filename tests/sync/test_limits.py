"""The plan keeps volumes within what the agent takes, and refuses a file that none can hold."""

import json

import msgspec
import pytest

from shotrelay.agent.values import Revision
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.scan.listing import LONGEST_KEY
from shotrelay.domain.volume_cuts import MOST_DATA, MOST_ENTRIES, Limits, Missing, cut
from shotrelay.steps.deliver.checksums import entry
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan

BOUNDLESS = Limits(size=2**62, image_size=2**62)


@pytest.mark.slow
@pytest.mark.parametrize("length", [127, 1024, LONGEST_KEY])
def test_the_fullest_volume_of_the_worst_keys_fits_its_manifest(length):
    key = b"\x01" * length
    files = (Missing(n, key, 1, None, True) for n in range(MOST_ENTRIES + 1))
    file = File(2**62, key, 2**62, "file", 2**62, 2**62, 0o777, "t" * 100, 2**62, key.decode())
    sealed = msgspec.structs.asdict(entry(file, "m" * 32))
    sealed = {name: sealed[name] for name in Revision.__struct_fields__}
    sealed |= {"key": key.decode(), "blake3": "h" * 64, "offset": 2**62}

    count = len(next(cut(files, BOUNDLESS)).revisions)

    assert count <= MOST_ENTRIES
    assert count * len(json.dumps(sealed)) < 256 * 2**20


def test_no_volume_size_makes_a_volume_that_the_format_cannot_hold():
    files = [Missing(n, b"key", MOST_DATA // 2, None, True) for n in range(2)]

    assert [volume.revisions for volume in cut(files, BOUNDLESS)] == [[0], [1]]


def test_a_file_that_no_volume_holds_is_refused_by_the_plan(world):
    world.site("here")
    world.directory("here", ["here"], {"huge": b"", "small": b"s"})
    with world.context() as ctx:
        scan(ctx, "lhd")
        world.sql("UPDATE revision SET size = :size WHERE key = 'huge'", size=MOST_DATA + 1)
        plan(ctx, "lhd")

    (problem,) = world.json("status", status=1)["problems"]
    assert (problem["key"], "15 TiB" in problem["reason"]) == ("huge", True)
    assert world.sql("SELECT files, size FROM volume") == [(1, 1)]
