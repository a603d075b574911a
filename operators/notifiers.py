"""Hands a message to the Airflow notifiers that the configuration names."""

import asyncio
import functools
import html
import inspect
import pkgutil
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from airflow.sdk import BaseNotifier
from airflow.sdk import Context as TaskContext
from airflow.sdk._shared.secrets_masker import redact
from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from shotrelay.cancel import in_background
from shotrelay.config.notify import Recipient
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.monitoring.messages import Message
from shotrelay.text import printable

_SUBJECTS = ("subject", "title", "summary")
_BODIES = ("html_content", "text", "message", "body", "message_body", "description")


def send(
    recipients: Mapping[str, Recipient], message: Message, task: TaskContext, seconds: float
) -> list[str]:
    """Sends to all recipients at once, so that none delays another.

    Returns a line for each failure.
    """
    context = cast(TaskContext, {**task, "shotrelay": message})
    faults, sending = {}, {}
    for key, recipient in recipients.items():
        try:
            notifier = _make(recipient, message, context)
            sending[key] = in_background(functools.partial(_notify, notifier, context))
        except Exception as error:
            faults[key] = describe(error)
    end = time.monotonic() + seconds
    for key, outcome in sending.items():
        try:
            if raised := outcome.exception(max(0, end - time.monotonic())):
                faults[key] = f"{describe(raised)}: check its arguments and its connection"
        except TimeoutError:
            faults[key] = f"no answer within {seconds:.0f} s: check its connection"
    return _lines(recipients, faults)


def check(recipients: Mapping[str, Recipient], message: Message, task: TaskContext) -> list[str]:
    """Builds each notifier without sending anything. Returns a line for each failure."""
    faults = {}
    for key, recipient in recipients.items():
        try:
            _make(recipient, message, task)
        except Exception as error:
            faults[key] = describe(error)
    return _lines(recipients, faults)


def _lines(recipients: Mapping[str, Recipient], faults: Mapping[str, str]) -> list[str]:
    return [
        f"{key} ({one.notifier}): {faults[key]}" for key, one in recipients.items() if key in faults
    ]


def describe(error: BaseException | str) -> str:
    """The error as one line, without the secrets that Airflow knows of."""
    said = printable(str(redact(str(error))))
    ours = isinstance(error, ShotrelayError | str) or type(error).__name__ == "AirflowFailException"
    return said if ours else f"{type(error).__name__}: {said}"


def _make(recipient: Recipient, message: Message, context: TaskContext) -> BaseNotifier:
    kind = _imported(recipient.notifier)
    if ".slack." in kind.__module__:
        # Slack reads <...> as a link or a mention.
        message = replace(message, text=html.escape(message.text, quote=False))
    taken = _parameters(kind)
    arguments = {name: message.subject for name in _SUBJECTS if name in taken}
    if body := next((name for name in _BODIES if name in taken), None):
        arguments[body] = message.html if body == "html_content" else message.text
    try:
        arguments |= _rendered(recipient.arguments, {**context, "shotrelay": message})
    except TemplateError as error:
        raise UsageError(
            f"arguments: {error}: use {{{{ shotrelay.subject }}}}, .text or .html"
        ) from None
    try:
        return kind(**cast(dict[str, Any], arguments))
    except TypeError as error:
        raise UsageError(f"arguments: {error}; it takes {', '.join(taken) or 'none'}") from None


def _imported(path: str) -> type[BaseNotifier]:
    try:
        found = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"it can't be imported ({error}): check the path, or install its provider"
        ) from None
    if not (isinstance(found, type) and issubclass(found, BaseNotifier)):
        raise UsageError("this class is not a notifier: name a subclass of Airflow's BaseNotifier")
    return found


def _parameters(kind: type) -> list[str]:
    """The arguments that a notifier takes, including those it passes to its parents as **kwargs."""
    names = []
    for parent in kind.__mro__[: kind.__mro__.index(BaseNotifier)]:
        if "__init__" in vars(parent):
            _, *own = inspect.signature(vars(parent)["__init__"]).parameters.values()
            names += [p.name for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            if not any(p.kind == p.VAR_KEYWORD for p in own):
                break
    return list(dict.fromkeys(names))


def _rendered(value: Any, context: Mapping[str, Any]) -> Any:
    if isinstance(value, str):
        return SandboxedEnvironment(undefined=StrictUndefined).from_string(value).render(context)
    if isinstance(value, dict):
        return {key: _rendered(inner, context) for key, inner in value.items()}
    return [_rendered(inner, context) for inner in value] if isinstance(value, list) else value


def _notify(notifier: BaseNotifier, context: TaskContext) -> None:
    # Calling the notifier would render its arguments again, and so run file names as templates.
    if type(notifier).notify is BaseNotifier.notify:
        asyncio.run(notifier.async_notify(context))
    else:
        notifier.notify(context)
