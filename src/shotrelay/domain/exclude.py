"""A source's `exclude` globs."""

import fnmatch
import re
from collections.abc import Callable, Iterable

from shotrelay import text


def matcher(globs: Iterable[str]) -> Callable[[bytes], bool]:
    """A glob with a `/` starts at the top, and one without at any name. `*` also matches `/`.

    What matches a folder matches all below it.
    """
    forms = []
    for glob in globs:
        glob = glob.rstrip("/")
        anywhere = "/" not in glob or glob.startswith("**/")
        glob = glob.removeprefix("**/").removeprefix("./").lstrip("/")
        for start in ("", "*/") if anywhere else ("",):
            for middle in {glob, glob.replace("/**/", "/")}:
                forms += [start + middle, f"{start}{middle}/*"]
    regex = re.compile("|".join(map(fnmatch.translate, forms)) or "(?!)")
    return lambda key: regex.match(text.decode(key)) is not None
