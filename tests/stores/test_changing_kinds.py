"""A name at the source is a file, then a folder, and then a file again."""

import shutil
from pathlib import Path

import pytest

from tests.support.world import write


@pytest.mark.parametrize("layout", ["plain", "imas"])
def test_locate_follows_the_file_and_no_revision_is_lost(world, layout):
    world.site("rec")
    key, other = "iter/3/1/1/a", {"iter/3/1/1/other": b"stays"}
    source = world.directory("rec", ["rec"], {key: b"first"} | other, layout=layout)
    world.run("sync")
    (source / key).unlink()
    write(source, {f"{key}/b": b"in a folder"})
    world.run("sync", "--yes")
    shutil.rmtree(source / key)
    write(source, {key: b"a file again"})

    world.run("sync", "--yes")

    (file,) = world.json("locate", "lhd", "--key", key)["files"]
    assert Path(file["paths"]["rec"]).read_bytes() == b"a file again"
    world.run("audit", "rec", "--full")
