"""A copy is never more open than its source. Other users really try to read it."""

import os
import shlex
import shutil
import stat
import subprocess

import pytest

from shotrelay.agent.client import Agent as Client
from shotrelay.catalog.audit import findings
from shotrelay.errors import TemporaryError
from shotrelay.steps.audit.close_copies import close_delivered
from shotrelay.steps.scan.scan import scan
from tests.agent.driver import Agent
from tests.support.needs import need_program, need_root
from tests.support.steps import deliver, pack_the_first
from tests.support.world import shots, write

pytestmark = pytest.mark.slow

STAFF, STRANGERS = 4242, 4343
OPEN = shots([948600, 948601], diagnostics=["Bolometer"])
SECRET = shots([948600, 948601], diagnostics=["Secret"], seed=2)
FOLDER = "2025-26th/Secret"
FORMATS = pytest.mark.parametrize("store_format", ["files", "volumes"])


def as_user(group):
    need_root("to be another user")
    setpriv = need_program("setpriv", "util-linux")
    return [setpriv, "--reuid=4141", f"--regid={group}", "--clear-groups"]


def seen(top, group=STRANGERS):
    """Every name and every byte below `top` that a member of the group gets at."""
    argv = ["find", top, "-print", "-type", "f", "-exec", "cat", "{}", "+"]
    return subprocess.run([*as_user(group), *argv], capture_output=True, cwd="/").stdout


def shows(top, files, group=STRANGERS):
    """Whether all of the files' names and bytes show. Only some of them is never right."""
    everything = seen(top, group)
    found = {os.path.basename(key).encode() in everything for key in files}
    found |= {data in everything for data in files.values()}
    assert len(found) == 1
    return found.pop()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_up(store):
    """As earlier versions left a store."""
    shutil.rmtree(store / ".shotrelay/excerpts", ignore_errors=True)
    for path in store.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)


@pytest.fixture
def top(world):
    return world.root / "rec/store"


@pytest.fixture
def stranger(agent_binary, tmp_path):
    """Another user's agent."""
    agent = Agent(shutil.copy(agent_binary, tmp_path), as_user(STRANGERS))
    yield agent
    agent.kill()


def found_by(agent, top, shot):
    """What `get --store` would bring, once the store's own check has passed."""
    store = {"path": top}
    argv = [*agent.process.args[:-1], "check", top]
    checked = subprocess.run(argv, capture_output=True, text=True, cwd="/")
    assert (checked.returncode, checked.stdout) == (0, ""), checked.stderr
    files = agent.call("find", store=store, source="lhd", selection={"shots": [[shot, shot]]})[
        "files"
    ]
    assert agent.call("read", store=store, source="lhd", files=files, into=None)["left_out"] == []
    return [held["file"]["key"] for held in files]


@FORMATS
def test_a_closed_folder_stays_closed_and_the_rest_can_be_had(world, top, stranger, store_format):
    world.site("rec", store_format=store_format)
    source = world.directory("rec", ["rec"], OPEN | SECRET)
    (source / FOLDER).chmod(0o700)
    world.run("sync")
    newer = shots([948600], diagnostics=["Secret"], seed=1)
    write(source, newer)
    world.run("sync")

    assert shows(top, OPEN)
    assert not shows(top, SECRET) and not shows(top, newer)
    assert not shows(world.spool("rec"), OPEN)
    assert found_by(stranger, top, 948600) == [min(OPEN)]
    assert world.json("audit", "rec", "--full")["too_open"] == []


@FORMATS
@pytest.mark.parametrize("store_group", [None, STAFF])
def test_a_groups_rights_need_store_group(world, top, store_format, store_group):
    need_root("to give files to any group")
    # The source's setting wins over the site's.
    of_site, of_source = ({"store_group": n} if store_group else {} for n in (STRANGERS, STAFF))
    world.site("rec", store_format=store_format, **of_site)
    source = world.directory("rec", ["rec"], OPEN | SECRET, **of_source)
    for key in OPEN | SECRET:
        (source / key).chmod(0o666 if key in OPEN else 0o640)
    world.run("sync")

    assert shows(top, OPEN) and not shows(top, SECRET)
    assert shows(top, SECRET, store_group or os.getegid()) == bool(store_group)
    writable = 0o002 if store_group else 0o022
    assert [path for path in top.rglob("*") if mode(path) & writable] == []


@pytest.mark.parametrize("store_mode", [None, "644"])
def test_a_bucket_that_needs_credentials_is_private(world, top, s3, monkeypatch, store_mode):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "local")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "very-secret")
    world.site("rec")
    keys = {"store_mode": store_mode} if store_mode else {}
    world.bucket(s3, "rec", ["rec"], SECRET, anonymous=False, **keys)
    world.run("sync")
    world.run("get", "lhd", "--shot", 948600, "--store", top, "--into", world.root / "got")

    assert shows(top, SECRET) == bool(store_mode)
    assert shows(world.root / "got", {min(SECRET): SECRET[min(SECRET)]}) == bool(store_mode)
    open_up(top)
    assert bool(world.json("audit", "rec", "--repair")["too_open"]) != bool(store_mode)
    assert shows(top, SECRET) == bool(store_mode)


@pytest.mark.parametrize("keys", [{}, {"store_mode": "644"}])
def test_only_a_folder_that_shotrelay_closed_is_opened_for_an_open_file(world, top, keys):
    world.site("rec", **keys)
    files = {"ours/closed": b"1", "theirs/open": b"2", "theirs-too/closed": b"3"}
    source = world.directory("rec", ["rec"], files, layout="plain")
    for key in ("ours/closed", "theirs-too/closed"):
        (source / key).chmod(0o600)
    world.run("sync")
    (top / "lhd/theirs").chmod(0o750)
    (top / "lhd/theirs-too").chmod(0o700)
    write(source, {f"{name}/new": b"4" for name in ("ours", "theirs", "theirs-too")})
    world.run("sync")

    modes = [mode(top / "lhd" / name) for name in ("ours", "theirs", "theirs-too")]
    assert modes == [0o755, 0o750, 0o700]


@pytest.mark.parametrize(
    ("closed", "keys"), [(FOLDER, {}), ("", {}), ("", {"campaigns": 26}), ("..", {})]
)
def test_copies_close_with_a_folder_that_keeps_the_agent_out_too(
    world, top, agent_binary, closed, keys
):
    agent = world.root / "agent"
    argv = shlex.join([*as_user(STAFF), shutil.copy(agent_binary, world.root)])
    agent.write_text(f'#!/bin/sh\nexec {argv} "$@"\n')
    agent.chmod(0o755)
    top.parent.mkdir()
    os.chown(top.parent, 4141, STAFF)
    world.site("rec", agent_path=str(agent))
    write(source := world.root / "above/source", OPEN | SECRET)
    world.directory("rec", ["rec"], url=str(source), **keys)
    world.run("sync")

    (source / closed).chmod(0o700)
    world.run("sync", status=1)

    assert {mode(top / "lhd" / key) for key in SECRET} == {0o600}
    assert {mode(top / "lhd" / key) for key in OPEN} == {0o644 if closed == FOLDER else 0o600}
    (source / closed).chmod(0o755)
    assert world.json("sync")["files"] == 0
    assert {mode(top / "lhd" / key) for key in OPEN | SECRET} == {0o644}


@FORMATS
def test_a_sync_follows_a_chmod_and_a_paused_site_catches_up(world, top, stranger, store_format):
    world.site("rec", store_format=store_format)
    world.site("nii", store_format=store_format)
    world.link("rec", "nii")
    source = world.directory("rec", ["rec", "nii"], OPEN | SECRET)
    world.run("sync")
    newer = shots([948600], diagnostics=["Secret"], seed=1)
    write(source, newer)
    world.run("sync")
    assert shows(top, SECRET | newer)
    open_up(top)

    (source / FOLDER).chmod(0o700)
    world.run("pause", "nii")
    assert world.json("sync", status=None)["files"] == 0
    assert not shows(top, SECRET) and not shows(top, newer)
    world.run("get", "lhd", "--shot", 948600, "--site", "rec", "--into", world.root / "got")
    assert not shows(world.root / "got", newer)
    if store_format == "files":
        assert shows(top, OPEN)
        assert found_by(stranger, top, 948600) == [min(OPEN)]

    world.run("resume", "nii")
    world.run("sync")
    assert not shows(world.root / "nii/store", SECRET)
    assert world.sql("SELECT * FROM mode_change") == []
    assert world.json("audit", "nii", "--full")["too_open"] == []

    (source / FOLDER).chmod(0o755)
    world.run("sync")
    assert shows(top, OPEN | SECRET | newer)
    assert found_by(stranger, top, 948600) == [min(OPEN), min(SECRET)]


@pytest.mark.parametrize("wanted", [{"replicate_to": []}, {"campaigns": "7"}])
def test_copies_that_no_rule_wants_any_more_still_close(world, top, wanted):
    world.site("rec")
    source = world.directory("rec", ["rec"], OPEN | SECRET | {"2003_7th/old": b"old"})
    world.run("sync")
    world.settings["sources"]["lhd"] |= wanted
    write(source, unwanted := shots([948602], diagnostics=["Bolometer"]))

    (source / FOLDER).chmod(0o700)
    world.run("sync")

    assert shows(top, OPEN) and not shows(top, SECRET) and not shows(top, unwanted)


def test_a_catalog_from_a_backup_closes_copies_but_opens_none(world, top):
    world.site("rec")
    source = world.directory("rec", ["rec"], OPEN | SECRET)
    (source / FOLDER).chmod(0o700)
    world.run("sync")
    backup = world.json("catalog", "backup")["path"]
    write(source, shots([948602]))
    world.run("sync")
    world.run("catalog", "restore", backup, "--replace")
    (source / FOLDER).chmod(0o755)
    (source / "2025-26th/Bolometer").chmod(0o700)

    world.run("sync", status=1)
    assert not shows(top / "lhd", SECRET) and not shows(top / "lhd", OPEN)

    world.run("catalog", "rebuild")
    world.run("sync")
    assert shows(top, SECRET)


def test_a_file_that_closes_on_its_way_is_closed_without_a_whole_sync(world, top):
    """As at the end of a live plan, which follows no other change of modes."""
    world.site("rec")
    closing = {"folder/minutes": b"what was said"}
    source = world.directory("rec", ["rec"], {"open": b"open"} | closing, layout="plain")
    with world.context() as ctx:
        pack_the_first(ctx)
        (source / "folder").chmod(0o700)
        scan(ctx, "lhd")
        ((replica, plan),) = world.sql("SELECT replica.id, plan_id FROM replica, volume")
        deliver(ctx, replica)
        assert shows(top, closing)

        assert close_delivered(ctx, "lhd", plan) == {}

    assert not shows(top, closing)


def test_a_retired_source_may_vanish(world):
    world.site("rec")
    source = world.directory("rec", ["rec"], OPEN)
    world.run("sync")
    world.settings["sources"]["lhd"]["replicate_to"] = []
    shutil.rmtree(source)

    assert "Couldn't look at the modes" in world.run("sync").err


def test_a_folder_that_is_only_open_for_a_deleted_file_hides_new_names(world, top):
    world.site("rec")
    source = world.directory("rec", ["rec"], OPEN | {f"{FOLDER}/948600-948699/deleted": b"open"})
    world.run("sync")
    (source / FOLDER / "948600-948699/deleted").unlink()
    (source / FOLDER).chmod(0o700)
    write(source, SECRET)
    world.run("sync", "--yes")

    assert shows(top, OPEN) and not shows(top, SECRET)


@FORMATS
def test_the_audit_names_what_is_too_open_and_repair_closes_it(
    world, top, monkeypatch, store_format
):
    world.site("rec", store_format=store_format)
    source = world.directory("rec", ["rec"], OPEN | SECRET)
    world.run("sync")
    newer = shots([948600], diagnostics=["Secret"], seed=1)
    write(source, newer)
    (source / FOLDER).chmod(0o700)
    world.run("sync")
    open_up(top)
    monkeypatch.setattr(findings, "MOST_OTHERS", 2)

    named = world.json("audit", "rec", status=1)["too_open"]

    # Two receipts, and either two images, or two files, two folders and superseded/.
    assert len(named) == len(set(named)) == (7 if store_format == "files" else 4)
    assert (f"{top}/lhd/{FOLDER}/" in named) == (store_format == "files")
    codes = world.sql("SELECT code, count(*) FROM problem GROUP BY 1 ORDER BY 1")
    assert codes == [("more_damage", 1), ("too_open", 2)]
    assert shows(top, SECRET)

    assert world.json("audit", "rec", "--repair")["moved_files"] == 0
    assert not shows(top, SECRET) and not shows(top, newer)
    assert world.sql("SELECT * FROM problem") == []
    assert world.json("audit", "rec")["too_open"] == []


@FORMATS
def test_a_whole_shot_is_closed_with_its_record(world, top, store_format):
    world.site("rec", store_format=store_format)
    first, second = (
        {f"iter/3/{shot}/1/{name}-{shot}.h5": os.urandom(99) for name in ("master", "core")}
        for shot in (105027, 105028)
    )
    source = world.directory("rec", ["rec"], first | second, layout="imas", marker="DONE")
    write(source, {f"iter/3/{shot}/1/DONE": b"" for shot in (105027, 105028)})
    (source / "iter/3/105028").chmod(0o700)
    world.run("sync")
    assert shows(top, first) and not shows(top, second)

    (source / "iter/3/105027").chmod(0o700)
    world.run("sync")
    assert not shows(top, first)


def test_a_shots_next_version_keeps_its_folder_as_a_person_closed_it(world, top):
    world.site("rec")
    run = "iter/3/105027/1"
    files = {f"{run}/master.h5": b"1"}
    source = world.directory("rec", ["rec"], files, layout="imas", settle="0s")
    world.run("sync")
    (top / "lhd" / run).chmod(0o750)
    write(source, {f"{run}/master.h5": b"22"})
    world.run("sync")

    assert (top / "lhd" / run / "master.h5").read_bytes() == b"22"
    assert mode(top / "lhd" / run) == 0o750


def test_adopt_closes_the_copies_that_it_takes(world, top, stranger):
    world.site("rec")
    source = world.directory("rec", ["rec"], OPEN | SECRET)
    shutil.copytree(source, top / "lhd")
    (source / FOLDER).chmod(0o700)
    world.run("adopt", "lhd", "--site", "rec", status=None)

    assert shows(top, OPEN) and not shows(top, SECRET)
    assert found_by(stranger, top, 948601) == [max(OPEN)]


@pytest.mark.parametrize("lost", [1, 8])
def test_files_whose_loss_is_in_question_keep_no_folder_open(world, top, lost):
    secret = shots(range(948600, 948610), diagnostics=["Secret"], seed=2)
    world.site("rec")
    source = world.directory("rec", ["rec"], OPEN | secret)
    world.run("sync")
    for key in sorted(secret)[:lost]:
        (source / key).unlink()
        write(source, {f"{key}/inside": b"in its place"})
    (source / FOLDER).chmod(0o700)

    world.run("sync", status=1)

    assert shows(top, OPEN)
    assert not shows(top, secret)


def test_a_lost_connection_while_copies_are_closed_is_tried_again(world, monkeypatch, no_waits):
    world.site("rec")
    source = world.directory("rec", ["rec"], SECRET)
    (source / FOLDER).chmod(0o700)
    stream, cut = Client.stream, []

    def cut_once(agent, op, *args, **arguments):
        if op == "audit_modes" and not cut:
            cut.append(op)
            raise TemporaryError("rec: lost the connection to the agent")
        return stream(agent, op, *args, **arguments)

    monkeypatch.setattr(Client, "stream", cut_once)

    assert world.json("sync")["problems"] == []
    assert cut


@FORMATS
def test_a_folder_that_was_away_behind_a_link_closes_when_it_is_back(world, top, store_format):
    world.site("rec", store_format=store_format)
    source = world.directory("rec", ["rec"], SECRET)
    world.run("sync")
    (folder,) = world.store("rec").iterdir()
    folder.symlink_to(elsewhere := folder.rename(world.root / "elsewhere"))
    (source / FOLDER).chmod(0o700)

    assert [one["code"] for one in world.json("sync", status=1)["problems"]] == ["too_open"]

    folder.unlink()
    elsewhere.rename(folder)
    world.run("sync")
    assert {mode(path) for path in folder.rglob("*") if path.is_file()} == {0o600}


def test_a_replaced_copy_does_not_outlast_the_closing_of_its_file(world, top):
    world.site("rec")
    source = world.directory("rec", ["rec"], OPEN | SECRET)
    world.run("sync")
    write(source, shots([948600], diagnostics=["Secret"], seed=1))
    world.run("sync")
    (source / min(SECRET)).chmod(0o600)

    world.run("sync")

    (kept,) = (top / ".shotrelay/superseded").rglob("*.zip")
    assert kept.read_bytes() == SECRET[min(SECRET)]
    assert kept.read_bytes() not in seen(top, STRANGERS)
