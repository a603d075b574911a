"""The client of the agent's protocol: JSON lines over the agent's standard streams."""

import contextlib
import itertools
import json
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from shotrelay import errors
from shotrelay.cancel import POLL_SECONDS, Cancel
from shotrelay.codes import Code
from shotrelay.text import printable

PROTOCOL = 6
Message = dict[str, Any]


class OccupiedError(errors.TemporaryError):
    """The engine of another build of the agent still has work in the spool."""


_HEARTBEAT_SECONDS = 5
# Counted in heartbeats, not seconds, so that a suspended caller doesn't blame the agent.
_MOST_SILENT_BEATS = 12
_GREETING_SECONDS = 60
_CANCEL_SECONDS = 5
_BUFFERED_EVENTS = 16
_PIECE = 2**16
# The same as the agent's limit. It is enough for the largest shot.
_LONGEST_LINE = 512 * 2**20
_LONGEST_STDERR_LINE = 2**16
_ERRORS: dict[str, type[errors.ShotrelayError]] = {
    "passing": errors.TemporaryError,
    "damaged": errors.DamagedError,
    "fenced": errors.FencedError,
    "cancelled": errors.CancelledError,
}


@dataclass(frozen=True)
class Pipes:
    """The standard streams of a running agent."""

    write: Callable[[bytes], object]
    stdout: Callable[[int], bytes]
    """Reads up to this many bytes, as soon as there are any. Returns b"" at the end."""
    stderr: Callable[[int], bytes]
    close: Callable[[], object]


@dataclass(frozen=True, repr=False)
class Credentials:
    key: str | None
    secret: str | None
    token: str | None


class Renewable:
    """Credentials among a call's arguments. The agent asks for new ones when they are refused."""

    def __init__(self, value: Credentials, renew: Callable[[], Credentials]) -> None:
        self.value, self.renew = value, renew


class NoGreetingError(errors.ShotrelayError):
    """The program didn't start, or isn't the agent."""

    code = Code.AGENT_UNUSABLE

    def __init__(self, title: str, said: str) -> None:
        super().__init__(f"{title}: the agent didn't start" + (f" ({said})" if said else ""))
        self.said = said


class Agent:
    """One agent process. Any number of threads may call it at once, each through an Operation."""

    def __init__(
        self, site: str, pipes: Pipes, title: str | None = None, environment: Mapping[str, str] = {}
    ) -> None:
        self._site = site
        self._title = title or site
        self._pipes = pipes
        self._ids = itertools.count(1)
        self._inboxes: dict[int, queue.Queue[Message]] = {}
        self._writing = threading.Lock()
        self._ended = threading.Event()
        self._silent_beats = 0
        self._greeting: queue.Queue[Message | None] = queue.Queue()
        self._last_errors: deque[str] = deque(maxlen=3)
        self._stderr = _spawn(self._read_stderr)
        _spawn(self._read_stdout)
        self.version = self._await_greeting()
        if environment:
            # Not on the command line, since a proxy's address may have a password.
            self._send({"environment": dict(environment)})
        _spawn(self._beat)
        _spawn(self._watch)

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    def call(
        self,
        op: str,
        cancel: Cancel,
        on_event: Callable[[Message], object] | None = None,
        /,
        **args: Any,
    ) -> Message:
        with contextlib.closing(self.stream(op, cancel, **args)) as events:
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    result: Message = end.value
                    return result
                if on_event:
                    on_event(event)

    def stream(self, op: str, cancel: Cancel, /, **args: Any) -> Generator[Message, None, Message]:
        """Yields the call's events and returns its result. Leaving early stops the call."""
        cancel.check()
        number = next(self._ids)
        inbox = self._inboxes[number] = queue.Queue[Message](_BUFFERED_EVENTS)
        running = True
        renewables: list[Renewable] = []

        def encode(value: bytes | Renewable) -> str | Message:
            if isinstance(value, Renewable):
                renewables.append(value)
                return {"value": asdict(value.value), "call": number}
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"hex": value.hex()}

        try:
            self._send({"id": number, "op": op, "args": args}, encode)
            while not _is_reply(message := self._receive(inbox, cancel)):
                if "event" in message:
                    yield message["event"]
                else:
                    self._send({"answer": message["ask"], "result": _renewed(renewables)})
            running = False
        finally:
            if running:
                self._stop(number, inbox)
            del self._inboxes[number]
        if error := message.get("error"):
            raise self._refusal(error["kind"], Code(error["code"]), printable(error["message"]))
        return message["result"] or {}

    def wrong_answer(self, op: str, why: str) -> errors.ShotrelayError:
        return errors.ShotrelayError(
            f"{self._title}: the agent's answer to {op} has an unexpected format "
            f"({printable(why)[:300]}). "
            f"The agent has version {self.version}: {self._how_to_upgrade}",
            Code.AGENT_UNUSABLE,
        )

    def _refusal(self, kind: str, code: Code, message: str) -> errors.ShotrelayError:
        if code == Code.NOT_UNDERSTOOD:
            message += f". The agent has version {self.version}: {self._how_to_upgrade}"
        error = OccupiedError if code == Code.ENGINE_OCCUPIED else _ERRORS.get(kind)
        return (error or errors.ShotrelayError)(f"{self._title}: {message}", code)

    @property
    def _how_to_upgrade(self) -> str:
        return f"install this version's agent there, or remove sites.{self._site}.agent_path"

    def close(self) -> None:
        self._ended.set()
        with contextlib.suppress(OSError, EOFError):
            self._pipes.close()

    def _await_greeting(self) -> str:
        try:
            greeting = self._greeting.get(timeout=_GREETING_SECONDS)
        except queue.Empty:
            self.close()
            raise errors.TemporaryError(
                f"{self._title}: the agent doesn't answer: check that the node isn't overloaded, "
                f"and that its login doesn't wait for input",
                Code.AGENT_LOST,
            ) from None
        if greeting is None:
            self.close()
            raise NoGreetingError(self._title, self._said())
        if greeting["protocol"] != PROTOCOL:
            self.close()
            raise errors.ShotrelayError(
                f"{self._title}: the agent speaks protocol {greeting['protocol']}, not {PROTOCOL}: "
                f"{self._how_to_upgrade}",
                Code.AGENT_UNUSABLE,
            )
        return printable(str(greeting.get("version")))[:40]

    def _receive(self, inbox: queue.Queue[Message], cancel: Cancel) -> Message:
        while True:
            cancel.check()
            ended = not self.alive
            try:
                return inbox.get(block=not ended, timeout=POLL_SECONDS)
            except queue.Empty:
                if ended:
                    raise self._lost() from None

    def _stop(self, number: int, inbox: queue.Queue[Message]) -> None:
        """Cancel a call, and wait briefly for it to close its files."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        with contextlib.suppress(errors.TemporaryError):
            self._send({"cancel": number})
        while self.alive and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                if _is_reply(inbox.get(timeout=POLL_SECONDS)):
                    return

    def _send(self, message: Message, encode: Callable[[Any], object] | None = None) -> None:
        line = json.dumps(message, separators=(",", ":"), default=encode).encode() + b"\n"
        try:
            with self._writing:
                self._pipes.write(line[:_PIECE])
                for start in range(_PIECE, len(line), _PIECE):
                    # The agent can't answer while a long line is still crossing a slow link.
                    self._reset_silence()
                    self._pipes.write(line[start : start + _PIECE])
        except (OSError, EOFError, ValueError):
            self._ended.set()
            raise self._lost() from None

    def _lost(self) -> errors.TemporaryError:
        if self._silent_beats >= _MOST_SILENT_BEATS:
            return errors.TemporaryError(
                f"{self._title}: the agent has been silent for "
                f"{_MOST_SILENT_BEATS * _HEARTBEAT_SECONDS} s: "
                f"check the node and its network connection",
                Code.AGENT_LOST,
            )
        why = f" ({said})" if (said := self._said()) else ""
        return errors.TemporaryError(
            f"{self._title}: lost the connection to the agent{why}: if this repeats, "
            f"check the node and its network connection",
            Code.AGENT_LOST,
        )

    def _said(self) -> str:
        self._stderr.join(POLL_SECONDS)
        return "; ".join(self._last_errors)

    def _read_stdout(self) -> None:
        lines = _lines(self._pipes.stdout, _LONGEST_LINE)
        try:
            # A login shell may print a banner first.
            for line in lines:
                if (start := line.find(b'{"protocol"')) >= 0:
                    self._greeting.put(json.loads(line[start:]))
                    break
            for line in lines:
                self._reset_silence()
                self._deliver(_parsed(line))
        except (OSError, EOFError):
            pass  # Every waiting call reports the loss.
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            self._last_errors.append(f"it broke the protocol: {printable(str(error))[:300]}")
        finally:
            self._ended.set()
            self._greeting.put(None)

    def _deliver(self, message: Message) -> None:
        # Blocking here slows a listing down until the catalog has caught up.
        while (inbox := self._inboxes.get(message.get("id") or 0)) and self.alive:
            self._reset_silence()
            with contextlib.suppress(queue.Full):
                inbox.put(message, timeout=POLL_SECONDS)
                return

    def _read_stderr(self) -> None:
        with contextlib.suppress(OSError, EOFError, ValueError):
            for line in _lines(self._pipes.stderr, _LONGEST_STDERR_LINE, cut=True):
                self._last_errors.append(printable(line.strip()[:300]))

    def _beat(self) -> None:
        with contextlib.suppress(errors.TemporaryError):
            self._send({})
            while not self._ended.wait(_HEARTBEAT_SECONDS):
                self._send({})
                if self._silent_beats > 1:
                    nothing: Message = {"paths": [], "programs": []}
                    self._send({"id": next(self._ids), "op": "inspect", "args": nothing})

    def _watch(self) -> None:
        """Close an agent that has gone silent.

        TCP misses a hung node, or a cut behind a jump host.
        """
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            self._silent_beats += 1
            if self._silent_beats >= _MOST_SILENT_BEATS:
                self.close()

    def _reset_silence(self) -> None:
        if self.alive:
            self._silent_beats = 0


def _lines(read: Callable[[int], bytes], longest: int, cut: bool = False) -> Iterator[bytes]:
    """Split a stream into lines.

    A line over `longest` is an error, unless `cut` shortens it. Only with `cut` is an unterminated
    last line returned.
    """
    pending = bytearray()
    while data := read(2**20):
        for index, piece in enumerate(data.split(b"\n")):
            if index:
                yield bytes(pending)
                pending.clear()
            room = longest - len(pending)
            if len(piece) > room and not cut:
                raise ValueError(f"a line is longer than {longest // 2**20} MiB")
            pending += piece[:room]
    if pending and cut:
        yield bytes(pending)


def _parsed(line: bytes) -> Message:
    match message := msgspec.json.decode(line):
        case {"id": int(), "error": {"kind": str(), "code": str(code), "message": str()}}:
            Code(code)
        case {"id": int(), "event": _} | {"id": int(), "result": _} | {"id": int(), "ask": int()}:
            if "error" in message:
                raise ValueError("an error has no kind, code or message")
        case _:
            raise ValueError("a line is not an event, a question or a reply")
    return dict(message)


def _is_reply(message: Message) -> bool:
    return "event" not in message and "ask" not in message


def _renewed(renewables: list[Renewable]) -> Message:
    """Answer a request for new credentials. Only a call that came with credentials gets any."""
    if not renewables:
        return {"refusal": "this call has no credentials"}
    try:
        renewables[0].value = renewables[0].renew()
    except errors.ShotrelayError as error:
        return {"refusal": str(error)}
    return {"value": asdict(renewables[0].value)}


def _spawn(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread
