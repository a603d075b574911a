"""Data goes from the source straight into the stores, and the next site takes it as it comes."""

import fcntl
import os
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from shotrelay.errors import TemporaryError
from shotrelay.steps.deliver import upstream
from shotrelay.steps.deliver.stage import stage
from shotrelay.steps.deliver.transfer import transfer
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.support.calls import around
from tests.support.loss import lose_catalog
from tests.support.steps import admitted, pack_the_first
from tests.support.world import assert_same_tree, eventually, flip, landed_bytes, read

MB = 1_000_000
SIZES = {"a/empty": 0, "a/small": 700, "b/chunk": 2**17, "b/large": 3 * MB + 1, "c": 9000}
FILES = {key: random.Random(key).randbytes(size) for key, size in SIZES.items()}
LARGE = list(SIZES).index("b/large")
FORMATS = pytest.mark.parametrize("store_format", ["files", "volumes"])


def chain(world, store_format="files", first=None, **keys):
    world.site("tokyo", store=False, **keys)
    world.site("rec", store_format=store_format, **keys)
    world.site("nii", **keys)
    world.link("tokyo", "rec", **first or {})
    world.link("rec", "nii")


def at_rec_and_wanted_at_nii(world):
    chain(world)
    world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    world.settings["sources"]["lhd"]["replicate_to"].append("nii")


def landing(world, site):
    return next(world.store(site).parent.glob(".shotrelay/.landing-*"), None)


def assert_all_is_well(world, *sites):
    for site in sites:
        assert world.json("audit", site, "--full")["corrupt"] == []
        assert landing(world, site) is None
    assert world.spooled() == []


def bytes_read(world):
    """By the engine of each site, and by all the agents."""
    read = Counter()
    for process in psutil.process_iter(["cmdline", "ppid"]):
        match process.info["cmdline"]:
            case [_, "engine", spool] if spool.startswith(f"{world.root}/"):
                # The process that starts an engine has the same arguments, and ends at once.
                with suppress(psutil.NoSuchProcess):
                    read[spool.split("/")[-2]] += process.io_counters().read_chars
            case [_, "serve"] if process.info["ppid"] == os.getpid():
                read["agents"] += process.io_counters().read_chars
    return read


@FORMATS
def test_no_step_but_the_transfer_reads_the_data(world, monkeypatch, store_format):
    chain(world, store_format, {"encrypt": store_format == "files"})
    source = world.directory("tokyo", ["rec", "nii"], FILES)
    (source / "link").symlink_to("c")
    reads = []

    def begin():
        # An agent reads its own program before it starts its engine, which it does during the scan.
        eventually(lambda: bytes_read(world).keys() >= {"tokyo", "rec", "nii"})
        reads.append(-bytes_read(world)["agents"])

    for op, site in ("pack", "tokyo"), ("publish", "nii"), ("publish", "rec"):
        around(
            monkeypatch,
            op,
            site,
            before=begin,
            after=lambda: reads.append(bytes_read(world)["agents"]),
        )
    images = []
    around(
        monkeypatch,
        "pack",
        "tokyo",
        after=lambda: images.extend(world.root.glob("*/spool/*/image.*")),
    )

    world.run("sync")

    assert len(reads) == 6 and sum(reads) < MB
    assert images == []
    assert_same_tree(source, world.store("nii"))
    assert_all_is_well(world, "rec", "nii")


def test_a_site_that_is_not_direct_works_through_its_spool(world, monkeypatch):
    chain(world, direct=False)
    source = world.directory("tokyo", ["rec", "nii"], FILES)
    seen = []
    for site in "tokyo", "rec":

        def look(site=site):
            seen.append((len(list(world.spool(site).glob("*/image.erofs"))), landing(world, site)))

        around(monkeypatch, "engine_send", site, before=look)

    world.run("sync")

    assert seen == [(1, None), (1, None)]
    assert_same_tree(source, world.store("nii"))


@pytest.mark.slow
def test_two_links_from_the_origin_read_the_source_once(world, monkeypatch):
    world.pair()
    world.site("nii")
    world.link("tokyo", "nii")
    source = world.directory("tokyo", ["rec", "nii"], FILES)
    around(monkeypatch, "pack", "tokyo", after=lambda: shutil.rmtree(source / "b"))
    around(
        monkeypatch,
        "engine_send",
        "tokyo",
        before=lambda: eventually(lambda: not (source / "b").exists()),
    )

    world.run("sync")

    assert read(world.store("rec")) == read(world.store("nii")) == FILES


@FORMATS
def test_a_file_that_changes_while_it_is_sent_is_left_out_everywhere(
    world, monkeypatch, store_format
):
    chain(world, store_format, {"rate": "16Mbps"})
    source = world.directory("tokyo", ["rec", "nii"], FILES, read_rate="16Mbps")

    with ThreadPoolExecutor() as pool:
        sync = pool.submit(world.json, "sync", status=1)
        eventually(lambda: landed_bytes(world, "rec") > MB // 2, every=0.02)
        flip(source / "b/large", 5)

    assert [(one["key"], one["code"]) for one in sync.result()["problems"]] == [
        ("b/large", "changed")
    ]
    assert read(world.store("nii")).keys() == FILES.keys() - {"b/large"}
    assert_all_is_well(world, "rec", "nii")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store_format", "harm"),
    [
        ("files", lambda area: flip(area / f"0/{LARGE}", MB)),
        ("files", lambda area: (area / f"0/{LARGE}").unlink()),
        ("files", lambda area: os.truncate(area / f"0/{LARGE}", 4 * MB)),
        ("files", shutil.rmtree),
        ("volumes", lambda area: flip(area / "image.part", MB)),
    ],
    ids=["flipped", "deleted", "longer", "wiped", "flipped image"],
)
def test_what_is_harmed_after_it_has_landed_is_sent_again(world, monkeypatch, store_format, harm):
    world.pair()
    world.site("rec", store_format=store_format)
    world.directory("tokyo", ["rec"], FILES)
    around(monkeypatch, "publish", "rec", before=lambda: harm(landing(world, "rec")))

    world.run("sync")

    assert world.sql("SELECT count(*) FROM volume") == [(2,)]
    assert_all_is_well(world, "rec")


@pytest.mark.slow
def test_a_publish_that_is_repeated_reads_what_the_first_has_placed(world, monkeypatch, no_waits):
    world.pair()
    world.directory("tokyo", ["rec"], FILES)

    def rot_and_fail():
        flip(world.store("rec") / "b/large", MB)
        raise TemporaryError("the answer was lost")

    around(monkeypatch, "publish", "rec", after=rot_and_fail)

    world.run("sync")

    assert read(world.store("rec")) == FILES


@pytest.mark.slow
def test_a_resumed_transfer_asks_only_for_what_is_missing_or_has_rotted(
    world, monkeypatch, no_waits
):
    world.pair()
    world.directory("tokyo", ["rec"], FILES)

    def rot_and_fail():
        flip(landing(world, "rec") / f"0/{LARGE}", MB)
        raise TemporaryError("the answer was lost")

    around(monkeypatch, "engine_receive", "rec", after=rot_and_fail)

    report = world.json("sync")

    assert (report["volumes"], report["links"][0]["sent_bytes"]) == (1, 2**17)
    assert read(world.store("rec")) == FILES


@pytest.mark.slow
def test_a_second_read_that_differs_from_the_first_fails_the_file(world, monkeypatch, no_waits):
    """A store's copy has no token that would show the change."""
    at_rec_and_wanted_at_nii(world)

    def rot_and_lose():
        flip(world.store("rec") / "b/large", MB)
        shutil.rmtree(landing(world, "nii"))
        raise TemporaryError("the answer was lost")

    around(monkeypatch, "engine_receive", "nii", after=rot_and_lose)

    world.run("sync")

    assert read(world.store("rec")) == read(world.store("nii")) == FILES


@pytest.mark.slow
def test_a_copy_that_is_unreadable_only_while_it_is_sent_is_not_damaged(world, monkeypatch):
    at_rec_and_wanted_at_nii(world)
    copy, away = world.store("rec") / "b/large", world.root / "away"
    around(
        monkeypatch,
        "engine_send",
        "rec",
        before=lambda: copy.rename(away),
        after=lambda: away.rename(copy),
    )

    report = world.json("sync")

    assert len([link for link in report["links"] if link["sent_bytes"]]) == 1
    assert (report["volumes"], read(world.store("nii"))) == (2, FILES)


def held_source(world, name="lhd"):
    """While the returned file is locked, no `read_rate` lets anything through."""
    world.spool("tokyo").mkdir(parents=True, exist_ok=True)
    return (world.spool("tokyo") / f".rate-{name}").open("w")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["directory", "bucket"])
def test_the_last_site_has_the_first_bytes_before_the_origin_has_read_the_last(
    world, request, kind
):
    chain(world)
    files = {f"f{number}": random.Random(number).randbytes(MB // 2) for number in range(8)}
    where = [request.getfixturevalue("s3")] * (kind == "bucket")
    getattr(world, kind)(*where, "tokyo", ["rec", "nii"], files, read_rate="16Mbps")

    with ThreadPoolExecutor() as pool, held_source(world) as rate:
        sync = pool.submit(world.run, "sync")
        eventually(
            lambda: (
                landed_bytes(world, "rec")
                or len(list(world.spool("tokyo").glob("*/staged/[0-9]*"))) > 1
            ),
            every=0.02,
        )
        fcntl.flock(rate, fcntl.LOCK_EX)
        eventually(lambda: landed_bytes(world, "nii"))
        assert landed_bytes(world, "rec") < 3 * MB and not world.store("rec").exists()

    sync.result()
    assert read(world.store("nii")) == files


@pytest.mark.slow
def test_a_volume_that_waits_for_its_data_holds_up_no_other(world):
    world.pair()
    world.directory("tokyo", ["rec"], FILES, read_rate="1Gbps")
    world.directory("tokyo", ["rec"], FILES, name="other")

    with ThreadPoolExecutor() as pool, held_source(world) as rate:
        fcntl.flock(rate, fcntl.LOCK_EX)
        sync = pool.submit(world.run, "sync")
        eventually((world.store("rec", "other") / "c").exists)
        assert not world.store("rec").exists()

    sync.result()


@pytest.mark.parametrize("to", [["rec", "nii"], ["nii"]])
@FORMATS
def test_a_file_larger_than_every_spool_goes_from_store_to_store(
    world, monkeypatch, store_format, to
):
    chain(world, store_format, spool_size="1MiB")
    world.directory("tokyo", to, FILES)
    spooled = []

    def look():
        spooled.extend(path.stat().st_size for path in world.root.glob("*/spool/*/image.*"))

    around(monkeypatch, "publish", "nii", before=look)

    world.run("sync")

    assert read(world.store("nii")) == FILES
    assert max(spooled, default=0) < MB
    assert_all_is_well(world, "rec", "nii")


@pytest.mark.slow
def test_a_file_larger_than_the_spool_of_a_relay_without_a_store_is_a_problem(world):
    chain(world)
    world.site("rec", store=False, spool_size="1MiB")
    world.directory("tokyo", ["nii"], FILES)

    (problem,) = world.json("sync", status=1)["problems"]

    assert (problem["key"], problem["code"]) == ("b/large", "too_large")
    assert read(world.store("nii")).keys() == FILES.keys() - {"b/large"}


@pytest.mark.slow
def test_a_relay_whose_store_goes_away_still_passes_the_volume_on(world, monkeypatch):
    chain(world)
    world.directory("tokyo", ["rec", "nii"], FILES)
    store = world.store("rec").parent
    around(monkeypatch, "engine_receive", "rec", before=lambda: store.rename(world.root / "away"))

    report = world.json("sync", status=1)

    assert {(one["site"], one["code"]) for one in report["problems"]} == {("rec", "store_missing")}
    assert read(world.store("nii")) == FILES
    assert not store.exists()


@pytest.mark.slow
def test_a_store_that_goes_away_before_it_is_read_loses_no_copy(world, monkeypatch):
    at_rec_and_wanted_at_nii(world)
    store = world.store("rec").parent

    def unmount():
        store.rename(world.root / "away")
        store.mkdir()

    around(monkeypatch, "engine_send", "rec", before=unmount)

    world.run("sync", status=1)

    assert world.sql("SELECT count(*) FROM exception") == [(0,)]


@pytest.mark.slow
def test_a_sync_clears_the_landing_areas_that_nobody_uses(world):
    world.site("here")
    world.directory("here", ["here"], FILES)
    with world.context() as ctx:
        pack_the_first(ctx)
    used = landing(world, "here")
    (abandoned := used.with_name(".landing-lhd-000099-abcdef")).mkdir()

    with world.context() as ctx:
        plan(ctx, "lhd")

    assert used.exists() and not abandoned.exists()
    assert world.json("audit", "here")["unknown"] == []


@pytest.mark.slow
def test_a_link_that_gets_another_engine_has_its_volumes_packed_again(world):
    world.pair()
    world.directory("tokyo", ["rec"], FILES)
    with world.context() as ctx:
        pack_the_first(ctx)
    world.settings["links"][0] |= {"engine": "command", "command": ["cp", "{source}", "{target}"]}

    world.run("sync")

    assert read(world.store("rec")) == FILES


@pytest.mark.slow
def test_a_transfer_gives_up_its_worker_if_the_site_before_stands_still(world, s3, monkeypatch):
    monkeypatch.setattr(upstream, "_WATCH_SECONDS", 0.05)
    monkeypatch.setattr(upstream, "LONGEST_IDLE_SECONDS", 0)
    world.pair()
    world.bucket(s3, "tokyo", ["rec"], {"a": b"a"})
    with world.context() as ctx:
        scan(ctx, "lhd")
        plan(ctx, "lhd")
        stage(ctx, *admitted(ctx))

        with pytest.raises(TemporaryError, match=r"nothing has worked on .* at tokyo"):
            transfer(ctx, *admitted(ctx))


@pytest.mark.slow
@FORMATS
@pytest.mark.parametrize("touched", [False, True])
def test_a_rebuild_reads_only_what_was_touched_after_its_receipt(
    world, monkeypatch, postgres, store_format, touched
):
    world.pair()
    world.site("rec", store_format=store_format)
    world.directory("tokyo", ["rec"], FILES)

    def touch():
        for path in world.store("rec").rglob("*") if touched else ():
            path.chmod(path.stat().st_mode)

    around(monkeypatch, "publish", "rec", after=touch)
    world.run("sync")
    lose_catalog(world, postgres)
    reads = []

    def look():
        reads.append(bytes_read(world)["agents"])

    around(monkeypatch, "records_holdings", "rec", before=look, after=look)

    world.run("catalog", "rebuild")

    assert (reads[1] - reads[0] > MB) == touched


@pytest.mark.slow
def test_a_publish_that_is_repeated_takes_the_image_that_the_first_has_sealed(
    world, monkeypatch, no_waits
):
    world.pair()
    world.site("rec", store_format="volumes")
    world.directory("tokyo", ["rec"], FILES)
    inodes = []

    def undo_the_last_step():
        (image,) = world.store("rec").rglob("*.erofs")
        inodes.append(image.stat().st_ino)
        image.unlink()
        raise TemporaryError("the agent was killed")

    around(monkeypatch, "publish", "rec", after=undo_the_last_step)

    world.run("sync")

    assert [image.stat().st_ino for image in world.store("rec").rglob("*.erofs")] == inodes


@pytest.mark.slow
def test_a_relay_does_not_pass_on_what_it_has_yet_to_mend(world, monkeypatch, no_waits):
    """As after a power cut there, which its journal has survived and a chunk has not."""
    chain(world)
    world.directory("tokyo", ["rec", "nii"], FILES)
    harmed, tried = threading.Event(), threading.Event()

    def lose_power():
        (journal,) = world.spool("rec").glob("*/journal.closed")
        journal.unlink()
        flip(landing(world, "rec") / f"0/{LARGE}", MB)
        harmed.set()
        assert tried.wait(60)
        raise TemporaryError("the node lost power")

    around(monkeypatch, "engine_receive", "rec", after=lose_power)
    around(monkeypatch, "engine_send", "rec", before=lambda: harmed.wait(60), always=tried.set)

    assert world.json("sync")["volumes"] == 1

    assert read(world.store("nii")) == FILES


@pytest.mark.slow
def test_a_volume_that_is_laid_out_again_keeps_what_the_next_site_is_reading(world, s3):
    world.pair()
    world.bucket(s3, "tokyo", ["rec"], {"a": b"a"})
    with world.context() as ctx:
        scan(ctx, "lhd")
        plan(ctx, "lhd")
        stage(ctx, *(first := admitted(ctx)))
        (layout,) = world.spool("tokyo").glob("*/layout.json")
        with layout.with_name("journal").open("a") as journal:
            stage(ctx, *first)

            assert os.fstat(journal.fileno()).st_nlink == 1
