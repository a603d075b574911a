"""Takes uv out of its wheel on PyPI, for a Python that has neither pip nor venv (as on Debian)."""

import hashlib
import io
import platform
import re
import sys
import urllib.request
import zipfile
from pathlib import Path
from urllib.parse import urljoin

INDEX = "https://pypi.org/simple/uv/"


def fetch(directory: Path) -> None:
    request = urllib.request.Request(INDEX, headers={"Accept": "text/html"})
    page = urllib.request.urlopen(request, timeout=60).read().decode()
    wheel = rf"uv-(\d+)\.(\d+)\.(\d+)-py3-none-manylinux_2_\d+_{platform.machine()}[^\"#]*\.whl"
    links = re.findall(rf'href="([^"]*{wheel})#sha256=(\w+)"', page)
    url, *_, digest = max(links, key=lambda link: tuple(map(int, link[1:4])))
    content = urllib.request.urlopen(urljoin(INDEX, url), timeout=300).read()
    if hashlib.sha256(content).hexdigest() != digest:
        sys.exit("uv's wheel doesn't match its hash")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/scripts/uv"))
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "uv").write_bytes(archive.read(name))
    (directory / "uv").chmod(0o755)


if __name__ == "__main__":
    fetch(Path(sys.argv[1]))
