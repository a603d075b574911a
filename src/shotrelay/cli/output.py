"""Results go to stdout, and everything else to stderr. Text is never treated as markup."""

import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shotrelay import text

if TYPE_CHECKING:
    import rich.progress

    from shotrelay.steps.context import Progress

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_SILENT_BAR_SECONDS = 5
_live: list["rich.progress.Progress"] = []


def can_ask() -> bool:
    return sys.stdin.isatty() and err.is_terminal


def agrees(question: str) -> bool:
    from rich.prompt import Confirm

    with bars_hidden():
        return Confirm.ask(Text(question), console=err, default=False)


def say(line: str, style: str | None = None) -> None:
    err.print(text.printable(line), style=style)


def show(line: str = "", style: str | None = None) -> None:
    out.print(text.printable(line), style=style)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: range) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(text.printable(cell)) for cell in row))
    # In a pipe, a row stays one line.
    Console(width=None if out.is_terminal else 1000).print(table)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno > logging.INFO else "dim")


def show_log() -> None:
    log = logging.getLogger("shotrelay")
    log.handlers = [_LogHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    # For the warnings of libraries, which would otherwise come with tracebacks.
    logging.lastResort = _LogHandler(logging.WARNING)


@contextmanager
def progress_bars() -> Iterator[Callable[["Progress"], None]]:
    """On a terminal, shows one bar for each running step."""
    if not err.is_terminal:
        yield lambda _: None
        return
    import rich.progress

    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TextColumn("{task.fields[note]}", markup=False),
        console=err,
        transient=True,
        refresh_per_second=4,
    )
    shown: dict[str, tuple[rich.progress.TaskID, float]] = {}
    lock = threading.Lock()

    def update(progress: "Progress") -> None:
        if progress.total is None:
            note = text.count(progress.done, "key")
        else:
            note = f"{text.size(progress.done)} of {text.size(progress.total)}  {progress.remark}"
        now = time.monotonic()
        with lock:
            known = shown.get(progress.label)
            bar = (
                known[0] if known else bars.add_task(progress.label, total=progress.total, note="")
            )
            bars.update(bar, completed=progress.done, note=note)
            shown[progress.label] = (bar, now if progress.done != progress.total else 0)
            for label, (bar, heard) in list(shown.items()):
                if now - heard > _SILENT_BAR_SECONDS:
                    bars.remove_task(bar)
                    del shown[label]

    _live.append(bars)
    try:
        with bars:
            yield update
    finally:
        _live.remove(bars)


@contextmanager
def bars_hidden() -> Iterator[None]:
    """Hides the progress bars, which would draw over a question."""
    for bars in _live:
        bars.stop()
    yield
    for bars in _live:
        bars.start()
