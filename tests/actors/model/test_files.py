import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download

from kvtier.actors.model import files
from kvtier.actors.model.config import ModelError
from support.models import tiny_model

NAME = "owner/model"


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as its client needs, for one model whose every commit holds `server.remote`."""

    def do_GET(self):
        hub, body = self.server, None
        hub.asked.append(self.path)
        match unquote(urlsplit(self.path).path).split("/")[1:]:
            case ["api", "models", "owner", "model", "tree", revision]:
                found = [str(file.relative_to(hub.remote)) for file in hub.remote.rglob("*.*")]
                body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in found])
            case ["api", "models", "owner", "model", *rest]:
                revision = rest[-1] if rest else "main"
                body = json.dumps({"id": NAME, "sha": hub.commits[revision]})
            case ["owner", "model", "resolve", revision, *name] if hub.remote.joinpath(*name).exists():
                body = hub.remote.joinpath(*name).read_bytes()
        self.send_response(404 if body is None or hub.refuses else 200)
        body = body.encode() if isinstance(body, str) else body or b""
        if body:
            self.send_header("X-Repo-Commit", hub.commits.get(revision, revision))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.remote, hub.asked, hub.refuses = tiny_model(tmp_path / "remote", num_hidden_layers=1), [], False
        hub.commits = {"main": "a" * 40, "v2": "b" * 40}
        publish(
            hub, "pytorch_model.bin", "consolidated.safetensors", "tokenizer.json", "vocab.json", "code.py"
        )
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def publish(hub, *names):
    for name in names:
        (hub.remote / name).parent.mkdir(exist_ok=True)
        (hub.remote / name).write_text(json.dumps({"name": name}))


def fetch(name, weights=True, progress=lambda text: None, **options):
    return files.fetch(name, weights=weights, progress=progress, **options)


def held(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*.*")}


def test_only_what_is_needed_is_downloaded_and_only_once(hub, capsys, monkeypatch):
    monkeypatch.setattr(files, "_REPORT_EVERY_S", 0)
    lines = []
    assert held(fetch(NAME, False)) == {"config.json", "tokenizer.json"}
    assert held(fetch(NAME, True, lines.append)) == {"config.json", "tokenizer.json", "model.safetensors"}
    assert any(line.startswith("downloading owner/model: ") for line in lines)
    hub.asked.clear()
    lines.clear()
    fetch(NAME, True, lines.append)
    assert hub.asked == lines == []
    assert capsys.readouterr() == ("", "")
    assert "code.py" in held(fetch(NAME, code=True))


@pytest.mark.parametrize(
    "cached", [["model.safetensors"], ["model.safetensors", "tokenizer.json"], []], ids=str
)
def test_a_partly_filled_cache_is_completed_at_its_own_commit(hub, cached):
    rest = {"generation_config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}
    publish(hub, *rest)
    for name in ("config.json", *cached):
        hf_hub_download(NAME, name)
    hub.commits["main"] = "c" * 40
    folder = fetch(NAME)
    assert folder.name == "a" * 40
    assert held(folder) == {"config.json", "tokenizer.json", "model.safetensors", *rest}


def test_a_revision_is_kept_apart(hub):
    assert [fetch(NAME, revision=name).name[0] for name in ("v2", None, "v2", "d" * 40)] == list("babd")


def test_older_formats_are_fetched_where_there_is_no_other(hub):
    for name in ("tokenizer.json", "model.safetensors", "pytorch_model.bin"):
        (hub.remote / name).unlink()
    publish(hub, "merges.txt", "tokenizer.model", "one.bin", "two.bin", "training_args.bin")
    index = hub.remote / "pytorch_model.bin.index.json"
    index.write_text('{"weight_map": {"a": "one.bin", "b": "two.bin"}}')
    expected = {
        "config.json",
        "vocab.json",
        "merges.txt",
        "tokenizer.model",
        index.name,
        "one.bin",
        "two.bin",
    }
    assert held(fetch(NAME)) == expected


@pytest.mark.parametrize("is_offline", [True, False])
def test_without_the_hub_the_cache_serves_if_it_can(hub, monkeypatch, is_offline):
    weights = hf_hub_download(NAME, "model.safetensors")
    hf_hub_download(NAME, "config.json")
    hub.refuses = True
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert str(fetch(NAME) / "model.safetensors") == weights
    with pytest.raises(ModelError, match="the hub did not give it"):
        fetch(NAME, revision="v2")
    assert bool(hub.asked) != is_offline


def test_an_unsupported_model_is_refused_before_its_weights(hub):
    (hub.remote / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(ModelError, match="t5"):
        fetch(NAME)
    assert not [path for path in hub.asked if "safetensors" in path]


def test_an_unknown_name_gives_one_line(hub):
    with pytest.raises(ModelError, match=r"'owner/other' is not a folder, and the hub .*404 Not Found.*$"):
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
    (hub.remote / "pytorch_model.bin").unlink()
    assert fetch("remote", weights=False) == hub.remote
    with pytest.raises(ModelError, match="has no weights"):
        fetch("remote")
    (hub.remote / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1.safetensors"}}')
    with pytest.raises(ModelError, match=r"model-1\.safetensors is missing"):
        fetch("remote")
    with pytest.raises(ModelError, match=r"has no config\.json"):
        fetch(".")
