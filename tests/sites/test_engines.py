"""One contract, for every engine, with the real programs."""

import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from shotrelay.cancel import Cancel, together
from shotrelay.config import load
from shotrelay.config.units import parse_rate
from shotrelay.embedded.process import free_port
from shotrelay.engines import TransferRequest, open_engine
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.errors import CancelledError, DamagedError, ShotrelayError, TemporaryError
from shotrelay.sites import Sites
from shotrelay.sites.credentials import NoConnections
from shotrelay.steps.deliver.by_name import STEPS
from tests.support.needs import need_program
from tests.support.sshd import keygen
from tests.support.world import World, assert_same_tree, eventually, flip

pytestmark = pytest.mark.slow

PROGRAMS = {
    "rsync": {"rsync": "rsync"},
    "rclone": {"rclone": "rclone"},
    "gridftp": {
        "globus-url-copy": "globus-gass-copy-progs",
        "globus-gridftp-server": "globus-gridftp-server-progs",
    },
}
PRESETS = list(PROGRAMS)
ENGINES = ["native", *PRESETS]
RESUMING = {"native", "rsync"}
WITHOUT_RATE = {"gridftp"}
SIZE = 6_000_001


@dataclass
class Bench:
    world: World
    sites: Sites
    link: dict

    def relink(self, **keys):
        self.link |= keys
        self.world.save()

    def image(self, site, volume="v"):
        return self.world.spool(site) / volume / "image.erofs"

    @property
    def part(self):
        return self.image("rec").with_name("image.part")

    def make(self, volume="v", size=SIZE):
        path = self.image("tokyo", volume)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(random.Random(volume).randbytes(size))
        return TransferRequest(volume, size, None)

    def transfer(self, shipment, progress=lambda *_: None, cancel=None, rate="400Mbps"):
        config = load(self.world.path)
        config.links[0].rate = parse_rate(rate)
        engine = open_engine(config, self.sites, config.links[0], Cancel())
        return engine.transfer(shipment, progress, cancel or Cancel())

    def interrupt(self, action, error):
        """Act in the middle of a transfer. Returns a shipment to try again, and the progress."""
        shipment = slow = self.make(size=4 * SIZE)
        if self.link["engine"] in WITHOUT_RATE:
            # Only its length can keep this one busy.
            slow = replace(shipment, size=2**36)
            os.truncate(self.image("tokyo"), slow.size)
        cancel, seen = Cancel(), [0]

        def progress(done, remark):
            if seen[-1] <= SIZE // 2 < done:
                action(cancel)
            seen.append(done)

        # Without the rate limit, it would be over before the first report.
        with pytest.raises(error):
            self.transfer(slow, progress, cancel, rate="24Mbps")
        assert SIZE // 2 < seen[-1] < slow.size
        assert not self.image("rec").exists()
        os.truncate(self.image("tokyo"), shipment.size)
        return replace(shipment, lease=2), seen

    def cancel(self):
        return self.interrupt(Cancel.set, CancelledError)

    def arrived(self, volume="v"):
        return self.image("rec", volume).read_bytes() == self.image("tokyo", volume).read_bytes()


def processes(matches):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if matches(process):
                found.append(int(process.name))
    return found


def holders(*paths):
    """The processes that have one of these files open."""
    return processes(lambda p: any(fd.readlink() in paths for fd in (p / "fd").iterdir()))


def tools_under(sshd):
    """The processes that came of a login to this server, other than agents."""
    home = f"HOME={sshd.home}".encode()
    return processes(
        lambda p: (
            home in (p / "environ").read_bytes().split(b"\0")
            and not (p / "exe").readlink().name.startswith("shotrelay-agent")
        )
    )


def link_keys(engine, reverse=False):
    for program, package in PROGRAMS.get(engine, {}).items():
        need_program(program, package)
    backwards = {"listen": "from", "encrypt": False} if engine == "native" else {"run_at": "to"}
    return {"engine": engine} | (backwards if reverse else {})


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def reverse():
    return False


both_ways = pytest.mark.parametrize(
    "reverse", [False, True], ids=["sender-dials", "receiver-dials"]
)


@contextmanager
def open_bench(world, sshd, keys, tokyo=True, rec=True, **receiver):
    # A path that a careless engine would split, expand or unquote.
    world.root = world.root / "a b*[c]?'%41$d"
    world.site("tokyo", sshd=sshd if tokyo else None, store=False)
    world.site("rec", sshd=sshd if rec else None, **receiver)
    link = world.link("tokyo", "rec", **keys)
    world.spool("rec").mkdir(parents=True)
    world.spool("tokyo").mkdir(parents=True)
    with closing(Sites(load(world.save()), NoConnections())) as sites, idle_engines_stopped(sites):
        yield Bench(world, sites, link)


@pytest.fixture
def bench(world, sshd, engine, reverse):
    with open_bench(world, sshd, link_keys(engine, reverse)) as bench:
        yield bench


def test_several_images_arrive_whole_and_are_not_sent_twice(bench):
    shipments = [bench.make(f"v{number}", 10**6 + number) for number in range(3)]

    sent = together(Cancel(), *(lambda _, one=one: bench.transfer(one) for one in shipments))

    assert all(bench.arrived(one.volume) for one in shipments)
    assert all(one.size >= 10**6 for one in sent)
    # The native engine also wants the manifest to match, so tests/engine shows it on a real volume.
    if bench.link["engine"] != "native":
        assert bench.transfer(shipments[0]).size == 0


@both_ways
def test_a_transfer_reports_progress_stops_at_both_ends_and_resumes_if_it_can(bench, sshd, engine):
    shipment, seen = bench.cancel()

    assert seen == sorted(seen)
    eventually(lambda: not tools_under(sshd) and not holders(bench.image("tokyo"), bench.part), 30)

    again = bench.transfer(shipment)

    assert bench.arrived()
    assert (again.size < shipment.size) == (engine in RESUMING)


def test_a_killed_tool_is_a_passing_fault_and_the_next_try_finishes(bench):
    def kill(_):
        for pid in holders(bench.image("tokyo")):
            os.kill(pid, signal.SIGKILL)

    shipment, _ = bench.interrupt(kill, TemporaryError)
    bench.transfer(shipment)

    assert bench.arrived()


def test_an_image_that_the_sender_lacks_is_damage(bench):
    with pytest.raises(DamagedError):
        bench.transfer(TransferRequest("v", SIZE, None))


@pytest.mark.parametrize("remote", ["tokyo", "rec", None])
def test_either_end_may_be_this_machine(world, sshd, engine, remote):
    with open_bench(world, sshd, link_keys(engine), remote == "tokyo", remote == "rec") as bench:
        bench.transfer(bench.make())

        assert bench.arrived()


def test_a_sync_delivers_all_but_the_file_that_arrived_corrupted(
    world, sshd, engine, no_waits, monkeypatch
):
    world.site("tokyo", store=False, direct=False)
    world.site("rec", sshd=sshd)
    world.link("tokyo", "rec", **link_keys(engine))
    # One volume, so that no two threads flip the same bit.
    source = world.directory("tokyo", ["rec"], {"bad": b"a needle", "good": b"hay"})
    transfer = STEPS["transfer"]

    def after_corruption(ctx, replica_id):
        for image in world.spool("tokyo").glob("*/image.erofs"):
            if (offset := image.read_bytes().find(b"needle")) > 0:
                flip(image, offset)
        return transfer(ctx, replica_id)

    monkeypatch.setitem(STEPS, "transfer", after_corruption)

    report = world.json("sync", status=1)

    assert [problem["key"] for problem in report["problems"]] == ["bad"]
    (source / "bad").unlink()
    assert_same_tree(source, world.store("rec"))


@pytest.mark.parametrize("length", [SIZE // 2, SIZE], ids=["short", "full"])
@pytest.mark.parametrize("engine", ["rsync"])
def test_a_part_with_holes_is_not_taken_for_one_to_resume(bench, length):
    shipment = bench.make()
    bench.part.parent.mkdir()
    bench.part.write_bytes(bytes(length))

    assert bench.transfer(shipment).size == SIZE
    assert bench.arrived()


@pytest.mark.parametrize("engine", ["rsync"])
def test_a_link_may_change_its_engine_in_the_middle_of_an_image(bench):
    bench.cancel()
    bench.relink(engine="native")
    shipment, _ = bench.cancel()
    bench.relink(engine="rsync")

    assert bench.transfer(shipment).size == shipment.size
    assert bench.arrived()
    assert not bench.part.with_name("image.journal").exists()


def test_progress_counts_a_temporary_file_and_not_its_holes(world, sshd, tmp_path):
    tool = tmp_path / "tool"
    tool.write_text(
        '#!/bin/sh\ndd if="$1" of="$2.tmp" bs=65536 count=1 seek=80 status=none\nexec sleep 600\n'
    )
    tool.chmod(0o755)
    keys = {"engine": "command", "command": [str(tool), "{source}", "{target}"]}
    cancel, seen = Cancel(), []

    def progress(done, remark):
        seen.append(done)
        if done:
            cancel.set()

    with open_bench(world, sshd, keys) as bench, pytest.raises(CancelledError):
        bench.transfer(bench.make(), progress, cancel)

    assert 0 < seen[-1] < SIZE // 2


def lasting_fault(bench, match):
    with pytest.raises(ShotrelayError, match=match) as caught:
        bench.transfer(bench.make(size=1000))
    return not isinstance(caught.value, TemporaryError) and "\n" not in str(caught.value)


@pytest.mark.parametrize("engine", PRESETS)
def test_a_refused_login_or_a_wrong_host_key_lasts_and_names_its_mend(bench, sshd, tmp_path):
    stranger = keygen(tmp_path / "other key")

    bench.relink(identity_file=str(tmp_path / "no key"))
    assert lasting_fault(bench, "can't read the key .*: check identity_file")

    bench.relink(identity_file=str(tmp_path / "other key"))
    assert lasting_fault(bench, "authorized_keys at rec")

    bench.relink(identity_file=str(sshd.key))
    rec = bench.sites.open("rec")
    rec.ssh = replace(rec.ssh, host_keys=(stranger,))
    assert lasting_fault(bench, "Host key verification failed.*sites.rec.address")
    assert not bench.part.exists()


@pytest.mark.parametrize("engine", PRESETS)
def test_an_sshd_that_is_down_is_a_passing_fault(bench):
    rec = bench.sites.open("rec")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        rec.ssh = replace(rec.ssh, port=deaf.getsockname()[1])

        with pytest.raises(TemporaryError, match="tokyo can reach it over SSH"):
            bench.transfer(bench.make(size=1000))


@pytest.mark.parametrize("engine", PRESETS)
def test_a_missing_program_lasts_and_names_its_package(world, engine, monkeypatch):
    keys = link_keys(engine)
    package = next(iter(PROGRAMS[engine].values()))
    with open_bench(world, None, keys) as bench:
        monkeypatch.setenv("PATH", str(world.root))

        assert lasting_fault(bench, f"tokyo: .* is missing: .*{package}")


@pytest.mark.parametrize("engine", ["gridftp"])
def test_a_gridftp_server_that_hangs_does_not_outlive_a_cancel(bench, sshd):
    def hang_and_cancel(cancel):
        (server,) = holders(bench.part)
        os.kill(server, signal.SIGSTOP)
        cancel.set()

    bench.interrupt(hang_and_cancel, CancelledError)

    eventually(lambda: not tools_under(sshd), 30)


@both_ways
def test_gridftp_waits_for_the_port_of_the_receiver_and_takes_no_other(world, sshd, reverse):
    port = free_port()
    keys = link_keys("gridftp", reverse)
    with (
        open_bench(world, sshd, keys, port=port, address="127.0.0.1") as bench,
        ThreadPoolExecutor() as pool,
    ):
        together(Cancel(), lambda _: bench.sites.open("tokyo"), lambda _: bench.sites.open("rec"))
        logins = sshd.logins()
        with socket.create_server(("127.0.0.1", port)):
            transfer = pool.submit(bench.transfer, bench.make())
            eventually(lambda: sshd.logins() >= logins + 2 or transfer.done())
            assert not transfer.done()
        transfer.result()

        assert bench.arrived()


def test_a_tool_that_corrupts_a_file_is_caught_by_our_own_verification(world, no_waits):
    tool = world.root / "tool"
    tool.write_text('#!/bin/sh\nsed s/needle/noodle/ <"$1" >"$2"\n')
    tool.chmod(0o755)
    world.pair(engine="command", command=[str(tool), "{source}", "{target}"])
    world.directory("tokyo", ["rec"], {"bad": b"a needle", "good": b"hay"})

    report = world.json("sync", status=1)

    assert [problem["key"] for problem in report["problems"]] == ["bad"]
    assert os.listdir(world.store("rec")) == ["good"]
    assert world.json("status", status=1)["coverage"][0]["verified_files"] == 1
    assert world.json("locate", "lhd", "--key", "bad", status=1)["files"][0]["sites"] == []
