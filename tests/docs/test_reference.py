"""The generated pages of the manual are up to date."""

import pytest

from kvtier.actors.settings.reader import FILE_STORE_VARIABLES, flag
from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.sglang import UNNEEDED
from kvtier.runtime.config import StorageTuning
from support.reference_pages import FOLDER, TABLES, current_page


@pytest.mark.parametrize("name", TABLES)
def test_a_generated_page_matches_the_code(name):
    assert (FOLDER / name).read_text() == current_page(name), "run `make reference`"


def test_the_manual_names_every_setting():
    pages = (FOLDER / "settings.md").read_text() + (FOLDER.parent / "settings.md").read_text()
    assert all(f"`{name}`" in pages for name in StorageTuning.model_fields)
    flags = map(flag, [*Settings.model_fields, *" ".join(UNNEEDED.values()).split()])
    assert all(name in pages for name in [*flags, *FILE_STORE_VARIABLES])
