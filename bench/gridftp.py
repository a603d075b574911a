"""GridFTP from the near site to the far one, unencrypted."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.deployment import inside
from bench.link import Link
from shotrelay.embedded.process import Service, listens

_PORT = 2811


@contextmanager
def server(link: Link, home: Path) -> Iterator[None]:
    """Anyone may write through it, but nothing outside the two namespaces can reach it."""
    argv = link.far.argv(
        *("globus-gridftp-server", "-port", str(_PORT), "-disable-usage-stats"),
        *("-allow-anonymous", "-anonymous-user", "root", "-allow-root"),
        *("-data-interface", link.far_address),
    )
    with Service("the GridFTP server", argv, home / "gridftp.log") as service:
        with inside(link.far):
            service.wait_until(lambda: listens(_PORT))
        yield


def copy(link: Link, source: Path, target: Path, files: int, streams: int, *more: str) -> list[str]:
    """Copies a directory, with that many files at once and streams for each."""
    return link.near.argv(
        *("globus-url-copy", "-fast", "-pp", "-cc", str(files), "-p", str(streams), *more),
        *(f"file://{source}/", f"ftp://{link.far_address}:{_PORT}{target}/"),
    )
