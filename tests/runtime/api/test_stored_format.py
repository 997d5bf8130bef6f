"""What a release has stored must still hit. Never write these fixtures anew."""

import shutil
from pathlib import Path

from kvtier.runtime import Cache
from support.engine import SPEC, assert_idle, config, serve


def test_keys_and_records_of_format_version_1_still_hit(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "cache-v1", tmp_path / "store")
    with Cache(SPEC, config(tmp_path), model_id="fixture") as cache:
        options = {"salt": "tenant", "adapter": "lora", "spans": [(5, 7, b"image")]}
        assert serve(cache, list(range(13)), **options) == (0, 0, 12)
        assert_idle(cache)
