"""SIGKILL of each process at each step, and cuts of each connection. One run takes several."""

import contextlib
import signal
import subprocess
import time

import pytest

from tests.chaos.rig import SPOOLED
from tests.support.needs import need_program
from tests.support.world import eventually

pytestmark = pytest.mark.slow

long = pytest.mark.long
SIZE = 6_000_000
# What is in flight is lost. Starting afresh would cost 4 MB.
RESENT = 2_600_000


def one_volume(rig, *, in_s3=False, **layout):
    """It takes 2 s to read, and 6 s to send."""
    rig.lay_out(rate="8Mbps", **layout)
    rig.source(rig.files(12, SIZE // 12), in_s3=in_s3, read_rate="24Mbps")
    return rig.start()


@contextlib.contextmanager
def amid(rig, op, site):
    """The site's agent has this call, and hasn't finished it."""
    run = rig.command
    if op == "publish":
        with rig.in_mid_publish(site) as call:
            yield call
    elif op in ("engine_send", "engine_receive"):
        yield run.until("progress", op, site, share=0.66)
    elif op == "stage":
        call = run.until("sent", op, site)
        eventually(lambda: len(list(rig.volume(call).glob("staged/*"))) > 3, every=0.02)
        with rig.s3.held():
            yield call
    elif op == "pack" and not rig.world.settings["sites"][site].get("direct", True):
        call = run.until("sent", op, site)
        eventually((rig.volume(call) / "image.part").exists, every=0.02)
        yield call
    else:
        # It would be over before any signal came.
        run.until("before", op, site)
        agents = rig.kill("agent", site, signal.SIGSTOP)
        yield run.until("sent", op, site)
        for agent in agents:
            agent.signal(signal.SIGCONT)


def failures(run):
    return {call.op for call in run.calls.values() if call.phase == "failed"}


@pytest.mark.parametrize(
    ("site", "ops", "remote", "sites"),
    [
        ("tokyo", ["list", "prepare", "lay_out", "engine_send", "pack", "release"], False, {}),
        ("rec", ["prepare", "engine_receive", "publish", "release"], True, {}),
        ("tokyo", ["pack", "engine_send"], False, SPOOLED),
        pytest.param("rec", ["engine_open", "engine_receive"], True, SPOOLED, marks=long),
        pytest.param("tokyo", ["engine_open", "stage", "engine_send"], True, {}, marks=long),
        pytest.param("rec", ["engine_receive", "publish", "publish"], False, {}, marks=long),
    ],
)
def test_a_run_outlives_its_agents(rig, site, ops, remote, sites):
    run = one_volume(rig, in_s3="stage" in ops, ssh=[site] * remote, sites=sites)
    for op in ops:
        with amid(rig, op, site):
            rig.kill("agent", site)
    run.finish()

    assert set(ops) <= failures(run)
    rig.settle(twice=RESENT)


@pytest.mark.parametrize("site", ["tokyo", pytest.param("rec", marks=long)])
def test_a_run_outlives_s5cmd_and_an_engine(rig, site):
    run = one_volume(rig, in_s3=True)
    with amid(rig, "stage", "tokyo"):
        rig.kill("s5cmd")
    with amid(rig, "engine_send", "tokyo"):
        rig.kill("engine", site)
    run.finish()

    assert {"stage", "engine_send"} <= failures(run)
    assert rig.s3.back < 1.25 * SIZE
    rig.settle(twice=RESENT)


FIRST = [("list", "tokyo"), ("prepare", "rec"), ("lay_out", "tokyo")]
LAST = [("pack", "tokyo"), ("publish", "rec"), ("release", "rec")]
AT_WORK = [*FIRST, ("engine_send", "tokyo"), *LAST]
UNRECORDED = [*FIRST, ("engine_receive", "rec"), *LAST]


def strike(rig, victim):
    rig.kill(victim)
    if victim == "cli":
        rig.start()


@pytest.mark.parametrize(
    ("victim", "steps"),
    [
        ("cli", [("engine_send", "tokyo"), ("publish", "rec")]),
        pytest.param("cli", AT_WORK, marks=long),
        pytest.param("cli", [("stage", "tokyo")], marks=long),
        pytest.param("postgres", AT_WORK, marks=long),
        pytest.param(
            "backend", [("stage", "tokyo"), ("engine_send", "tokyo"), *LAST[1:]], marks=long
        ),
    ],
)
def test_a_kill_in_the_middle_of_each_step(rig, victim, steps):
    one_volume(rig, in_s3=("stage", "tokyo") in steps, own_postgres=victim != "cli")
    for op, site in steps:
        with amid(rig, op, site):
            strike(rig, victim)
    rig.command.finish()

    assert not rig.s3 or rig.s3.back < 1.25 * SIZE
    rig.settle(twice=RESENT)


@pytest.mark.parametrize("victim", ["postgres", pytest.param("cli", marks=long)])
def test_a_kill_after_each_step_is_done_and_before_it_is_recorded(rig, victim):
    rig.lay_out(own_postgres=victim != "cli")
    rig.source(rig.files(4, 250_000))
    rig.start()
    for op, site in UNRECORDED:
        rig.command.until("after", op, site)
        strike(rig, victim)
    rig.command.finish()

    rig.settle()


@long
def test_a_kill_while_the_embedded_catalog_is_made(rig):
    rig.lay_out(own_postgres=True)
    rig.source(rig.files(2, 1000))
    rig.start()
    eventually((rig.root / "state/postgres/data.new/base").exists, every=0.01)
    rig.kill("cli")

    rig.settle()


@long
def test_the_embedded_catalog_starts_where_another_process_has_the_dead_servers_number(rig):
    """As after a restart of the machine or the container."""
    rig.lay_out(own_postgres=True)
    rig.source(rig.files(2, 1000))
    rig.start().until("after", "pack")
    rig.kill("cli")
    (server,) = rig.kill("postgres")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as heir:
        home = rig.root / "state/postgres"
        for lock in home / "data/postmaster.pid", home / ".s.PGSQL.5432.lock":
            lock.write_text(lock.read_text().replace(str(server.pid), str(heir.pid), 1))

        rig.settle()


@long
@pytest.mark.parametrize("site", ["tokyo", "rec"])
def test_a_run_outlives_cuts_of_ssh(rig, site):
    run = one_volume(rig, ssh=[site])
    ops = {
        "tokyo": ["list", "lay_out", "engine_send", "pack"],
        "rec": ["prepare", "engine_receive", "publish"],
    }
    for op in ops[site]:
        with amid(rig, op, site):
            rig.ssh[site].cut()
            rig.witness.testify()
            rig.ssh[site].mend()
    run.finish()

    assert set(ops[site]) <= failures(run)
    rig.settle(twice=RESENT)


@long
@pytest.mark.parametrize("how", ["ssh", "agent"])
def test_a_site_that_falls_silent_is_called_again(rig, how):
    """As behind a jump host, where TCP sees nothing wrong."""
    run = one_volume(rig, ssh=["rec"])
    with amid(rig, "publish", "rec"):
        if how == "ssh":
            rig.ssh["rec"].freeze()
        else:
            (asleep,) = rig.kill("agent", "rec", signal.SIGSTOP)
    run.until("before", "publish", "rec")
    if how == "agent":
        asleep.signal(signal.SIGCONT)
    run.finish()

    assert "rec: the agent has been silent" in run.said
    rig.settle()


@pytest.mark.parametrize("seconds", [2, pytest.param(40, marks=long)])
def test_a_run_outlives_flipped_bits_and_a_cut_of_the_link(rig, seconds):
    run, wire = one_volume(rig), rig.links["rec"]
    wire.flip()
    wire.flip()
    with amid(rig, "engine_send", "tokyo"):
        wire.cut()
    run.let_go()
    time.sleep(seconds)
    assert not rig.claims()
    wire.mend()
    run.finish()

    assert wire.flipped == 2
    assert ("engine_send" in failures(run)) == (seconds > 30)
    rig.settle(twice=RESENT)


@long
@pytest.mark.parametrize("op", ["engine_receive", "publish"])
def test_a_run_that_slept_through_its_lease_does_no_harm(rig, op):
    """Meanwhile a second run has finished its work, and delivered newer revisions too."""
    first = one_volume(rig)
    with amid(rig, op, "rec"):
        (asleep,) = rig.kill("cli", number=signal.SIGSTOP)
    rig.put(rig.files(2, 1000))
    rig.run("sync")
    rig.assert_whole()

    asleep.signal(signal.SIGCONT)
    first.finish()

    rig.settle(twice=RESENT)


@long
def test_an_old_revision_whose_run_was_killed_arrives_after_the_new(rig):
    rig.lay_out("rec", ("nii", "volumes"))
    rig.source(old := rig.files(3, 20_000))
    rig.start().until("before", "publish", "rec")
    rig.kill("cli")
    rig.put(rig.files(3, 21_000))
    # However slow the machine, the dead run's lease outlasts the newer volume's way.
    rig.world.sql("UPDATE replica SET lease_until = now() + '1 hour' WHERE lease_until IS NOT NULL")
    rig.start().until("after", "publish", "rec")
    rig.world.sql("UPDATE replica SET lease_until = now() WHERE lease_until > now() + '1 minute'")

    rig.settle()

    late = rig.store().glob(".shotrelay/superseded/lhd/*/late/**/*.zip")
    assert sorted(path.read_bytes() for path in late) == sorted(old.values())


@long
def test_of_two_runs_at_once_the_survivor_finishes_what_the_other_began(rig):
    rig.lay_out(rate="8Mbps")
    rig.source(rig.files(24, 250_000), volume_size="1MB")
    victim = rig.start()
    victim.until("progress", "engine_send")
    survivor = rig.start()
    survivor.until("after", "list")
    survivor.let_go()
    victim.close()
    rig.witness.testify()
    survivor.finish()

    rig.assert_whole()
    rig.settle(twice=RESENT)


@long
@pytest.mark.parametrize("store_format", ["files", "volumes"])
def test_an_upload_outlives_its_agent(rig, store_format):
    rig.lay_out(("rec", store_format), every=2)
    rig.store_in_s3()
    rig.source(rig.files(6, 100_000))
    rig.run("sync")
    rig.put(rig.files(6, 101_000))
    run = rig.start()
    run.until("before", "publish")
    rig.s3.freeze_at = rig.s3.forth + 60_000
    call = run.until("sent", "publish")
    eventually(lambda: rig.s3.freeze_at is None)
    rig.kill("agent", "rec")
    rig.s3.mend()
    run.finish()

    assert call.phase == "failed"
    rig.settle()


@long
@pytest.mark.parametrize(("victim", "site"), [("agent", "tokyo"), ("agent", "rec"), ("cli", None)])
def test_rsync_ends_with_whoever_is_killed_and_is_resumed(rig, victim, site):
    need_program("rsync")
    run = one_volume(rig, ssh=["rec"], engine="rsync")
    run.let_go()
    eventually(lambda: rig.ssh["rec"].forth > 0.66 * SIZE)
    rig.kill(victim, site)

    rig.settle()
    assert rig.ssh["rec"].forth < SIZE + RESENT


@long
def test_a_lock_goes_whose_holder_was_killed_just_after_it_made_the_store(rig):
    rig.lay_out()
    rig.source(rig.files(2, 1000))
    run = rig.start()
    # The first call only looks whether the store is there.
    run.until_any(lambda call: call.phase == "after" and (rig.store() / ".shotrelay").exists())
    rig.kill("cli")
    (rig.store() / ".shotrelay/identity.lock").touch()

    rig.settle()
