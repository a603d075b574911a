import contextlib
import random
import socket
import subprocess

import pytest

from tests.agent.driver import Refused
from tests.engine.ends import MB, Link, path, wait_until
from tests.support.needs import need_program, need_root

CHUNK = 128 << 10
SIZE = 40 * MB


@pytest.fixture
def under_way(link):
    """A slow transfer that has written its first journal. Gives its calls and the image's bytes."""
    data = link.put(SIZE)
    link.settings["rate_bps"] = 8 * 4 * MB
    calls = link.start()
    wait_until(link.receiver.journalled_chunks)
    return calls, data


def cancel(end, call):
    end.agent.send({"cancel": call})
    with pytest.raises(Refused):
        end.agent.finish(call)


@pytest.mark.parametrize("victim", ["sender", "receiver"])
@pytest.mark.parametrize("what", ["engine", "agent"])
def test_a_transfer_resumes_after_a_kill(link, under_way, victim, what):
    calls, data = under_way
    end = getattr(link, victim)
    calls = dict(zip((link.sender, link.receiver), calls, strict=True))
    if what == "engine":
        end.kill_engine()
        with pytest.raises(Refused, match=r"passing: the engine .* ended"):
            end.agent.finish(calls[end])
    else:
        end.replace_agent()
    del calls[end]
    cancel(*calls.popitem())
    kept = link.receiver.journalled_chunks() * CHUNK
    assert not link.receiver.image().exists()

    end.open()
    link.settings["rate_bps"] = 8e9
    assert 0 < link.move(lease=2)["received_bytes"] <= SIZE - kept
    assert link.receiver.image().read_bytes() == data


@pytest.mark.parametrize("change", ["hash", "part"])
def test_a_journal_is_void_for_another_image_or_without_its_file(link, under_way, change):
    calls, data = under_way
    cancel(link.sender, calls[0])
    cancel(link.receiver, calls[1])
    if change == "part":
        link.receiver.image().with_name("image.part").unlink()
    link.settings["rate_bps"] = 8e9
    assert link.move(hash="other" if change == "hash" else "first")["received_bytes"] == SIZE
    assert link.receiver.image().read_bytes() == data


def test_a_higher_lease_takes_a_running_transfer_over(link, under_way):
    calls, data = under_way
    newer = link.receive(lease=2)
    with pytest.raises(Refused, match="fenced"):
        link.receiver.agent.finish(calls[1])
    link.set_rate(8e9)
    assert link.finish((calls[0], newer))["received_bytes"] < SIZE
    assert link.receiver.image().read_bytes() == data


def test_an_image_that_shrinks_on_the_way_is_damaged(link, under_way):
    link.sender.image().write_bytes(b"")
    with pytest.raises(Refused, match=r"damaged: .* is too short"):
        link.sender.agent.finish(under_way[0][0])
    assert not link.receiver.image().exists()


@pytest.mark.parametrize("encrypt", [True, False])
def test_flipped_bits_never_reach_the_image(link, new_proxy, encrypt):
    proxy = new_proxy(link.receiver.port, flip_at=random.Random(1).sample(range(8 * MB), 6))
    link.settings |= {"encrypt": encrypt, "paths": [path(proxy.port)]}
    data = link.put(10 * MB)
    assert link.move()["sent_bytes"] > 10 * MB
    assert link.receiver.image().read_bytes() == data


def test_a_transfer_outlives_the_loss_of_all_connections(link, new_proxy):
    proxy = new_proxy(link.receiver.port)
    link.settings |= {"rate_bps": 8 * 10 * MB, "paths": [path(proxy.port)]}
    data = link.put(SIZE)
    calls = link.start()
    wait_until(lambda: proxy.carried > 2 * MB)
    proxy.hang_up()
    link.set_rate(8e9)
    link.finish(calls)
    assert link.receiver.image().read_bytes() == data


@pytest.mark.slow
def test_the_other_path_carries_on_when_one_goes_silent(link, new_proxy):
    proxies = [new_proxy(link.receiver.port) for _ in range(2)]
    link.settings["paths"] = [path(proxy.port, rate_bps=8 * 10 * MB) for proxy in proxies]
    data = link.put(20 * MB)
    calls = link.start()
    wait_until(lambda: all(proxy.carried > MB for proxy in proxies))
    proxies[0].silent = True
    link.finish(calls)
    assert link.receiver.image().read_bytes() == data
    assert proxies[1].carried > 10 * MB


@pytest.mark.slow
def test_a_closed_port_is_a_passing_error_that_names_it(link):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        link.settings |= {"paths": [path(port)], "stall_s": 0.5}
        calls = link.start(size=MB, content="generated")
        for end, call in zip((link.sender, link.receiver), calls, strict=True):
            with pytest.raises(Refused, match=f"passing: .*no connection .* 127.0.0.1:{port}"):
                end.agent.finish(call)


@pytest.mark.slow
def test_garbage_and_idle_connections_get_nothing_and_stall_nothing(link, undo):
    def stranger():
        return undo.enter_context(socket.create_connection(("127.0.0.1", link.receiver.port), 30))

    data = link.put(5 * MB)
    for _ in range(300):
        stranger()
    calls = link.start()
    noise = random.Random(1)
    for start in b"", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x00\x40", b"\x17\x03\x03\x01\x00":
        noisy = stranger()
        with contextlib.suppress(ConnectionError):
            noisy.sendall(start + noise.randbytes(20_000))
            assert noisy.recv(1) == b""
    link.finish(calls)
    assert link.receiver.image().read_bytes() == data


@pytest.mark.parametrize("listener", ["sender", "receiver"])
def test_a_dialler_with_another_key_neither_reads_nor_writes(new_end, listener):
    ends = {
        end: new_end(end, ["127.0.0.1"] if end == listener else None)
        for end in ("sender", "receiver")
    }
    link = Link(**ends)
    data = link.put(MB)
    dialler = "receiver" if listener == "sender" else "sender"
    stranger = new_end("stranger")
    false = Link(**ends | {dialler: stranger}, stall_s=1)
    false.sizes["v"] = MB
    if dialler == "sender":
        stranger.image().parent.mkdir()
        stranger.image().write_bytes(bytes(MB))
        waiting, attempt = link.receive(), false.send()
    else:
        waiting, attempt = link.send(), false.receive()
    with pytest.raises(Refused, match=r"passing: .*no (answer|connection)"):
        stranger.agent.finish(attempt)
    assert stranger.journalled_chunks() == link.receiver.journalled_chunks() == 0

    link.finish((link.send(), waiting) if dialler == "sender" else (waiting, link.receive()))
    assert link.receiver.image().read_bytes() == data


def test_a_listener_with_another_key_is_refused(link, new_end):
    impostor = new_end("impostor", ["127.0.0.1"])
    link.settings |= {"paths": [path(impostor.port)], "stall_s": 2}
    with pytest.raises(Refused, match="an engine with another key answered"):
        link.sender.agent.finish(link.send(size=MB, content="generated"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("tmpfs", "size=4m"), ("ramfs", "mode=700")])
def test_a_full_spool_is_refused_at_once_and_one_without_direct_io_works(
    undo, new_end, tmp_path, kind, options
):
    need_root("to mount a file system")
    spool = tmp_path / "b"
    spool.mkdir()
    subprocess.run([need_program("mount"), "-t", kind, "-o", options, kind, spool], check=True)
    undo.callback(subprocess.run, ["umount", "--lazy", spool], check=True)
    link = Link(new_end("a"), new_end("b", ["127.0.0.1"]))
    data = link.put(5 * MB + 1)
    if kind == "tmpfs":
        with pytest.raises(Refused, match=r"passing: cannot make room for .* free some space"):
            link.receiver.agent.finish(link.receive())
        assert not (spool / "v" / "image.part").exists()
    else:
        link.move()
        assert link.receiver.image().read_bytes() == data
