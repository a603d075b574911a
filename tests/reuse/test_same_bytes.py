"""Files whose bytes the sites have already: with new times, modes, names, disks or ETags."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from shotrelay.steps.scan import ingest, watch
from shotrelay.steps.scan.scan import scan, scan_folders
from tests.reuse.chain import KINDS, assert_sound, chain, get, got, most_sent, space
from tests.shots.test_live import deliver_next, live_source
from tests.support import stores
from tests.support.calls import around
from tests.support.needs import need_program
from tests.support.pulses import MARKER, folder, mark, pulse
from tests.support.s3_proxy import put_in_parts
from tests.support.world import assert_same_tree, flip, read, shots, write

FILES = shots(range(4), size=400_000)
SIZE = sum(map(len, FILES.values()))
KEY = min(FILES)


def of_shot(files, shot=0):
    return {key: content for key, content in files.items() if f"-{shot}-" in key}


def files_in(root):
    return [path for path in root.rglob("*") if path.is_file()]


def chmod(root):
    for path in files_in(root):
        path.chmod(0o755)


def touch(root):
    for path in files_in(root):
        os.utime(path, (1e9, 1e9))


def rename(root):
    (root / "2025-26th").rename(root / "2024-25th")


def link(root):
    shutil.copytree(root / "2025-26th", root / "2023-24th", copy_function=os.link)


def new_disk(root):
    """Even the times are lost."""
    old = root.rename(root.with_name("old"))
    shutil.copytree(old, root, copy_function=shutil.copy)


def new_disk_and_names(root):
    new_disk(root)
    rename(root)


def looks(root, keys):
    return {k: (s.st_mode, s.st_mtime_ns) for k in keys if (s := (root / k).stat())}


@pytest.mark.parametrize("kind", ["files", "volumes"])
@pytest.mark.parametrize("change", [chmod, touch, rename, link, new_disk, new_disk_and_names])
def test_only_the_new_names_times_and_modes_travel(world, request, kind, change):
    store, sites = chain(world, request, kind, relay_store=change is not rename)
    source = world.directory("tokyo", sites, FILES, confirm_above=f"{SIZE}B")
    world.run("sync")
    before = space(store)

    change(source)
    report = world.json("sync")

    assert (report["bytes"], report["reused_bytes"], most_sent(report)) == (SIZE, SIZE, 0)
    into, now = get(world, "nii", 0), of_shot(read(source))
    assert read(into) == now
    assert looks(into, now) == looks(source, now)
    if (kind, change) != ("files", link):
        assert space(store) - before < SIZE / 20
    assert_sound(world, *sites)
    assert world.json("sync")["files"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_one_change_after_another_survives_the_catalog(world, request, kind):
    store, sites = chain(world, request, kind)
    source = world.directory("tokyo", sites, FILES)
    world.run("sync")
    before = space(store)

    def move_back(root):
        (root / "2024-25th").rename(root / "2025-26th")

    for change in (chmod, rename, touch, move_back, new_disk, rename):
        change(source)
        assert most_sent(world.json("sync")) == 0
        assert got(world, "nii", 0) == got(world, "rec", 0) == of_shot(read(source))
    # In S3 a file's former name is an object of its own.
    assert space(store) - before < (1.1 if kind == "s3 files" else 0.1) * SIZE
    assert_sound(world, *sites)

    world.sql("DROP SCHEMA shotrelay CASCADE")
    world.run("catalog", "rebuild")
    assert world.json("sync")["files"] == 0
    touch(source)
    assert most_sent(world.json("sync")) == 0
    assert_sound(world, *sites)
    world.run("audit", "--store", store.top)


def test_a_new_ctime_alone_is_no_new_revision(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES | {"2025-26th/empty": b""})
    (source / "2025-26th/link").symlink_to("empty")
    world.run("sync")

    subprocess.run(["chown", "-hR", str(os.getuid()), source], check=True)

    assert world.json("sync", "--yes")["files"] == 0
    assert world.sql("SELECT count(*) FROM revision") == [(len(FILES) + 2,)]


def test_a_listing_from_before_the_new_ctime_changes_nothing(world, monkeypatch):
    world.pair()
    source = world.directory("tokyo", ["rec"], pulse(1), name="iter", layout="imas")
    world.run("sync")
    compare = ingest.Ingest.compare

    def overtaken(self, *args, **keys):
        monkeypatch.undo()
        subprocess.run(["chown", "-R", str(os.getuid()), source], check=True)
        scan_folders(self.ctx, "iter", [b"iter/3/1/"], None)
        return compare(self, *args, **keys)

    monkeypatch.setattr(ingest.Ingest, "compare", overtaken)

    assert world.json("sync")["files"] == 0


def test_an_image_that_borrows_its_files_is_a_sound_file_system(world, request):
    store, sites = chain(world, request, "volumes")
    source = world.directory("tokyo", sites, FILES)
    world.run("sync")
    earlier = set(store.paths(".erofs"))
    touch(source)
    write(source, new := shots([9]))
    world.run("sync")

    (image,) = set(store.paths(".erofs")) - earlier
    fsck = need_program("fsck.erofs", "erofs-utils")
    subprocess.run([fsck, f"--extract={world.root}/out", f"{store.top}/{image}"], check=True)

    inside = read(world.root / "out")
    assert inside.pop("%shotrelay%manifest.json").startswith(b'{"format":2,')
    assert inside == new


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", [touch, rename])
def test_a_rotten_copy_is_not_borrowed(world, request, kind, change):
    store, sites = chain(world, request, kind, relay_store=False)
    source = world.directory("tokyo", sites, FILES)
    world.run("sync")
    store.spoil(FILES[KEY])

    change(source)
    report = world.json("sync")

    assert most_sent(report) == len(FILES[KEY])
    assert got(world, "nii", 0) == of_shot(read(source))
    assert_sound(world, "nii")


@pytest.mark.parametrize("harm", ["rot", "loss"])
def test_an_audit_reads_borrowed_bytes_where_they_lie(world, request, harm):
    store, sites = chain(world, request, "volumes", relay_store=False)
    source = world.directory("tokyo", sites, FILES)
    world.run("sync")
    (first,) = store.paths(".erofs")
    touch(source)
    world.run("sync")

    store.spoil(FILES[KEY]) if harm == "rot" else store.remove(first)

    assert world.run("audit", "--store", store.top, status=None).status == 1
    world.run("audit", "nii", "--repair", "--yes", *["--full"] * (harm == "rot"))
    assert got(world, "nii", 0) == of_shot(FILES)
    assert_sound(world, "nii")


def test_a_lenders_lost_receipt_is_written_again(world, request):
    store, sites = chain(world, request, "volumes", relay_store=False)
    source = world.directory("tokyo", sites, FILES)
    world.run("sync")
    (receipt,) = store.paths("receipts/")
    touch(source)
    world.run("sync")

    store.remove(receipt)
    world.run("audit", "nii", "--repair", "--yes")

    assert receipt in store.paths("receipts/")
    assert got(world, "nii", 0) == of_shot(FILES)


@pytest.mark.parametrize("kind", ["files", "volumes"])
def test_the_bytes_of_a_moved_file_close_and_open_with_its_new_name(world, request, kind):
    _, sites = chain(world, request, kind, relay_store=False)
    source = world.directory("tokyo", sites, FILES)
    world.run("sync")
    rename(source)
    world.run("sync")

    for mode in (0o600, 0o644):
        for path in files_in(source):
            path.chmod(mode)
        assert most_sent(world.json("sync")) == 0

        assert {path.stat().st_mode & 0o777 for path in files_in(world.store("nii"))} == {mode}
        assert_sound(world, "nii")


def test_a_copy_of_a_file_keeps_its_own_mode_and_time(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    shutil.copy2(source / KEY, source / f"{KEY}.copy")
    assert most_sent(world.json("sync")) == 0

    os.utime(source / KEY, (1e9, 1e9))
    world.run("sync")

    assert looks(world.store("rec"), read(source)) == looks(source, read(source))


def test_a_file_that_was_linked_first_and_removed_later_has_moved(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    link(source)
    world.run("sync")

    shutil.rmtree(source / "2025-26th")
    world.run("sync")

    assert got(world, "rec", 0) == of_shot(read(source))


def test_other_bytes_under_the_same_size_and_time_are_no_move(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    rename(source)
    for path in files_in(source):
        times = path.stat()
        flip(path, 5)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    assert [p["code"] for p in world.json("sync", status=1)["problems"]] == ["source_loss"]


def test_a_purged_shot_keeps_a_file_that_a_new_shot_has_too(world):
    world.pair()
    old, new = (f"2025-26th/Bolometer/000-099/Bolometer-{shot}-1.zip" for shot in (0, 1))
    source = world.directory("tokyo", ["rec"], shots(range(2, 20)) | {old: b"calibration"})
    world.run("sync")

    (source / old).rename(source / new)
    world.run("sync")

    assert (got(world, "rec", 0), got(world, "rec", 1)) == (
        {old: b"calibration"},
        {new: b"calibration"},
    )


@pytest.mark.parametrize("kind", ["files", "volumes"])
def test_a_whole_shot_that_has_moved_is_given_once(world, request, kind):
    store, sites = chain(world, request, kind)
    files = pulse(7, 300_000) | pulse(8, 300_000)
    source = world.directory("tokyo", sites, files, name="iter", layout="imas", marker=MARKER)
    mark(source, 7)
    mark(source, 8)
    world.run("sync")
    before = space(store)

    (source / "iter").rename(source / "ITER")
    assert most_sent(world.json("sync")) == 0

    assert got(world, "nii", 7, "iter") == {k: v for k, v in read(source).items() if "/7/" in k}
    assert space(store) - before < 100_000
    assert_sound(world, *sites)


def test_the_watcher_knows_a_run_that_was_renamed(world):
    world.pair()
    source = live_source(world, pulse(7, 300_000))
    mark(source, 7)
    world.run("sync")
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "iter")
        watcher.look()
        (source / folder(7)).rename(source / folder(7, 2))

        outcome = deliver_next(ctx, watcher)

    assert (outcome.reused, outcome.sent) == (900_000, {("tokyo", "rec"): 0})
    assert got(world, "rec", 7, "iter") == read(source)
    assert space(stores.DirectoryStore(world.store("rec", "iter"))) < 1_000_000


@pytest.mark.parametrize("kind", ["files", "volumes"])
@pytest.mark.parametrize("change", ["new ETags", "new keys"])
def test_objects_with_the_same_bytes_cross_no_link(world, request, s3, kind, change):
    store, sites = chain(world, request, kind)
    world.bucket(s3, "tokyo", sites, FILES)
    world.run("sync")
    before, now = space(store), FILES

    if change == "new keys":
        now = {key.replace("2025-26th", "2024-25th"): content for key, content in FILES.items()}
        world.bucket(s3, "tokyo", sites, now)
    for key, content in FILES.items():
        if change == "new keys":
            s3.client.delete_object(Bucket=s3.bucket, Key=key)
        else:
            put_in_parts(s3, key, content)
    report = world.json("sync")

    assert (report["reused_bytes"], most_sent(report)) == (SIZE, 0)
    assert got(world, "nii", 0) == of_shot(now)
    assert space(store) - before < SIZE / 20
    assert_sound(world, *sites)


def test_a_command_engine_carries_no_borrowed_file(world):
    world.pair(engine="rsync")
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")

    touch(source)

    # The image has only names, in whole blocks.
    assert 0 < most_sent(world.json("sync")) < 50_000
    assert looks(world.store("rec"), FILES) == looks(source, FILES)


def test_a_new_site_does_not_make_an_old_one_take_the_bytes_again(world):
    world.pair()
    world.site("nii")
    world.link("tokyo", "nii")
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    touch(source)
    world.settings["sources"]["lhd"]["replicate_to"].append("nii")

    report = world.json("sync")

    assert [link["sent_bytes"] for link in report["links"]] == [0, SIZE]
    assert_same_tree(source, world.store("nii"))


def test_sync_and_the_forecast_say_what_is_reused(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    rename(source)
    backfill = ("backfill", "lhd", "--to", "rec", "--dry-run")

    assert world.json(*backfill)["reused_bytes"] == SIZE
    assert "may have 3.2 MB of that" in world.run(*backfill).out
    assert "reused 3.2 MB" in world.run("sync").out


def test_a_first_copy_is_hashed_only_while_it_travels(world, monkeypatch):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    (source / KEY).unlink()
    write(source, shots(range(4, 8), size=400_000))
    calls = []
    for op, site in (("hash", "tokyo"), ("fingerprints", "rec"), ("engine_send", "tokyo")):
        around(monkeypatch, op, site, before=lambda op=op: calls.append(op))
    around(monkeypatch, "pack", "tokyo", before=lambda: calls.append("pack"))

    world.run("sync")

    assert calls == ["engine_send", "pack"]


@pytest.mark.parametrize("kind", ["files", "volumes"])
def test_a_rotated_file_is_borrowed_after_its_key_has_got_other_bytes(world, request, kind):
    _, sites = chain(world, request, kind, relay_store=False)
    source = world.directory("tokyo", sites, FILES)
    world.run("sync")
    (source / "2024-25th").mkdir()
    (source / KEY).rename(source / "2024-25th/Bolometer-0-1.zip")
    write(source, {KEY: FILES[KEY][::-1]})
    with world.context() as ctx:
        scan(ctx, "lhd")
    world.run("backfill", "lhd", "--to", "nii", "--campaigns", "26")

    assert most_sent(world.json("sync")) == 0
    assert_sound(world, "nii")


def test_a_site_borrows_from_its_repaired_copy(world, request):
    store, sites = chain(world, request, "volumes")
    source = world.directory("tokyo", sites, FILES)
    world.run("sync")
    store.spoil(FILES[KEY])
    world.run("audit", "nii", "--full", "--repair", "--yes")

    touch(source)

    assert most_sent(world.json("sync")) == 0
    assert got(world, "nii", 0) == of_shot(FILES)
    # After a rebuild, the times are those of a node's clock, which may have been set back.
    world.sql("UPDATE replica SET finished_at = finished_at - volume_id * interval '1 day'")
    (file,) = world.json("locate", "lhd", "--key", KEY)["files"]
    image = file["paths"]["nii"].partition(".erofs")[0] + ".erofs"
    assert FILES[KEY] in Path(image).read_bytes()


def test_a_former_name_is_not_repaired_from_a_rotten_twin(world, request):
    store, _ = chain(world, request, "volumes")
    source = world.directory("tokyo", ["nii"], FILES)
    world.run("sync")
    rename(source)
    world.settings["sources"]["lhd"]["replicate_to"] = ["rec"]
    world.run("sync")
    store.spoil(FILES[KEY])
    stores.DirectoryStore(world.root / "rec/store").spoil(FILES[KEY])

    world.run("audit", "nii", "--full", "--repair", "--yes", status=None)
    world.run("sync")

    assert got(world, "nii", 0) == of_shot(FILES)
    assert_sound(world, "rec", "nii")
