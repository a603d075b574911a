"""The pages in docs/internals/ send a reader only to code that exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "docs/internals"
PYTHON, RUST = ROOT / "src/shotrelay", ROOT / "agent/src"
MODULE = r"`(\w[\w/]*\.(?:py|rs))`"
FOLDER = r"`(\w[\w/-]*/)`"


def missing(pattern, page):
    named = re.findall(pattern, page.read_text())
    assert named, f"{page.name} names nothing"
    return [
        path for path in named if not any((top / path).exists() for top in (ROOT, PYTHON, RUST))
    ]


@pytest.mark.parametrize("page", sorted(PAGES.glob("*.md")), ids=lambda page: page.stem)
def test_every_module_that_a_page_names_exists(page):
    assert missing(MODULE, page) == []


# The other pages also name the folders of spools and stores.
@pytest.mark.parametrize("name", ["architecture.md", "development.md"])
def test_every_folder_that_a_page_names_exists(name):
    assert missing(FOLDER, PAGES / name) == []


@pytest.mark.parametrize(("heading", "top"), [("Python", PYTHON), ("Rust", RUST)])
def test_the_map_has_exactly_the_folders_of_the_code(heading, top):
    text = (PAGES / "architecture.md").read_text()
    table = text.split(f"| {heading} | holds |")[1].split("\n\n")[0]
    folders = {f"{file.parent.name}/" for file in top.glob("*/*") if file.suffix in (".py", ".rs")}
    assert set(re.findall(FOLDER, table)) == folders
