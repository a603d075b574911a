import shutil

import pytest

from tests.agent.driver import Refused, write


def prepare(site, /, **changes):
    store = site.identity | {"create": True} | changes
    return site.agent.call("prepare", spool=site.spool, store=store)


def test_the_spool_is_private_and_its_use_is_counted(site):
    write(site.spool, {"v/staged/1": b"x" * 100_000})
    assert 100_000 <= prepare(site)["spool_used"] < 200_000
    assert site.spool.stat().st_mode & 0o777 == 0o700


def test_a_store_keeps_its_identity(site):
    assert prepare(site, id=None)["store_id"] == site.identity["id"]


def test_calls_that_race_to_make_a_store_agree_on_its_identity(site, tmp_path):
    store = {"path": tmp_path / "new/store", "site": "nii", "id": None, "create": True}
    calls = [site.agent.start("prepare", spool=site.spool, store=store) for _ in range(8)]
    assert len({site.agent.finish(call)["store_id"] for call in calls}) == 1


def test_no_store_is_made_without_create(site, tmp_path):
    assert prepare(site, path=tmp_path / "new", id=None, create=False)["store_id"] is None
    assert not (tmp_path / "new").exists()


def test_an_unmounted_store_is_refused_and_nothing_is_made(site):
    shutil.rmtree(site.store)
    site.spool.rmdir()
    with pytest.raises(Refused, match=r"^permanent: .*may be unmounted"):
        prepare(site)
    assert not site.store.exists()
    assert not site.spool.exists()


def test_a_store_with_another_identity_is_refused(site):
    with pytest.raises(Refused, match=r"^permanent: .*may be unmounted"):
        prepare(site, id="0" * 32)


def test_the_store_of_another_site_is_refused(site):
    with pytest.raises(Refused, match=r"^permanent: .*site rec, not of nii"):
        prepare(site, site="nii", id=None)


def test_inspect_reports_paths_and_programs_and_changes_nothing(site, plain_agent, tmp_path):
    (tmp_path / "link").symlink_to(site.store)
    site.root.chmod(0o500)
    paths = [tmp_path / "link", tmp_path / "link/new/spool", site.root / "new"]
    found = plain_agent.call("inspect", paths=paths, programs=["sh", "no-such-program"])
    store, missing, locked = found["paths"]
    assert (store["path"], store["store_id"]) == (str(site.store), site.identity["id"])
    assert missing["path"] == str(site.store / "new/spool")
    assert (missing["exists"], missing["writable"], locked["writable"]) == (False, True, False)
    assert found["programs"] == {"sh": shutil.which("sh"), "no-such-program": None}
    assert not (site.store / "new").exists()
