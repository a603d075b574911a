"""Moving, restoring, pruning and evicting on a real scheduler."""

import shutil

import pytest

from tests.support.world import read, write
from tests.upkeep.sites import OLD

pytestmark = pytest.mark.slow


def configure(world, s3):
    world.site("annex")
    world.link("tokyo", "annex")
    world.directory("tokyo", [], OLD, name="kept", schedule="manual")


def test_each_shows_what_it_would_do_and_is_recorded_under_the_users_name(deployment):
    world, source = deployment.world, deployment.world.root / "kept-source"

    def run(kind, answer=None, **conf):
        started = deployment.trigger(f"kept_{kind}", **conf)
        question = answer and deployment.answer(f"kept_{kind}", started, "approve", answer)
        return deployment.finish("kept", started, kind), question

    assets = deployment.airflow.api("GET", "/assets", params={"uri_pattern": "annex/kept"})
    assert [asset["uri"] for asset in assets["assets"]] == ["shotrelay://annex/kept"]
    world.run("backfill", "kept", "--to", "annex")
    write(source, revised := {min(OLD): b"revised" * 400})
    world.run("sync", "kept")

    state, question = run("move", "Approve", **{"from": "annex", "to": "rec"})
    assert (state, "Move 6 files (14.8 kB)" in question) == ("success", True)
    assert (read(world.store("annex", "kept")), read(world.store("rec", "kept"))) == (
        {},
        OLD | revised,
    )

    shutil.rmtree(source)
    assert run("restore", yes=True, most_files=5, **{"from": "rec"})[0] == "failed"
    assert run("restore", yes=True, **{"from": "rec"})[0] == "success"
    assert read(source) == OLD | revised
    assert run("prune", site="rec", older_than="0", yes=True)[0] == "success"
    assert run("evict", site="rec", min_copies=0, shot="7001", yes=True)[0] == "failed"
    assert run("evict", "Reject", site="rec", min_copies=0)[0] == "failed"
    assert read(world.store("rec", "kept")) == OLD | revised
    assert run("evict", site="rec", min_copies=0, yes=True)[0] == "success"
    assert read(world.store("rec", "kept")) == {}

    events = world.sql(
        "SELECT action FROM v_history WHERE source = 'kept' AND \"by\" = 'admin' ORDER BY at"
    )
    assert [action for (action,) in events] == [
        "approve",
        "move",
        "restore",
        "prune",
        "reject",
        "evict",
    ]
