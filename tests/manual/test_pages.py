"""The manual's pages are linked, current and written in the field's words."""

import re

import pytest

from tests.support import ROOT
from workflows import manual

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def outside_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", outside_code_blocks(page).lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def links(page):
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", outside_code_blocks(page))
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, anchor in found]


@each_page
def test_no_link_is_dead(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    assert {page.resolve() for page in DOCS.rglob("*.md")} == listed


def test_pages_that_the_code_names_exist():
    files = [*ROOT.glob("fedsweep/**/*.py"), *ROOT.glob("configs/*.yaml"), ROOT / "cluster.yaml"]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert len(named) > 5 and not [name for name in named if not (ROOT / name).is_file()]


@pytest.mark.parametrize("name", ["commands", "config", "exports", "limits"])
def test_the_generated_reference_is_current(name):
    text = (DOCS / "reference" / f"{name}.md").read_text()
    assert "<!-- generated:" in text
    assert manual.regenerated(text) == text, "Run: python -m workflows.manual"


def test_every_option_that_the_manual_names_exists():
    scripts = [*ROOT.glob("workflows/benchmarks/*.py"), *ROOT.glob("workflows/*.sh")]
    sources = [manual.commands(), *(script.read_text() for script in scripts)]
    offered = {"--help", "--from-file", *re.findall(r"--[a-z-]+", " ".join(sources))}
    for page in PAGES[:1] + PAGES[2:]:
        commands = re.findall(r"(?m)^(?:\$ )?fedsweep .*|`(?:fedsweep |--)[^`]*`", page.read_text())
        named = set(re.findall(r"--[a-z][a-z-]*", " ".join(commands)))
        assert not named - offered, page.name


@each_page
def test_the_words_are_those_of_the_field(page):
    prose = re.sub(r"`[^`]*`", "", outside_code_blocks(page))
    assert not re.findall(r"(?i)\b(?:luck|dealt|spoilt|twin|doubt)", prose)


@each_page
def test_a_table_cell_holds_a_phrase(page):
    text = re.sub(r"\]\([^)]*\)", "", outside_code_blocks(page))
    cells = [cell for row in re.findall(r"(?m)^\|.*", text) for cell in row.split("|")]
    assert not [cell for cell in cells if len(cell.split()) > 18]
