"""S3 sources, on a real S3 server and the real s5cmd."""

import pytest

from shotrelay.catalog.delivery import admission
from shotrelay.embedded import synthetic
from shotrelay.embedded.process import free_port
from shotrelay.errors import ShotrelayError
from shotrelay.steps.deliver.stage import stage
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.support.s3_proxy import put_in_parts
from tests.support.world import assert_same_tree, flip, read, shots, write


def admitted(ctx):
    scan(ctx, "lhd")
    plan(ctx, "lhd")
    with ctx.catalog.transaction() as db:
        (replica,) = admission.admit(db, admission.of_sources(["lhd"]))
    return replica


def test_the_synthetic_bucket_arrives_over_ssh_and_the_native_engine(world, s3, sshd):
    files = dict(synthetic.archive())
    world.site("tokyo", sshd=sshd, store=False)
    world.site("rec", sshd=sshd)
    world.link("tokyo", "rec")
    world.bucket(s3, "tokyo", ["rec"], files, volume_size="5MB")
    write(world.root / "expected", files)

    report = world.json("sync")

    assert (report["files"], report["bytes"]) == (len(files), sum(map(len, files.values())))
    assert_same_tree(world.root / "expected", world.store("rec"))
    assert world.spooled() == []
    coverage = world.json("status")["coverage"]
    assert [row["campaign"] for row in coverage] == ["7", "26", None]
    assert all(row["verified_bytes"] == row["wanted_bytes"] > 0 for row in coverage)


def test_a_second_night_fetches_only_what_has_a_new_etag(world, s3):
    files = shots(range(5))
    world.site("here")
    world.bucket(s3, "here", ["here"], files)
    world.run("sync")
    same, revised, *_ = files
    world.bucket(s3, "here", ["here"], {same: files[same], revised: b"revised", "new": b"new"})

    assert world.json("sync")["files"] == 2
    assert world.json("sync")["volumes"] == 0

    assert read(world.store("here")) == files | {revised: b"revised", "new": b"new"}
    modified = s3.client.head_object(Bucket=s3.bucket, Key="new")["LastModified"]
    assert (world.store("here") / "new").stat().st_mtime == modified.timestamp()


@pytest.mark.slow
def test_keys_are_taken_below_the_prefix(world, s3):
    world.site("here")
    objects = {"lhd/": b"", "lhd/a": b"a", "lhd/folder/": b"", "lhd2/b": b"b"}
    world.bucket(s3, "here", ["here"], objects, url=f"s3://{s3.bucket}/lhd/")

    assert world.json("sync")["files"] == 1

    assert sorted(path.name for path in world.store("here").iterdir()) == ["a", "folder"]
    assert (world.store("here") / "folder").is_dir()


def test_folders_are_found_and_listed_at_any_depth(world, s3):
    keys = ["a/b/c/1", "a/b/c/d/2", "a/b/cc/3", "a/b/file", "a/b//4", "z/5"]
    world.site("here")
    objects = {f"lhd/{key}": b"x" for key in keys}
    world.bucket(s3, "here", ["here"], objects, url=f"s3://{s3.bucket}/lhd")

    with world.context() as ctx:
        bucket = ctx.sources.bucket("lhd")
        top, deep = (bucket.children(folder, ctx.cancel) for folder in (b"", b"a/b/"))
        batches = list(bucket.listing([b"a/b/c"], ctx.cancel))

    assert top == [(b"a", None), (b"z", None)]
    assert deep == [(b"", None), (b"c", None), (b"cc", None)]
    assert [file[0] for batch in batches for file in batch.files] == [b"a/b/c/1", b"a/b/c/d/2"]


@pytest.mark.slow
def test_a_listing_of_several_pages_is_read_to_its_end(world, s3):
    world.site("here")
    world.bucket(s3, "here", ["here"], {f"k{number}": b"" for number in range(1005)})

    assert world.json("sync")["files"] == 1005


@pytest.mark.slow
def test_a_private_bucket_is_read_through_the_aws_chain(world, s3, monkeypatch):
    s3.client.delete_bucket_policy(Bucket=s3.bucket)
    world.site("here")
    world.bucket(s3, "here", ["here"], {"a": b"secret data"}, anonymous=False)
    assert "no AWS credentials" in world.run("sync", status=1).err
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "someone")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")

    result = world.run("sync")

    assert read(world.store("here")) == {"a": b"secret data"}
    assert "hunter2" not in result.out + result.err


@pytest.mark.slow
@pytest.mark.parametrize("key", ["url", "endpoint_url"])
def test_a_wrong_address_names_its_key(world, s3, no_waits, monkeypatch, key):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    world.site("here")
    wrong = {"url": "s3://no-such-bucket", "endpoint_url": f"http://127.0.0.1:{free_port()}"}
    world.bucket(s3, "here", ["here"], **{key: wrong[key]})

    assert f"sources.lhd.{key}" in world.run("sync", status=1).err


@pytest.mark.slow
def test_etags_that_are_no_md5_raise_no_false_alarm(world, s3):
    world.site("here")
    world.bucket(s3, "here", ["here"])
    put_in_parts(s3, "parts", b"in parts")

    assert world.json("sync")["problems"] == []
    assert read(world.store("here")) == {"parts": b"in parts"}


def test_a_download_that_does_not_match_its_etag_is_fetched_again(world, s3):
    world.site("here")
    world.bucket(s3, "here", ["here"], {"a": b"aaaa", "b": b"bbbb"})
    with world.context() as ctx:
        replica = admitted(ctx)
        stage(ctx, replica.id)
    flip(min((world.spool("here") / replica.volume / "staged").iterdir()), 1)

    report = world.json("sync")

    assert (report["files"], report["volumes"]) == (2, 2)
    assert read(world.store("here")) == {"a": b"aaaa", "b": b"bbbb"}


@pytest.mark.slow
def test_the_command_line_says_that_it_cannot_see_connections(world, s3):
    world.site("here")
    world.bucket(s3, "here", ["here"], anonymous=False, aws_conn_id="nifs")

    (line,) = world.run("sync", status=2).err.splitlines()

    assert "can't see the Airflow connection nifs" in line
    with world.context() as ctx, pytest.raises(ShotrelayError, match="nifs"):
        scan(ctx, "lhd")
