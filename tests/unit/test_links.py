"""Every link in the manual, and every page that the source names, leads somewhere."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *CHECKOUT.glob("docs/**/*.md")]
SOURCE = ("src", "dags", "operators", "plugins", "sql", "agent/src", "tests", "bench", "docker")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path if path else page).resolve(), anchor


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading():
    found = [(page.name, link) for page in PAGES for link in links(page)]

    assert len(found) > len(PAGES)
    assert [(name, link) for name, link in found if not leads_somewhere(*link)] == []


def test_the_readme_lists_every_page():
    readme, *others = (page.resolve() for page in PAGES)

    assert set(others) - {target for target, _ in links(readme)} == set()


def test_every_page_that_the_source_names_exists():
    files = [*CHECKOUT.glob("*.yml"), *CHECKOUT.glob("*.toml"), CHECKOUT / "Makefile"]
    files += (path for folder in SOURCE for path in (CHECKOUT / folder).rglob("*"))
    named = {
        (file, page.decode())
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for page in re.findall(rb"\bdocs/[\w/-]+\.md", file.read_bytes())
    }

    assert named
    assert [(file, page) for file, page in named if not (CHECKOUT / page).exists()] == []
