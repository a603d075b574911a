"""init, doctor, status, locate and probe."""

import socket

import pytest

from shotrelay.embedded.process import free_port
from shotrelay.engines import Sent
from shotrelay.steps.sites.probe import measure
from tests.support.needs import need_program
from tests.support.world import shots

pytestmark = pytest.mark.empty_catalog

BLAKE3_OF_ABC = "6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85"


def findings(world, status):
    return {check["subject"]: check for check in world.json("doctor", status=status)["checks"]}


def test_init_writes_a_configuration_that_pulls_nothing(world, monkeypatch):
    # Were it to list anything, this would stop it before it reached the real bucket.
    monkeypatch.setattr("shotrelay.sources.Sources.bucket", lambda *_: pytest.fail("it listed"))
    monkeypatch.setattr(world, "save", lambda: world.path)

    world.run("init")
    written = world.path.read_text()

    assert 's3://nifs-lhd"' in written
    assert world.json("sync")["files"] == 0
    assert world.json("status")["coverage"] == []
    assert "exists" in world.run("init", status=2).err
    assert world.path.read_text() == written


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        (["sync", "ldh"], "did you mean lhd"),
        (["locate", "lhd"], "choose files with --shots"),
        (["probe", "rec", "tokyo"], "tokyo>rec"),
        (["probe", "tokyo", "rec", "--rate", "8"], "--rate"),
    ],
)
def test_bad_usage_gets_one_line_and_status_two(world, args, hint):
    world.pair()
    world.directory("tokyo", ["rec"])

    result = world.run(*args, status=2)

    assert (result.out, len(result.err.splitlines())) == ("", 1)
    assert hint in result.err


def test_locate_gives_hash_paths_and_reasons(world):
    key = "2025-26th/FIR1/100-199/FIR1-150-2.zip"
    world.site("here")
    world.site("other")
    world.directory("here", ["here"], shots([150, 151]) | {key: b"abc"})
    world.run("sync")

    files = world.json("locate", "lhd", "--shot", 150)["files"]

    assert len(files) == 3
    assert {name: files[2][name] for name in ("key", "size", "blake3", "sites")} == {
        "key": key,
        "size": 3,
        "blake3": BLAKE3_OF_ABC,
        "sites": ["here"],
    }
    assert files[2]["absent"] == {"other": "no rule asks for it there"}
    assert str(world.store("here") / key) in world.run("locate", "lhd", "--key", key).out
    assert world.json("locate", "lhd", "--shot", 7, status=1) == {"files": []}


def test_status_shows_a_new_wish_before_any_sync(world):
    world.pair()
    world.site("nii")
    world.link("rec", "nii")
    world.directory("tokyo", ["rec"], shots([1]))
    world.run("sync")
    world.settings["sources"]["lhd"]["replicate_to"].append("nii")

    rows = [line.split() for line in world.run("status", status=1).out.splitlines()]

    assert ["lhd", "26", "nii", "0", "of", "2", "0", "B", "of", "4", "kB", "INCOMPLETE"] in rows


def test_a_key_stays_text_on_the_terminal(world):
    key = "[red]\x1b[2J\nfake line"
    world.site("here")
    world.directory("here", ["here"], {key: b"x"})
    world.run("sync")

    assert "[red]\\x1b[2J\\nfake line (1 B)" in world.run("locate", "lhd", "--key", key).out


@pytest.mark.slow
def test_doctor_checks_everything_and_lists_the_ports(world, s3, sshd):
    need_program("rsync")
    port = free_port()
    world.site("tokyo", sshd=sshd, store=False)
    world.site("rec", sshd=sshd, port=port)
    world.site("nii", sshd=sshd)
    world.link("tokyo", "rec")
    world.link("rec", "nii", engine="rsync")
    world.bucket(s3, "tokyo", ["nii"], {"a": b"a"})

    report = world.json("doctor")

    assert {check["status"] for check in report["checks"]} == {"ok"}
    subjects = {check["subject"] for check in report["checks"]}
    assert subjects >= {"catalog", "source lhd", "s5cmd at tokyo", "link tokyo>rec", "link rec>nii"}
    ports = [(p["site"], p["port"], p["from"]) for p in report["ports"]]
    assert {("rec", port, "tokyo"), ("nii", sshd.port, "rec")} <= set(ports)
    assert not world.store("nii").parent.exists()
    assert world.spooled() == []


def test_doctor_says_how_to_mend_each_fault(world, s3, sshd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        world.site("tokyo", store=False, s5cmd_path="/no/s5cmd")
        world.site("rec", port=taken.getsockname()[1], store="/dev/null/store")
        world.site("nii", sshd=sshd, known_hosts="/dev/null")
        world.site("qst", spool_size="900PB")
        world.link("tokyo", "rec")
        world.link("rec", "nii")
        world.bucket(s3, "tokyo", ["rec"], url="s3://no-such-bucket")

        found = findings(world, status=1)

    for subject, mend in {
        "s5cmd at tokyo": "s5cmd",
        "store at rec": "sites.rec.store",
        "site nii": "ssh-keyscan",
        "spool at qst": "sites.qst.spool_size",
        "source lhd": "sources.lhd.url",
        "link tokyo>rec": "port",
    }.items():
        assert (found[subject]["status"], mend in found[subject]["detail"]) == ("failed", True)
    assert found["link rec>nii"]["status"] == "skipped"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "flags", "spools"), [("native", [], 0), ("native", ["--disk"], 2), ("rsync", [], 2)]
)
def test_probe_accounts_for_every_byte_and_leaves_nothing(world, engine, flags, spools):
    if engine == "rsync":
        need_program("rsync")
    world.pair(engine=engine)

    measured = world.json("probe", "tokyo", "rec", "--size", "5MB", "--count", 2, *flags)

    assert sum(measured["per_second_bps"]) == 8 * 10**7
    assert (measured["target_bps"], measured["goodput_bps"] > 0) == (4 * 10**9, True)
    assert len(measured["spools"]) == spools
    assert world.spooled() == []


def test_a_measurement_counts_from_the_first_connect():
    ramp = [(100 + tenth / 10, 0 if tenth < 15 else 12_500) for tenth in range(30)]
    steady = [(103 + tenth / 10, 12_500) for tenth in range(10)]
    sent = [Sent(0, 100, 103, ramp, 400, 20), Sent(0, 100.5, 104, steady, 401, 30)]

    measured = measure(sent, 25 * 12_500, 10**6, [])

    assert (measured.goodput_bps, measured.startup_s) == (625_000, 1.5)
    assert measured.per_second_bps == [0, 500_000, 10**6, 10**6]
    assert (measured.rtt_ms, measured.connections, measured.bottleneck) == (401, 30, None)


def test_a_repeated_option_adds_up(world):
    world.site("here")
    files = shots([1]) | shots([2], folder="2024-25th") | shots([3], folder="2023-24th")
    world.directory("here", [], files | shots([1], diagnostics=["ECE"]))
    chosen = ("--campaigns", 26, "--campaigns", 25, "--diagnostics", "B*", "--diagnostics", "F*")

    assert world.json("backfill", "lhd", "--to", "here", *chosen)["files"] == 4

    found = world.json("locate", "lhd", "--shot", 2, "--shot", 1, status=1)["files"]
    assert [file["shot"] for file in found] == [2, 2, 1, 1, 1]
    keys = [f"--key={key}" for key in shots([1])]
    assert len(world.json("locate", "lhd", *keys)["files"]) == 2
    assert "no key x" in world.run("locate", "lhd", "--key=x", *keys, status=1).err


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("evict lhd --site a --min-copies 1 --min-copies=2", "--min-copies"),
        ("--config a status", "--config"),
        ("problems --site a --site b", "--site"),
        ("problems --json acknowledge --all --reason a --until 1d --until 2d", "--until"),
    ],
)
def test_a_repeated_option_that_cannot_add_up_is_refused(world, command, option):
    assert f"{option} takes one value" in world.run(*command.split(), status=2).err
