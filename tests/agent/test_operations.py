"""The typed operations in Python and the agent's own agree, field by field."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from shotrelay.agent import audit, engine, get, node, records, remove, restore, source, spool, store
from shotrelay.agent.operation import Blake3, Operation, signature
from shotrelay.agent.values import Bases, Drafts, Entry, Slot, Store
from shotrelay.cancel import Cancel, together
from shotrelay.errors import ShotrelayError
from shotrelay.sites.local import start_agent
from tests import CHECKOUT

OPERATIONS = {signature(one)[0]: one for one in Operation.__subclasses__()}
# What the agent takes and Python has no use for.
UNUSED = {
    ("engine_open",): {"idle_s"},
    ("engine_send",): {"timeline", "landing", "drafts"},
    ("audit_receipt", "files"): {"offset"},
}
# Fields that are rare, or may be 0 here. They are checked wherever another test meets them.
NOT_PROVOKED = {
    *("Escaped.key", "Escaped.path", "Error.kind", "Error.code", "Error.message"),
    *("Report.unlisted", "Report.done", "Report.total", "Holdings.done", "Holdings.total"),
    *("Reading.start", "Reading.done", "Holding.lies_in", "Manifested.lies_in"),
}


@pytest.fixture
def agent(agent_binary):
    with contextlib.closing(start_agent("here", [str(agent_binary)])) as agent:
        yield agent


def test_both_languages_have_the_same_operations():
    rust = "".join(file.read_text() for file in (CHECKOUT / "agent/src").rglob("*.rs"))
    assert set(re.findall(r'"(\w+)" => request\.to\(', rust)) == OPERATIONS.keys()


def records_in(shape, path=(), wrap=lambda value: value):
    """Each record in a type, with the names that lead there and a way to put a value there."""
    match shape:
        case inspect.StructType() | inspect.DataclassType():
            yield shape, path, wrap
            for one in shape.fields:
                name = one.encode_name
                yield from records_in(one.type, (*path, name), lambda v, name=name: wrap({name: v}))
        case inspect.UnionType():
            for one in shape.types:
                yield from records_in(one, path, wrap)
        case inspect.CollectionType():
            yield from records_in(shape.item_type, path, lambda v: wrap([v]))
        case inspect.TupleType():
            for one in shape.item_types:
                yield from records_in(one, path, lambda v: wrap([v]))


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_arguments_have_the_same_fields(agent, name):
    def refusal(args):
        with pytest.raises(ShotrelayError, match="bad arguments") as raised:
            agent.call(name, Cancel(), **args)
        return str(raised.value)

    for shape, path, wrap in records_in(inspect.type_info(OPERATIONS[name])):
        ours = {one.encode_name for one in shape.fields}
        if shape.cls in (Entry, audit.FileOutcomes):
            # serde lists no fields for these, but minds a wrong type only in one that it knows.
            for field in ours:
                assert "invalid type" in refusal(wrap({field: 1.5})), (path, field)
        else:
            theirs = set(re.findall(r"`(\w+)`", refusal(wrap({"?": 0}))))
            assert theirs == ours | UNUSED.get((name, *path), set()), path


def fields_set(value):
    if isinstance(value, msgspec.Struct):
        for one in msgspec.structs.fields(value):
            held = getattr(value, one.name)
            if one.required or held:
                yield type(value), one.name
            yield from fields_set(held)
    elif isinstance(value, list | tuple):
        for one in value:
            yield from fields_set(one)


def test_the_results_and_events_have_the_same_fields(agent, tmp_path):
    """Decoding refuses a field too many or too few, so each only has to come by once."""
    called, answers = set(), []

    def call(operation, cancel=None):
        called.add(type(operation))
        answers.append(result := operation.call(agent, cancel or Cancel(), answers.append))
        return result

    def events(operation):
        start = len(answers)
        call(operation)
        return answers[start:-1]

    @contextlib.contextmanager
    def holding(operation):
        called.add(type(operation))
        with contextlib.closing(operation.stream(agent, Cancel())) as stream:
            answers.append(held := next(stream))
            yield held.path

    root, top, here = tmp_path / "source", tmp_path / "store", str(tmp_path / "spool")
    (root / "7").mkdir(parents=True)
    for name in (b"7/a", b"\xff", b"gone"):
        (root / os.fsdecode(name)).write_bytes(b"data")
    made = Store(str(top), "here", catalog="c", format="files", create=True)
    ours = replace(made, id=call(node.Prepare(here, made)).store_id, create=False)
    call(store.Claim(ours, "c", {"src": 1}))
    call(node.Inspect([here], ["sh"]))
    call(node.Run(here, ["true"]))
    with holding(node.Trial(here, "trial", here)):
        pass
    with holding(node.Mark(here)) as lock:
        call(node.Sees([here], lock))

    call(source.List(str(root), top_only=True))
    call(source.Children(str(root), b""))
    listed = sorted(file for event in events(source.List(str(root))) for file in event.files)
    assert [file[0] for file in listed] == [b"7/a", b"gone", b"\xff"]
    entries = [Entry(id, key, 1, *rest, 7, None, None) for id, (key, *rest) in enumerate(listed, 1)]
    (root / "gone").unlink()
    call(source.Hash(str(root), entries))
    slot = Slot(here, "v", 1)
    piece = source.Object(1, "a", 3, piece=source.Piece(0, "AAAA"))
    call(source.Stage(Slot(here, "staged", 1), "true", [], {}, "bucket", [piece]))

    layout = call(spool.LayOut(slot, "src", "url", None, entries, str(root))).layout_hash
    packed = call(spool.Pack(slot, layout, "image", entries))
    hashes, manifest = {id: Blake3(digest) for id, digest in packed.hashes}, packed.manifest_hash
    entries = [msgspec.structs.replace(e, blake3=hashes[e.id]) for e in entries if e.id in hashes]
    order = [store.Ordered(e.id, e.key, 1, e.kind, e.size, e.blake3) for e in entries]
    call(store.Publish(slot, manifest, ours, "src", None, order, hidden=[1]))
    shown = msgspec.structs.replace(entries[0], volume="v")
    call(store.Reveal(ours, "src", [store.Shot(b"7/", 1, 7, [shown])]))
    call(store.Adopt(ours, "src", "url", None, "w", True, entries))
    call(store.Fingerprints(ours, "src", Bases([shown]), [(1, 4)]))
    call(store.KeepDrafts(Drafts(here, None, "src"), []))
    call(store.Retire(ours, "src", "v", []))

    seventh = get.Wanted(shots=[(7, 7)])
    held, into = call(get.Find(ours, "src", seventh)).files, str(tmp_path / "into")
    call(get.Find(ours, "src", seventh, most=0))
    call(remove.Verify(ours, "src", [shown]))
    call(get.Read(ours, "src", held, None))
    with holding(get.Scratch(into)) as scratch:
        call(get.Read(ours, "src", held, scratch))
        call(get.Keep(scratch, into, held, [one.file.id for one in held], None))

    call(records.RecordsWriteRules(ours, "{}"))
    call(records.RecordsRules(ours))
    call(records.RecordsAmend(ours, "src", "v", [], []))
    call(records.RecordsHoldings(ours, "src", [], [], True))
    call(audit.AuditList(ours, "src"))
    call(audit.AuditShots(ours, "src", [audit.Shown(b"7/", 7, 1)]))
    closed = audit.FileMode(b"7/a", 1, 4, entries[0].mtime_ns, 0o600, True)
    call(audit.AuditModes(ours, "src", "look", [("v", None, 0o600)], [], [closed], []))
    fates = audit.FileOutcomes([], [], [], [])
    call(audit.AuditReceipt(ours, "src", "url", None, "v", manifest, entries, fates))
    call(audit.AuditAlone(ours, b3sum=True))
    (top / "src/7/a").write_bytes(b"rot!")
    expected = audit.Expected(b"7/a", "file", 4, hashes[1])
    volume = audit.Volume("v", None, manifest, [], False)
    call(audit.AuditRead(ours, "src", [expected], [], [volume], None))
    call(audit.AuditAlone(ours, b3sum=False))
    call(records.RecordsRenumber(ours, "src", [("v", [b"7/a"])], 1))
    for receipt in (top / ".shotrelay/receipts/src").iterdir():
        receipt.unlink()
        receipt.write_bytes(b"rot!")
    call(records.RecordsHoldings(ours, "src", [], [], True))

    call(remove.RemoveCopies(ours, "src", None, [("v", None)], [], [], []))
    call(records.RecordsHoldings(ours, "src", [], [], True))
    call(remove.RemoveSuperseded(ours, "src", [(b"none", None)]))
    call(restore.Look(str(root), [b"7/a"]))
    call(restore.Restore(slot, manifest, None, str(root), "src", None, order, []))

    there = str(tmp_path / "there")
    call(node.Prepare(there))
    probe = Slot(there, "probe", 1)
    call(spool.DiskProbe(probe, 1000))
    Path(call(spool.Expect(probe)).path).write_bytes(b"data")
    call(spool.Accept(probe, 4, None))
    call(spool.Release(there, ["probe"]))
    sender = call(engine.EngineOpen(here, None))
    receiver = call(engine.EngineOpen(there, engine.Listen(["127.0.0.1"], 0)))
    paths = [engine.Path(None, "127.0.0.1", receiver.port, 8_000_000)]
    out = engine.Link("a>b", receiver.fingerprint, True, True, paths, 30, 8_000_000, 1)
    back = msgspec.structs.replace(out, peer=sender.fingerprint, dial=False)
    # Long enough for a report of progress.
    transfer = engine.Transfer("t", 1, 2_500_000, "0" * 64, 0, "generated")
    call(engine.EngineWarm(here, out, sends=True))
    together(
        Cancel(),
        lambda cancel: call(engine.EngineSend(here, out, transfer), cancel),
        lambda cancel: call(engine.EngineReceive(there, back, transfer, timeline=True), cancel),
    )
    call(engine.EngineRate(here, "a>b", 1_000_000, 2))
    for one in (here, there):
        call(engine.EngineStop(one))

    assert called == set(OPERATIONS.values())
    declared = {
        (shape.cls, field.name)
        for operation in called
        for kind in signature(operation)[1:]
        for shape, _, _ in records_in(inspect.type_info(kind))
        for field in shape.fields
    }
    unseen = {f"{cls.__name__}.{name}" for cls, name in declared - set(fields_set(answers))}
    assert unseen <= NOT_PROVOKED
