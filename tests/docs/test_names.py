"""The files, make targets, metrics and flags that the manual names exist."""

import re

import pytest

from kvtier.actors.settings.reader import flags_of
from kvtier.actors.settings.server import Settings
from support.reference_pages import FOLDER
from support.sources import PAGES, ROOT

CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
each_page = pytest.mark.parametrize("page", CURRENT_PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def source_paths():
    folders = ("actors", "backends", "benchmarks", "examples", "kernels", "runtime", "tests")
    return [str(path) for path in ROOT.glob("*.py")] + [
        str(path) for folder in folders for path in (ROOT / folder).rglob("*.*")
    ]


@each_page
def test_source_files_exist(page, source_paths):
    text = page.read_text()
    written_by_the_reader = set(re.findall(r"^```\w+ (\S+)", text, re.MULTILINE))
    names = set(re.findall(r"`([\w/]+\.(?:py|c|lua))`", text)) - written_by_the_reader
    assert {name for name in names if not any(path.endswith(f"/{name}") for path in source_paths)} == set()


@each_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    text = page.read_text()
    in_prose, in_blocks = (
        re.findall(r"`make ([\w-]+)", text),
        re.findall(r"\nmake (\S+) *(?=#|ARGS|\n)", text),
    )
    assert {*in_prose, *in_blocks} <= targets


@each_page
def test_metrics_exist(page):
    metric = re.compile(r"\bkvtier_\w+")
    assert set(metric.findall(page.read_text())) <= set(metric.findall((FOLDER / "metrics.md").read_text()))


@each_page
def test_launch_lines_use_the_servers_flags(page):
    flags = {"--help", "--config", *(flag for name in Settings.model_fields for flag in flags_of(name))}
    lines = re.findall(r"kvtier serve( -[^`\n]*)", page.read_text().replace("\\\n", ""))
    assert set(re.findall(r" (--[\w-]+)", "".join(lines))) <= flags
