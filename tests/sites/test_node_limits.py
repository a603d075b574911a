"""A node's agent may be broken or taken over. What it sends is bounded and checked."""

import base64
import itertools
import json
import queue
from types import SimpleNamespace

import pytest

from shotrelay.admin import get
from shotrelay.agent import client
from shotrelay.agent.client import PROTOCOL, Agent, Pipes
from shotrelay.agent.node import Run
from shotrelay.agent.source import Hash, List
from shotrelay.cancel import Cancel
from shotrelay.config import Link, Site
from shotrelay.domain.selection import Selection
from shotrelay.engines import TransferRequest
from shotrelay.engines.command import CommandEngine
from shotrelay.engines.interface import Ends
from shotrelay.errors import ShotrelayError, TemporaryError
from tests.support.world import shots


def mock_agent(answer):
    """`answer` gives the pieces of output for each line that isn't a heartbeat."""
    greeting = json.dumps({"protocol": PROTOCOL, "version": "0"}).encode() + b"\n"
    answers = queue.Queue()
    output = itertools.chain([greeting], itertools.chain.from_iterable(iter(answers.get, None)))

    def write(line):
        if message := json.loads(line):
            answers.put(answer(message))

    return Agent(
        "rec", Pipes(write, lambda _: next(output, b""), lambda _: b"", lambda: answers.put(None))
    )


def line(**message):
    return json.dumps(message).encode() + b"\n"


def test_an_endless_line_ends_the_connection(monkeypatch):
    monkeypatch.setattr(client, "_LONGEST_LINE", 4 * 2**20)
    pieces = iter([b"x" * 2**20] * 100)

    with pytest.raises(TemporaryError, match="a line is longer than 4 MiB"):
        mock_agent(lambda _: pieces).call("inspect", Cancel())
    assert len(list(pieces)) == 95


def test_a_long_line_on_stderr_is_cut():
    pieces = iter([b"x" * 1000] * 1000 + [b"\nthe end"])
    assert list(client._lines(lambda _: next(pieces, b""), 8, cut=True)) == [b"x" * 8, b"the end"]


@pytest.mark.parametrize(
    "reply",
    [
        b"[]\n",
        b"[" * 200_000 + b"\n",
        line(id=[1], result={}),
        line(id=1),
        line(id=1, error="text"),
        line(id=1, error={"kind": "passing", "code": "made_up", "message": ""}),
    ],
    ids=range(6),
)
def test_a_line_that_is_not_of_the_protocol_ends_the_connection(reply):
    with pytest.raises(TemporaryError, match="it broke the protocol"):
        mock_agent(lambda _: [reply]).call("inspect", Cancel())


@pytest.mark.parametrize(
    ("operation", "result", "where"),
    [
        (Run("/", []), {"status": 0}, "output"),
        (Run("/", []), {"status": "0", "output": ""}, "$.status"),
        (Run("/", []), {"status": 0, "output": "", "new\n" * 1000: 1}, "unknown field"),
        (List("/"), {"directories": [{"hex": "xyz"}]}, "$.directories[0]"),
        (List("/"), {"directories": [5]}, "$.directories[0]"),
        (Hash("/", []), {"hashes": [[1, "ab"]], "left_out": []}, "$.hashes[0][1]"),
        (Hash("/", []), {"hashes": [[1, 5]], "left_out": []}, "$.hashes[0][1]"),
    ],
    ids=range(7),
)
def test_a_result_of_the_wrong_shape_is_one_short_line(operation, result, where):
    agent = mock_agent(lambda _: [line(id=1, result=result)])
    with pytest.raises(ShotrelayError, match=r"rec: the agent's answer to \w+ has an") as raised:
        operation.call(agent, Cancel())
    agent.close()

    said = str(raised.value)
    assert where in said
    assert "\n" not in said
    assert len(said) < 500


def test_a_call_without_credentials_gets_none():
    def answer(message):
        return [line(id=1, result=message["result"]) if "answer" in message else line(id=1, ask=7)]

    agent = mock_agent(answer)
    assert agent.call("inspect", Cancel()).keys() == {"refusal"}
    agent.close()


@pytest.fixture
def get_from_mock(world):
    """Gets a real store's shot from a node that sends these chunks, or claims this size."""
    world.site("rec")
    world.directory("rec", ["rec"], shots([948600], diagnostics=["FIR1"]))
    world.run("sync")

    def run(chunk=None, size=2000):
        with get.at_path(str(world.root / "rec/store")) as real:
            order = get.Order("lhd", Selection(), world.root / "into", None, lambda *_: None)
            args = order.find(real, [948600])._arguments()
            found = real.here.call("find", Cancel(), **args)
            (file := found["files"][0]["file"])["size"] = size
            event = {"id": file["id"], "start": 0, "data": "AAAA"} | (chunk or {})

            def answer(message):
                if message.get("op") == "find":
                    return [line(id=message["id"], result=found)]
                return [line(id=2, event=event), line(id=2, result={"left_out": []})]

            site = Site(spool="/spool", ssh="node")
            node = SimpleNamespace(agent=mock_agent(answer), site=site, title="rec")
            store = get.OpenStore(node, real.described, real.here)
            try:
                list(get.get(store, order, Cancel()))
            finally:
                node.agent.close()

    return run


def test_get_writes_only_within_the_files_that_it_asked_for(get_from_mock):
    too_long = base64.b64encode(bytes(2001)).decode()
    wrong = [{"start": 2**40}, {"start": -1}, {"id": 999}, {"data": too_long}]
    for chunk in wrong:
        with pytest.raises(
            ShotrelayError, match="rec sent data that doesn't belong to the requested"
        ):
            get_from_mock(chunk)
    with pytest.raises(ShotrelayError, match="rec: the agent's answer to read has an unexpected"):
        get_from_mock({"data": 5})
    with pytest.raises(ShotrelayError, match="don't fit into"):
        get_from_mock(size=2**60)


def tool_arguments(spool, claimed):
    """Of a link's tool, when both nodes name `claimed` wherever they are asked for a path."""
    runs = []

    def answer(message):
        if message["op"] == "run":
            runs.append(message["args"]["argv"])
        report = dict.fromkeys(("exists", "is_dir", "readable", "writable"), True)
        report |= {"path": claimed, "free": 0, "store_id": None}
        results = {
            "expect": {"whole": False, "bytes": 0, "path": claimed},
            "inspect": {"paths": [report], "programs": {"rsync": claimed}},
            "run": {"status": 0, "output": ""},
            "accept": {},
        }
        return [line(id=message["id"], result=results[message["op"]])]

    sender, receiver = (
        SimpleNamespace(name=n, title=n, agent=mock_agent(answer), site=Site(spool=spool), ssh=None)
        for n in ("tokyo", "rec")
    )
    link = Link.model_validate({"from": "tokyo", "to": "rec", "rate": "1Gbps", "engine": "rsync"})
    try:
        engine = CommandEngine(Ends(link, sender, receiver, False))
        engine.transfer(TransferRequest("v", 1, None), lambda *_: None, Cancel())
    finally:
        sender.agent.close()
        receiver.agent.close()
    [argv] = [argv for argv in runs if argv[0] == "rsync"]
    return argv[-2:]


def test_a_node_chooses_no_path_for_a_tool():
    assert tool_arguments("/spool", "/etc/passwd") == [
        "/spool/v/image.erofs",
        "/spool/v/image.part",
    ]
    assert tool_arguments("~/spool", "/home/d.t-n")[1] == "/home/d.t-n/spool/v/image.part"
    for home in ("-e sh", "host:/x", "/home/../etc", "/a;b", "/a\n"):
        with pytest.raises(ShotrelayError, match="spool without ~"):
            tool_arguments("~/spool", home)
    with pytest.raises(ShotrelayError, match="unexpected format"):
        tool_arguments("~/spool", None)
