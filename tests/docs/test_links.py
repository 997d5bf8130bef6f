"""Every relative link in the manual leads to a file, and to a heading if it names one."""

import re

import pytest

from support.sources import PAGES, ROOT


def prose(page):
    """Return a page's text without its fenced blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert list(broken_links(page)) == []


def linked_files(page):
    return {(page.parent / path).resolve() for path in re.findall(r"\]\(([^)#]+)", prose(page))}


def test_the_readme_leads_to_every_page():
    """A list in docs/reference/ may be reached through the page of its topic."""
    readme = ROOT / "README.md"
    listed = linked_files(readme) & set(PAGES)
    lists = {path for page in listed for path in linked_files(page) if path.parent.name == "reference"}
    assert set(PAGES) - listed - lists == {readme}


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## `A`: it's here\n```\n# a comment\n```\n"
        "[1](#a-its-here) [2](page.md#a-comment) ![3](gone.png) [4](https://example.com/x.md)"
    )
    assert list(broken_links(page)) == ["page.md#a-comment", "gone.png"]
