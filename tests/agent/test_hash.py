import fcntl

import pytest

from tests.agent.driver import write


def test_hash_gives_what_pack_would_and_writes_nothing(varied):
    files = varied.scan()
    call = varied.agent.start("hash", root=varied.root, files=files, read_rate=None)
    hashed = varied.agent.finish(call)
    assert list(varied.spool.iterdir()) == []
    assert hashed == {"hashes": varied.pack(files)["hashes"], "left_out": []}
    assert varied.agent.events[call][0]["total"] == sum(file["size"] for file in files)


def test_hash_leaves_out_what_has_changed_or_gone(site):
    write(site.root, {"a": b"a", "b": b"b", "c": b"c"})
    files = site.scan()
    write(site.root, {"a": b"longer"})
    (site.root / "b").unlink()
    hashed = site.agent.call("hash", root=site.root, files=files)
    assert {file["id"]: file["code"] for file in hashed["left_out"]} == {1: "changed", 2: "gone"}
    assert [number for number, _ in hashed["hashes"]] == [3]


@pytest.mark.parametrize("op", ["hash", "pack"])
def test_calls_with_one_name_draw_their_read_rate_from_one_file(site, new_agent, op):
    write(site.root, {"a": b"a" * 1000})
    files, other = site.scan(), new_agent()

    def start(agent, volume, name):
        rate = {"spool": site.spool, "name": name, "bps": 10**6}
        if op == "pack":
            return agent.start_pack(**site.pack_args(files, volume), read_rate=rate)
        return agent.start(op, root=site.root, files=files, read_rate=rate)

    with (site.spool / ".rate-lhd").open("w") as bucket:
        fcntl.flock(bucket, fcntl.LOCK_EX)
        waiting = {site.agent: start(site.agent, "v", "lhd"), other: start(other, "w", "lhd")}
        for agent, call in waiting.items():
            assert agent.finish(start(agent, "x", "iter"))["left_out"] == []
            assert not any(event["bytes"] for event in agent.events[call])
    assert [len(agent.finish(call)["hashes"]) for agent, call in waiting.items()] == [1, 1]
