import os
import socket

import pytest

from tests.agent.driver import Refused, Site
from tests.engine.ends import MB, Link, path

CHUNK = 128 << 10


@pytest.mark.parametrize("encrypt", [True, False])
@pytest.mark.parametrize("listener", ["sender", "receiver"])
def test_images_of_any_size_arrive_whichever_end_listens(new_end, listener, encrypt):
    ends = [
        new_end(end, ["127.0.0.1"] if end == listener else None) for end in ("sender", "receiver")
    ]
    link = Link(*ends, encrypt=encrypt)
    for size in 0, 1, 4096, CHUNK, CHUNK + 1, 20 * MB + 7:
        volume = f"v{size}"
        data = link.put(size, volume)
        result = link.move(volume)
        assert link.receiver.image(volume).read_bytes() == data
        assert result["received_bytes"] == sum(count for _, count in result["timeline"]) == size
        assert "image.part" not in os.listdir(link.receiver.spool / volume)


@pytest.mark.parametrize("encrypt", [True, False])
def test_the_payload_shows_on_the_wire_only_without_encryption(link, new_proxy, encrypt):
    proxy = new_proxy(link.receiver.port)
    link.settings |= {"encrypt": encrypt, "paths": [path(proxy.port)], "name": "a-private-name"}
    data = link.put(5000)
    link.move()
    assert (data[1000:1032] in proxy.sample) == (not encrypt)
    assert b"a-private-name" not in proxy.sample


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_memory_transfer_touches_no_disk(link, encrypt):
    link.settings["encrypt"] = encrypt
    assert link.move(size=30 * MB + 1, content="generated")["received_bytes"] == 30 * MB + 1
    assert os.listdir(link.sender.spool) == os.listdir(link.receiver.spool) == []


def test_a_link_works_over_ipv6_and_by_name(new_end):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    link = Link(new_end("a"), new_end("b", ["::1", "localhost"]))
    for local, remote in ("::1", "::1"), (None, "localhost"):
        link.settings |= {"name": remote, "paths": [path(link.receiver.port, remote, local=local)]}
        assert link.move(size=MB, content="generated")["received_bytes"] == MB


def test_one_port_serves_several_links_and_both_directions(link, new_end):
    links = [link, Link(new_end("c"), link.receiver), Link(link.receiver, link.sender)]
    images = [each.put(3 * MB, f"v{number}") for number, each in enumerate(links)]
    calls = [each.start(f"v{number}") for number, each in enumerate(links)]
    for number, each in enumerate(links):
        each.finish(calls[number])
        assert each.receiver.image(f"v{number}").read_bytes() == images[number]


def test_connections_stay_warm_from_volume_to_volume(link):
    def ports():
        return {each.laddr.port for each in link.sender.engine.net_connections()}

    link.move("first", size=MB, content="generated")
    before = ports()
    link.sender.replace_agent()
    link.move("second", size=MB, content="generated")
    assert 0 < len(before) <= 64
    assert before <= ports()


def test_an_image_that_is_whole_is_not_sent_again(link):
    link.put(MB)
    link.move()
    result = link.move()
    assert (result["sent_bytes"], result["received_bytes"]) == (0, 0)


def test_an_image_of_the_same_size_with_another_manifest_is_replaced(link, tmp_path):
    site = Site(link.sender.agent, tmp_path)
    site.spool = link.sender.spool
    sent = []
    for data in b"first", b"other", None:
        if data:
            site.agent.call("release", spool=site.spool, volumes=["v"])
            packed = site.pack_objects({"key": data})
        result = link.move(
            size=packed["image_size"], hash=packed["manifest_hash"], content="manifest"
        )
        sent.append(result["received_bytes"])
        assert link.receiver.image().read_bytes() == link.sender.image().read_bytes()
    assert sent == [5, 5, 0]


@pytest.mark.parametrize(("size", "fault"), [(None, "is missing"), (5, "has 5 bytes")])
def test_a_missing_or_short_image_is_damaged(link, size, fault):
    if size:
        link.put(size)
    with pytest.raises(Refused, match=f"damaged: .*image.erofs {fault}"):
        link.sender.agent.finish(link.send(size=MB))


def test_a_higher_priority_overtakes_and_equals_keep_their_order(link):
    link.settings["rate_bps"] = 1000
    agent, calls = link.sender.agent, {}
    for volume, priority in ("first", 0), ("second", 0), ("urgent", 5):
        calls[volume] = link.start(volume, size=10 * MB, content="generated", priority=priority)
        # Its first event shows that the engine has queued it.
        while not agent.events[calls[volume][0]]:
            agent.call("inspect", paths=[], programs=[])
    link.set_rate(1e8)
    finished = {volume: link.finish(each)["finished_at"] for volume, each in calls.items()}
    assert sorted(finished, key=finished.get) == ["urgent", "first", "second"]


def test_concurrent_transfers_share_one_rate(link):
    link.settings["rate_bps"] = 8 * 20 * MB
    calls = [link.start(f"v{number}", size=5 * MB, content="generated") for number in range(4)]
    results = [link.finish(each) for each in calls]
    # A slow machine can only make this longer.
    span = max(each["finished_at"] for each in results) - min(e["started_at"] for e in results)
    assert sum(each["received_bytes"] for each in results) == 20 * MB
    assert span > 0.9


def test_time_in_the_queue_is_no_stall(link):
    link.settings |= {"rate_bps": 8 * 10 * MB, "stall_s": 2}
    urgent = link.start("urgent", size=35 * MB, content="generated", priority=1)
    queued = link.start("queued", size=20 * MB, content="generated")
    link.finish(urgent)
    link.set_rate(8e9)
    assert link.finish(queued)["received_bytes"] == 20 * MB
    assert {"bytes", "total", "rate_bps", "connections", "rtt_ms", "bottleneck"} == set(
        link.sender.agent.events[urgent[0]][-1]
    )


@pytest.mark.parametrize("keep", [True, False])
def test_the_disk_probe_leaves_an_image_only_if_asked(new_end, keep):
    end = new_end("a")
    slot = {"spool": end.spool, "volume": "v", "lease": 1}
    speeds = end.agent.call("disk_probe", slot=slot, size=9 * MB + 1, keep=keep)
    assert min(speeds["write_bps"], speeds["read_bps"]) > 0
    assert end.image().exists() == keep
    if keep:
        data = end.image().read_bytes()
        blocks = [data[at : at + 4096] for at in range(0, len(data), 4096)]
        assert (len(data), len(set(blocks))) == (9 * MB + 1, len(blocks))
