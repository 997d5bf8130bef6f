import fnmatch
import shutil

import huggingface_hub
import pytest

from kvtier.actors.model import files
from kvtier.actors.model.config import ModelError
from support.models import tiny_model


class Hub:
    """Stands in for `snapshot_download`, with one model."""

    def __init__(self, root):
        self.remote, self.cache = tiny_model(root / "remote", num_hidden_layers=1), root / "cache"
        (self.remote / "pytorch_model.bin").touch()
        self.downloads = 0

    def __call__(self, name, allow_patterns, local_files_only=False, tqdm_class=None):
        if name != "owner/model" or (local_files_only and not self.cache.exists()):
            raise OSError("404\nnot found")
        if not local_files_only:
            self.downloads += 1
            self.cache.mkdir(exist_ok=True)
            with tqdm_class(total=9e6, unit="B", mininterval=0) as bar:
                bar.update(4e6)
            for file in self.remote.iterdir():
                if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                    shutil.copy(file, self.cache)
        return str(self.cache)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    monkeypatch.setattr(files, "_REPORT_EVERY_S", 0)
    monkeypatch.chdir(tmp_path)
    return hub


def fetch(name, weights=True, progress=lambda text: None):
    return files.fetch(name, weights=weights, progress=progress)


def test_only_what_is_needed_is_downloaded_and_only_once(hub, capsys):
    lines = []
    assert [file.name for file in fetch("owner/model", False, lines.append).iterdir()] == ["config.json"]
    assert "downloading owner/model: 4 of 9 MB" in lines
    for _ in range(2):
        assert sorted(file.name for file in fetch("owner/model").iterdir()) == [
            "config.json",
            "model.safetensors",
        ]
    assert hub.downloads == 2
    assert capsys.readouterr() == ("", "")


def test_an_unsupported_model_is_refused_before_its_weights(hub):
    (hub.remote / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ModelError, match="gpt2"):
        fetch("owner/model")
    assert not (hub.cache / "model.safetensors").exists()


def test_an_unknown_name_gives_one_line(hub):
    with pytest.raises(ModelError, match=r"'owner/other' is not a folder, and the hub .* 404 not found"):
        fetch("owner/other")


@pytest.mark.parametrize(
    "path",
    [
        "",
        "/no/model",
        "./model",
        "../x",
        "~/no-model",
        "~nobody-here/x",
        "a/b/c",
        "remote/typo",
        "remote/config.json",
        "x" * 300,
    ],
)
def test_a_path_is_never_asked_of_the_hub(hub, path):
    with pytest.raises(ModelError, match=r"is not a folder$"):
        fetch(path)


def test_a_folder_is_checked_for_what_is_asked(hub):
    assert fetch("remote") == hub.remote
    (hub.remote / "model.safetensors").unlink()
    assert fetch("remote", weights=False) == hub.remote
    with pytest.raises(ModelError, match="has no weights"):
        fetch("remote")
    (hub.remote / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1.safetensors"}}')
    with pytest.raises(ModelError, match=r"model-1\.safetensors is missing"):
        fetch("remote")
    with pytest.raises(ModelError, match=r"has no config\.json"):
        fetch(".")
