"""Splits a site's table into its nodes. A list gives a key one value for each node."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import InitErrorDetails

from shotrelay.text import count

T = TypeVar("T")
_LOGINS = ("ssh", "ssh_conn_id")
_OF_A_NODE = (*_LOGINS, "spool", "spool_size", "address", "bind", "port")


def split(table: Any, validate: Callable[[Any], T]) -> list[T]:
    """Validate each node's keys as if the node were a site by itself."""
    if not isinstance(table, dict):
        return [validate(table)]
    lists = {key: table[key] for key in _OF_A_NODE if isinstance(table.get(key), list)}
    login = next((key for key in _LOGINS if key in lists), None)
    number = len(lists[login]) if login else 1
    if not number:
        raise _refusal(str(login), "the list is empty: name a node, or remove the key")
    for key, values in lists.items():
        if len(values) != number:
            raise _refusal(
                key,
                f"write one value, or one for each node in {login or 'ssh'}: "
                f"it has {count(len(values), 'value')} for {count(number, 'node')}",
            )
    nodes = []
    for index in range(number):
        try:
            nodes.append(validate(table | {key: values[index] for key, values in lists.items()}))
        except ValidationError as error:
            raise _with_index(error, lists, index) from None
    return nodes


def _refusal(key: str, problem: str) -> ValidationError:
    fault = InitErrorDetails(type="value_error", loc=(key,), input=None, ctx={"error": problem})
    return ValidationError.from_exception_data("Site", [fault])


def _with_index(error: ValidationError, lists: dict[str, Any], index: int) -> ValidationError:
    faults = [
        InitErrorDetails(
            type=fault["type"],
            loc=(*fault["loc"], index) if fault["loc"][0] in lists else fault["loc"],
            input=fault["input"],
            ctx=fault.get("ctx", {}),
        )
        for fault in error.errors()
    ]
    return ValidationError.from_exception_data("Site", faults)
