import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the user's settings or store. Downloaded models stay where they are."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("KVTIER_", "SGLANG_HICACHE_")):
                patch.delenv(name)
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(cache / "huggingface"))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_modifyitems(items):
    if needy := [item for item in items if item.get_closest_marker("gpu")]:
        import torch

        if not torch.cuda.device_count():
            for item in needy:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and torch sees none"))
