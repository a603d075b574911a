"""Encodes every operation's arguments, and checks and decodes its result and events."""

import functools
import re
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

import msgspec

from shotrelay.agent.client import Agent, Message, Renewable
from shotrelay.cancel import Cancel

Result = TypeVar("Result")
Event = TypeVar("Event")

if TYPE_CHECKING:
    Key = bytes
    Digest = bytes
else:

    class _Bytes(type):
        __instancecheck__ = bytes.__instancecheck__

    class Key(metaclass=_Bytes):
        """Plain bytes, under a name that keeps msgspec from reading them as base64."""

    class Digest(metaclass=_Bytes):
        """A hash that is only received, as plain bytes."""


class Blake3(bytes):
    """A file's hash. It is sent as hexadecimal digits, while plain bytes are sent as a key."""

    __slots__ = ()


class Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A value in the protocol. Defaults aren't sent, so each must equal the agent's default."""


class Operation(Record, Generic[Result, Event]):
    """The class `AuditRead` is the operation `audit_read`."""

    def call(
        self, agent: Agent, cancel: Cancel, on_event: Callable[[Event], object] | None = None
    ) -> Result:
        name, result, event = signature(type(self))
        hear = (lambda raw: on_event(_decoded(agent, name, raw, event))) if on_event else None
        reply = agent.call(name, cancel, hear, **self._arguments())
        decoded: Result = _decoded(agent, name, reply, result)
        return decoded

    def stream(self, agent: Agent, cancel: Cancel) -> Generator[Event, None, None]:
        """Yield the call's events. Closing the generator cancels the call."""
        name, _, event = signature(type(self))
        with closing(agent.stream(name, cancel, **self._arguments())) as events:
            for raw in events:
                yield _decoded(agent, name, raw, event)

    def _arguments(self) -> Message:
        # The client encodes keys and credentials as it sends them.
        plain: Message = msgspec.to_builtins(
            self, builtin_types=(bytes, Renewable), enc_hook=Blake3.hex
        )
        return plain


@functools.cache
def signature(operation: Any) -> tuple[str, Any, Any]:
    """The operation's name, and the types of its result and its events."""
    result, event = get_args(operation.__orig_bases__[0])
    return re.sub(r"\B(?=[A-Z])", "_", operation.__name__).lower(), result, event


def _decoded(agent: Agent, name: str, raw: object, shape: Any) -> Any:
    try:
        return msgspec.convert(raw, shape, dec_hook=_key_or_hash)
    except msgspec.ValidationError as error:
        raise agent.wrong_answer(name, str(error)) from None


def _key_or_hash(kind: type, raw: Any) -> bytes:
    if kind is not Key:
        if len(digest := bytes.fromhex(raw)) != 32:
            raise ValueError("Expected a hash")
        return Blake3(digest) if kind is Blake3 else digest
    if type(raw) is str:
        return raw.encode()
    match raw:
        case {"hex": str(digits)}:
            return bytes.fromhex(digits)
    raise ValueError("Expected a key")
