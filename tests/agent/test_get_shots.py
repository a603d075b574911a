"""`get` brings a recorded folder whole or not at all."""

import os
import shutil
from types import SimpleNamespace

import pytest

from shotrelay.admin import get as step
from shotrelay.cancel import Cancel
from shotrelay.domain.selection import Selection
from tests.agent.driver import ENV, contents, flip_bit, revision, write
from tests.agent.shots import FOLDER, bring, hide, show, version

OLD = {"same": b"stays", "d/changed": b"first", "removed": b"goes"}
CHANGES = {"d/changed": b"other"}
NEW = {"same": b"stays"} | CHANGES


@pytest.fixture
def get(tmp_path, monkeypatch):
    """Gets shot 7 into `got`. `meanwhile` runs between the first `find` and its `read`."""

    def run(site, meanwhile=None):
        if "s3" in site.identity:
            for name, value in (ENV | {"AWS_ENDPOINT_URL": site.s3.endpoint}).items():
                monkeypatch.setenv(name, value)
        with step.at_path(str(site.identity["path"])) as store:
            pending = [meanwhile] if meanwhile else []

            def call(op, *args, **fields):
                if op == "read" and pending:
                    pending.pop()()
                return store.node.agent.call(op, *args, **fields)

            node = SimpleNamespace(site=store.node.site, agent=SimpleNamespace(call=call))
            watched = step.OpenStore(node, store.described, store.here)
            order = step.Order(
                "src", Selection(shots=((7, 7),)), tmp_path / "got", None, lambda *_: None
            )
            return dict(step.get(watched, order, Cancel())).get(7, step.Got())

    return run


@pytest.mark.parametrize("any_site", ["files", "volumes", "s3 files"], indirect=True)
def test_a_shot_that_is_replaced_meanwhile_comes_as_one_version(any_site, get, tmp_path):
    site = any_site
    old = bring(site, OLD, "v1", 10)
    show(site, version(old, 10))

    def replace():
        show(site, version({"same": old["same"]} | bring(site, CHANGES, "v2", 20), 20))

    result = get(site, replace)

    # Only a directory of files no longer has the old version where `read` looks.
    expected = NEW if site.identity["format"] == "files" and "s3" not in site.identity else OLD
    assert (result.problems, contents(tmp_path / "got" / FOLDER)) == ({}, expected)
    assert len(result.copies) == len(expected)
    assert os.listdir(tmp_path / "got") == ["db"]


@pytest.mark.parametrize("harm", [lambda path: flip_bit(path, 0), os.unlink])
def test_one_bad_file_keeps_only_its_folder_away(site, get, tmp_path, harm):
    other = "db/7/2/"
    runs = (
        version(bring(site, OLD, "v1", 1), 1),
        version(bring(site, NEW, "v2", 1, folder=other), 1, other),
    )
    show(site, *runs)
    harm(site.shown / FOLDER / "removed")

    problems = get(site).problems

    assert problems.keys() == {f"{FOLDER}removed".encode(), FOLDER.encode()}
    assert "this folder was not written" in problems[FOLDER.encode()]
    assert os.listdir(tmp_path / "got/db/7") == ["2"]
    assert contents(tmp_path / "got" / other) == NEW


def test_a_folder_that_is_there_is_checked_and_never_added_to(site, get, tmp_path):
    folder = tmp_path / "got" / FOLDER
    hollow = hide(site, [revision(99, f"{FOLDER}hollow/", 0, kind="directory", shot=7)], "v0")
    show(site, version([*hollow, *bring(site, NEW, "v1", 1).values()], 1))
    get(site)
    shutil.rmtree(site.shown)
    again = get(site)
    assert (again.problems, len(again.copies)) == ({}, len(NEW))

    for there in (OLD, {"same": NEW["same"]}, NEW | {"d/changed": b"mine!"}):
        shutil.rmtree(folder)
        (folder / "hollow").mkdir(parents=True)
        write(folder, there)
        result = get(site)
        assert "perhaps another version" in result.problems[FOLDER.encode()]
        assert (result.copies, contents(folder)) == ([], there)
