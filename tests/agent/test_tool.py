"""The operations of the `command` engine."""

import os
from pathlib import Path

import pytest

from tests.agent.driver import Refused, alive, eventually


def run(site, script, *words, **args):
    return site.agent.start("run", argv=["sh", "-c", script, *words], spool=site.spool, **args)


@pytest.fixture
def sent(site):
    """An image as its sender has it, and the arguments that accept it."""
    packed = site.pack_objects({"a": b"data"})
    image = site.image().read_bytes()
    site.agent.call("release", spool=site.spool, volumes=["v"], staged_only=False)
    return image, {"slot": site.slot()} | {k: packed[k] for k in ("image_size", "manifest_hash")}


def test_an_image_that_a_tool_wrote_is_accepted_once_and_for_all(site, sent):
    image, accept = sent
    part = Path(site.agent.call("expect", slot=site.slot())["path"])
    part.write_bytes(image[:100])
    expected = site.agent.call("expect", slot=site.slot())
    assert (expected["bytes"], expected["whole"]) == (100, False)
    part.write_bytes(image)
    for _ in range(2):
        site.agent.call("accept", **accept)
    assert site.image().read_bytes() == image
    assert site.agent.call("expect", slot=site.slot())["whole"]


@pytest.mark.parametrize(
    "harm",
    [lambda image: image[:-1], lambda image: image.replace(b'"etag"', b'"gate"')],
    ids=["size", "manifest"],
)
def test_a_wrong_part_is_removed(site, sent, harm):
    image, accept = sent
    part = Path(site.agent.call("expect", slot=site.slot())["path"])
    part.write_bytes(harm(image))
    with pytest.raises(Refused, match=r"^passing"):
        site.agent.call("accept", **accept)
    assert not part.exists()
    assert not site.image().exists()


def test_run_gives_the_status_and_the_end_of_the_output(site):
    script = 'seq 100000; echo "$0 $SECRET" >&2; exit 3'
    ran = site.agent.finish(run(site, script, "$(no shell)", env={"SECRET": "s"}))
    assert (ran["status"], len(ran["output"])) == (3, 4096)
    assert ran["output"].endswith("100000\n$(no shell) s\n")


def test_files_are_private_and_last_as_long_as_the_program(site):
    script = 'stat -c %a "$0" "$0/key"; cat "$0/key"'
    ran = site.agent.finish(run(site, script, "{files}", files={"key": "secret"}, lock="link"))
    assert ran["output"].split() == ["700", "600", "secret"]
    assert os.listdir(site.spool) == []


def test_programs_with_one_lock_take_turns(site):
    script = 'mkdir "$0" && sleep 0.05 && rmdir "$0"'
    calls = [run(site, script, site.root / "turn", lock="link") for _ in range(4)]
    assert [site.agent.finish(call)["status"] for call in calls] == [0] * 4


def test_waiting_for_the_lock_can_be_cancelled(site):
    run(site, 'touch "$0"; sleep 600', site.root / "held", lock="link")
    eventually((site.root / "held").exists)
    waiting = run(site, "true", lock="link")
    site.agent.send({"cancel": waiting})
    with pytest.raises(Refused, match=r"^cancelled"):
        site.agent.finish(waiting)


def test_a_missing_program_is_a_permanent_error(site):
    with pytest.raises(Refused, match=r"^permanent: the program no-such-tool is missing"):
        site.agent.call("run", argv=["no-such-tool"], spool=site.spool)


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_program_and_its_children_end_with_the_call(site, new_agent, how):
    record = site.root / "pids"
    script = 'sleep 600 & echo $$ $! > "$0.new"; mv "$0.new" "$0"; wait'
    call = run(site, script, record, files={"key": "secret"})
    eventually(record.exists)
    pids = record.read_text().split()
    assert all(map(alive, pids))
    if how == "kill":
        site.agent.kill()
    else:
        site.agent.send({"cancel": call})
        with pytest.raises(Refused, match=r"^cancelled"):
            site.agent.finish(call)
    eventually(lambda: not any(map(alive, pids)))
    new_agent().call("run", argv=["true"], spool=site.spool)
    assert os.listdir(site.spool) == []
