"""Turns the errors of tomllib and pydantic into a line that names the key and the fix.

No line is quoted, since it may hold a password.
"""

import re
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from shotrelay.config.embargo import Embargo
from shotrelay.config.fields import Table
from shotrelay.config.model import Config, Link, Site, Source
from shotrelay.text import printable, suggestion

_WHERE_KEYS_GO: dict[type[Table], str] = {
    Config: "at the top, above the first table",
    Source: "under [sources.NAME]",
    Site: "under [sites.NAME]",
    Link: "under [[links]]",
    Embargo: "under [[embargoes]]",
}
_BY_TYPE = {
    "missing": "this key is required; add it",
    "string_type": "write one value, in quotes",
    "path_type": "write one path, in quotes",
    "string_too_short": "it is empty; fill it in, or remove the key",
    "too_short": "the list is empty; fill it in, or remove the key",
    "bool_type": "write true or false",
    "bool_parsing": "write true or false",
    "int_type": "write a whole number",
    "int_parsing": "write a whole number",
    "int_from_float": "write a whole number",
    "finite_number": "write a whole number",
    "greater_than_equal": "write {ge} or more",
    "less_than_equal": "write {le} or less",
    "list_type": "write a list, in square brackets and with commas",
    "dict_type": "write a table, like {{ name = 1 }}",
}
_BY_LINE = {
    "[\u2018\u2019\u201c\u201d\u201e]": 'replace the curly quotes with straight ones: "',
    r"=\s*(?i:true|false|yes|no|on|off)\s*(#|$)": "write true or false, in lower case",
    r"=\s*(#|$)": "give it a value, or remove the line",
    r'"[^"]*\\': "put text that has a backslash in single quotes",
    r"^\s*(;|//)": "start a comment with #",
    "^```": "remove this line, which is Markdown and not TOML",
    r"^\s*\[": "write a table's heading like [sites.rec] or [[links]], alone on its line",
    r"^\s*[\w-]+\s*(:|$|[^=]*$)": 'write each line as key = value, like rate = "8Gbps"',
    r"=\s*\[": 'write a list like ["rec", "nii"]',
}


def for_syntax(error: ValueError, text: str) -> str:
    lines = text.split("\n")
    place = re.search(r" \(at (?:line (\d+), column (\d+)|end of document)\)$", str(error))
    if not place:
        return "a number has too many digits: shorten it"
    cause, number = str(error)[: place.start()], int(place[1] or len(text.rstrip().split("\n")))
    line = lines[number - 1]
    char = line[int(place[2] or 1) - 1 :][:1]
    if re.match("Cannot (overwrite|declare|mutate|redefine)|Duplicate", cause):
        fix = "it is set twice; remove one, or give it a table of its own"
    elif char and not char.isprintable():
        fix = f"remove the invisible character U+{ord(char):04X} in column {place[2]}"
    elif not place[1] and cause.startswith(("Unclosed", "Invalid value")) and "=" not in line:
        fix = "a list is still open; close it with ]"
    else:
        fitting = (fix for pattern, fix in _BY_LINE.items() if re.search(pattern, line))
        fix = next(fitting, 'put text between two straight quotes, like rate = "8Gbps"')
    key = re.match(r"\s*(\[+[\w. -]+\]*|[\w.-]+(?=\s*[=:]))", line)
    return printable(f"line {number}{f', {key[1]}' if key else ''}: {fix}")


def for_values(error: ValidationError) -> str:
    # A misspelt key also shows as a missing one, and the misspelling is the better hint.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    location = [part for part in fault["loc"] if part != "[key]"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    return f"{key}: {_fix(fault, location, key)}"


def _fix(fault: ErrorDetails, location: Sequence[str | int], key: str) -> str:
    match fault["type"]:
        case "extra_forbidden":
            return _unknown(str(location[-1]), _table_at(location[:-1]), fault["input"])
        case "list_type" if location == ["links"]:
            return "start each link with [[links]], in double brackets"
        case "list_type" if location == ["embargoes"]:
            return "start each embargo with [[embargoes]], in double brackets"
        case "model_type" | "dict_type" if location[0] in ("sources", "sites"):
            return f"give each table a name, in single brackets, like [{location[0]}.name]"
        case "model_type" if len(location) == 1:
            return f"write its keys under [{key}], in single brackets"
        case "model_type":
            return f"write a table, with keys among {', '.join(_keys(_table_at(location)))}"
        case "literal_error":
            return f"{fault['input']!r} is unknown; write {fault['ctx']['expected']}"
        case kind if kind in _BY_TYPE:
            return _BY_TYPE[kind].format_map(fault.get("ctx", {}))
        case _:
            return fault["msg"].removeprefix("Value error, ")


def _unknown(name: str, table: type[Table], value: object) -> str:
    homes = [home for other, home in _WHERE_KEYS_GO.items() if name in _keys(other)]
    if homes and table in _WHERE_KEYS_GO and not isinstance(value, dict):
        return f"unknown key here; it goes {' or '.join(homes)}"
    return f"unknown key; {suggestion(name, _keys(table))}"


def _keys(table: type[Table]) -> list[str]:
    return [field.alias or name for name, field in table.model_fields.items()]


def _table_at(location: Sequence[str | int]) -> Any:
    kind: Any = Config
    for part in location:
        if isinstance(kind, type) and issubclass(kind, Table):
            kind = kind.model_fields[str(part)].annotation
        else:
            kind = get_args(kind)[-1]
    return kind
