"""The sync DAG holds back what seems lost or damaged, and accepts only what a person was shown."""

import pytest

from shotrelay.catalog.scan import answers
from tests.support.world import read, write

pytestmark = pytest.mark.slow
FILES = {f"f{n:02}": b"synthetic %d" % n for n in range(20)}


def configure(world, s3):
    world.directory("tokyo", ["rec"], FILES, name="hit", layout="plain", schedule="manual")


def test_a_run_accepts_what_was_shown_and_nothing_newer(deployment):
    world = deployment.world
    source, store = world.root / "hit-source", world.store("rec", "hit")

    def sync(**conf):
        return deployment.finish("hit", deployment.trigger("hit_sync", **conf))

    def problems():
        return world.sql("SELECT code, key FROM problem WHERE source = 'hit'")

    assert sync() == "success"
    write(source, {"f00": b""})
    assert (sync(), problems()) == ("failed", [("held", b"f00")])

    write(source, {"f01": b""})
    assert (sync(accept_held=True), problems()) == ("failed", [("held", b"f01")])
    assert read(store) == FILES | {"f00": b""}

    for n in range(10, 20):
        (source / f"f{n}").unlink()
    assert sync() == "failed"
    assert ("source_loss", None) in problems()
    with world.context() as ctx, ctx.catalog.transaction() as db:
        shown = answers.asked(db, "hit")
    assert (sync(accept_losses=shown), problems()) == ("success", [])
    assert read(store) == FILES | {"f00": b"", "f01": b""}
