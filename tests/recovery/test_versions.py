"""Where two versions meet, they work together or refuse with one line, and nothing is lost."""

import shlex
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shotrelay import programs
from shotrelay.embedded.process import free_port
from shotrelay.engines import native
from shotrelay.steps.deliver.lease import RunningStep
from tests.agent.driver import Agent, Refused, Site
from tests.engine.ends import End, Link, is_gone, wait_until
from tests.support import pulses
from tests.support.steps import pack_the_first
from tests.support.world import eventually, read, shots, write

pytestmark = pytest.mark.slow
WIRE = b"shotrelay/3"


def other_build(path, wire=WIRE):
    """The real agent, with another hash and perhaps another name for what its engine speaks."""
    program = programs.agent().read_bytes()
    assert WIRE in program
    path.write_bytes(program.replace(WIRE, wire) + b"\0")
    path.chmod(0o700)
    return path


def altered(path, requests="", answers=""):
    """The real agent, behind sed."""
    agent, edits = shlex.quote(str(programs.agent())), map(shlex.quote, (requests, answers))
    path.write_text('#!/bin/sh\nsed -u {1} | {0} "$@" | sed -u {2}\n'.format(agent, *edits))
    path.chmod(0o700)
    return path


@pytest.fixture
def files(world):
    world.pair()
    world.directory("tokyo", ["rec"], files := shots(range(2), 200_000))
    return files


def assert_converges(world, files):
    world.settings["sites"]["rec"].pop("agent_path", None)
    world.run("sync")
    assert (read(world.store("rec")), world.spooled()) == (files, [])


@pytest.mark.parametrize(
    ("edits", "line"),
    [
        ({"answers": 's/^{"protocol":6/{"protocol":5/'}, "speaks protocol 5, not 6"),
        ({"answers": 's/^{"protocol":6/{"protocol":7/'}, "speaks protocol 7, not 6"),
        ({"requests": 's/"op":"publish"/"op":"later"/'}, 'has no operation "later"'),
        ({"requests": 's/"hidden":/"later":/'}, "unknown field `later`"),
    ],
)
def test_an_installed_agent_that_would_not_understand_is_refused(world, files, edits, line):
    world.settings["sites"]["rec"]["agent_path"] = str(altered(world.root / "agent", **edits))

    (problem,) = world.json("sync", status=1)["problems"]

    assert line in problem["reason"]
    assert problem["reason"].endswith("or remove sites.rec.agent_path")
    assert read(world.store("rec")) == {}
    assert_converges(world, files)


def test_an_installed_agent_of_another_version_works_if_it_understands(world, files):
    older = 's/"version":"[^"]*"/"version":"0.0.1"/'
    world.settings["sites"]["rec"]["agent_path"] = str(altered(world.root / "agent", answers=older))

    assert "agent 0.0.1" in world.run("doctor").out
    world.run("sync")

    assert read(world.store("rec")) == files


def test_engines_that_speak_differently_are_refused_before_they_meet(world, files):
    later = other_build(world.root / "agent", b"shotrelay/4")
    world.settings["sites"]["rec"]["agent_path"] = str(later)

    (problem,) = world.json("sync", status=1)["problems"]

    assert "tokyo speaks shotrelay/3, but the one at rec speaks shotrelay/4" in str(problem)
    assert_converges(world, files)


@pytest.fixture
def new_end():
    ends = []
    yield lambda *args, **options: ends.append(End(*args, **options)) or ends[-1]
    for end in ends:
        end.close()


def test_engines_that_speak_differently_pass_no_byte_if_they_do_meet(tmp_path, new_end):
    later = other_build(tmp_path / "agent", b"shotrelay/4")
    sender = new_end(programs.agent(), tmp_path / "a")
    link = Link(sender, new_end(later, tmp_path / "b", ["127.0.0.1"]), stall_s=1)
    link.put(100_000)

    with pytest.raises(Refused, match="no connection"):
        link.move()

    assert (link.receiver.journalled_chunks(), link.receiver.image().exists()) == (0, False)


def test_a_new_task_waits_for_an_old_ones_engine_and_then_takes_its_port(
    world, files, new_end, monkeypatch
):
    old, port = other_build(world.root / "agent"), free_port()
    world.settings["sites"]["rec"]["port"] = port
    receiver = new_end(old, world.spool("rec"), ["127.0.0.1"], idle_s=3600)
    receiver.listen["port"] = port
    receiver.open(idle_s=3600)
    link = Link(new_end(old, world.spool("tokyo"), idle_s=3600), receiver, rate_bps=1e6)
    calls = link.start(size=2**25, content="generated")
    monkeypatch.setattr(native, "_OCCUPIED_PAUSE", (0.1, 0.5))
    waiting = threading.Event()
    monkeypatch.setattr(
        RunningStep, "report", lambda *said: "another version" in str(said) and waiting.set()
    )

    with ThreadPoolExecutor() as pool:
        sync = pool.submit(world.run, "sync")
        eventually(lambda: waiting.is_set() or sync.done())
        assert not (sync.done() or is_gone(receiver.engine))
        link.set_rate(8e9)
        assert link.finish(calls)["received_bytes"] == 2**25
        sync.result()

    assert read(world.store("rec")) == files
    assert (is_gone(link.sender.engine), is_gone(receiver.engine)) == (True, True)


@pytest.mark.parametrize("resumes", [True, False])
def test_another_build_resumes_a_transfer_only_from_a_journal_that_it_can_read(
    tmp_path, new_end, resumes
):
    def link(agent, **settings):
        ends = new_end(agent, tmp_path / "a"), new_end(agent, tmp_path / "b", ["127.0.0.1"])
        return Link(*ends, **settings)

    old = link(other_build(tmp_path / "agent"), rate_bps=4e6)
    data = old.put(8_000_000)
    old.start()
    wait_until(old.receiver.journalled_chunks)
    for end in (old.receiver, old.sender):
        end.kill_engine()
    if not resumes:
        journal = tmp_path / "b/v/journal"
        journal.write_bytes(b"\1" + journal.read_bytes())

    new = link(programs.agent())
    received = new.move(size=len(data), lease=2)["received_bytes"]

    assert (new.receiver.image().read_bytes() == data, received < len(data)) == (True, resumes)


def test_an_image_of_a_later_format_is_refused_and_packed_again(world, files):
    world.settings["sites"]["tokyo"]["direct"] = False
    with world.context() as ctx:
        pack_the_first(ctx)
    (image,) = world.spool("tokyo").glob("*/image.erofs")
    data = bytearray(image.read_bytes())
    offset, length = struct.unpack_from("<QQ", data, 24)
    data[offset : offset + 11], data[16] = b'{"format":3', 3
    image.write_bytes(data)
    hasher = Site(Agent(programs.agent()), world.root)
    write(hasher.root, {"manifest": data[offset : offset + length]})
    ((_, digest),) = hasher.agent.call("hash", root=hasher.root, files=hasher.scan())["hashes"]
    hasher.agent.kill()
    world.sql("UPDATE volume SET manifest_hash = :digest", digest=digest)

    (problem,) = world.json("sync", status=1)["problems"]

    assert "the manifest has format 3, and this agent reads format 2" in problem["reason"]
    assert read(world.store("rec")) == {}
    assert_converges(world, files)


@pytest.fixture
def own(world):
    """The store's own directory, after a pulse has arrived."""
    world.pair()
    pulses.age(world.directory("tokyo", ["rec"], pulses.pulse(1), "iter", layout="imas"), 3600)
    world.run("sync")
    return world.root / "rec/store/.shotrelay"


@pytest.mark.parametrize("pattern", ["receipts/*/*", "shots/*/*/*", "identity.json"])
def test_a_stores_record_of_a_later_format_is_neither_mended_nor_passed_over(world, own, pattern):
    (path,) = own.glob(pattern)
    known = path.read_bytes()
    path.write_text('{"format": 3, "all": "otherwise"}\n' * (1 if path.suffix == ".json" else 2))
    before = read(own.parent)

    for command in (
        ("audit", "rec", "--full", "--repair", "--yes"),
        ("get", "iter", "--shot", 1, "--site", "rec", "--into", world.root / "got"),
    ):
        refused = world.run(*command, status=1)
        assert "has format 3, and this agent reads" in " ".join((refused.out + refused.err).split())
    assert read(own.parent) == before

    write(source := world.root / "iter-source", later := pulses.pulse(1, seed=1, names=["master"]))
    pulses.age(source, 1800)
    world.run("sync", status=None)
    assert path.read_bytes() == before[str(path.relative_to(own.parent))]
    path.write_bytes(known)
    world.run("audit", "rec", "--full")
    world.run("sync")
    assert read(world.store("rec", "iter")) == pulses.pulse(1) | later


def test_a_flipped_bit_in_a_receipts_format_is_damage(world, own):
    (path,) = own.glob("receipts/*/*")
    path.write_bytes(path.read_bytes().replace(b'"format":1', b'"format":3', 1))

    world.run("audit", "rec", "--full", "--repair")

    assert path.read_bytes().startswith(b'{"format":1')


def test_a_copy_of_the_rules_of_a_later_format_is_left_alone(world, own):
    (own / "rules.json").write_text(later := '{"format": 3, "all": "otherwise"}')

    world.run("backfill", "iter", "--to", "rec", "--shots", "1-2")
    refused = world.run("catalog", "rebuild", status=1)

    assert "a newer shotrelay wrote the store's copy of the rules" in refused.out + refused.err
    assert (own / "rules.json").read_text() == later
