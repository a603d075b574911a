"""What is sent to people, and how often."""

import fcntl
import html
import time
from collections.abc import Sequence
from dataclasses import dataclass

from shotrelay.config import Config
from shotrelay.text import printable

_LONGEST_LINE = 500


@dataclass(frozen=True)
class Message:
    subject: str
    """One short line with no key in it."""
    text: str
    html: str

    @classmethod
    def of(cls, subject: str, lines: Sequence[str], url: str | None = None) -> "Message":
        plain = [_shortened(printable(line)) for line in lines]
        marked = [html.escape(line) for line in plain]
        if url:
            plain.append(url)
            marked.append(f'<a href="{html.escape(url)}">{html.escape(url)}</a>')
        return cls(subject, "\n".join([subject, *plain]), f"<p>{'<br>'.join(marked)}</p>")


def _shortened(line: str) -> str:
    """Cut a long line in the middle, since its key comes first and its reason last."""
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]}...{line[-half:]}"


def claim_on_this_machine(config: Config, topic: str) -> bool:
    """Limit repeated messages without the catalog, whose outage fails every task at once."""
    try:
        folder = config.state_dir / "notices"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / topic).open("a+") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX)
            mark.seek(0)
            if time.time() - float(mark.read() or 0) < config.notify.repeat_after.total_seconds():
                return False
            mark.truncate(0)
            mark.write(str(time.time()))
    except (OSError, ValueError):
        pass  # Too many messages are better than none.
    return True
