"""`make test-install`: pip installs the last commit into new venvs outside the checkout, and each serves."""

import configparser
import contextlib
import os
import re
import subprocess
import sys
import zipfile

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from support.native import IS_X86_LINUX
from support.sources import ROOT, commit, git

pytestmark = pytest.mark.timeout(1800)

ENV = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "KVTIER_"))}
# Any other torch may be a download of gigabytes.
TORCH = re.search(r"^torch==\S+", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0]
QUESTION = "The ship sailed on under a grey sky. " * 80 + "What is the capital of France? Answer briefly."


def run(*command, cwd):
    return subprocess.check_output(command, cwd=cwd, env=ENV, text=True)


def install(folder, *requirements):
    """Returns the installed version."""
    if not (folder / "venv").exists():
        run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "install", "--quiet", "--no-compile", *requirements, cwd=folder)
    return Version(run("venv/bin/kvtier", "--version", cwd=folder).split()[1])


def lower_bounds():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    for requirement in map(Requirement, config["options"]["install_requires"].strip().splitlines()):
        bounds = [each.version for each in requirement.specifier if each.operator == ">="]
        assert bounds, f"{requirement} has no lower bound"
        yield TORCH if requirement.name == "torch" else f"{requirement.name}=={bounds[0]}"


@contextlib.contextmanager
def serving(folder):
    store = ["--hicache-storage-backend-extra-config", f'{{"path": "{folder / "store"}"}}']
    command = [
        "venv/bin/kvtier",
        "serve",
        "--port",
        "0",
        "--hicache-storage-prefetch-policy",
        "wait_complete",
    ]
    with subprocess.Popen(
        [*command, *store], cwd=folder, env=ENV, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            ready = re.search(r"http://\S+", server.stdout.readline())
            assert ready, "the server did not start"
            with httpx.Client(base_url=ready[0], timeout=300, trust_env=False) as client:
                yield client
        finally:
            server.terminate()
    assert server.returncode == 0


def chat(folder):
    """Starts the default model, asks once and stops. Returns the answer, and the tokens from storage."""
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 24}
    with serving(folder) as client:
        reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        for path in ("/", "/metrics", "/v1/models"):
            client.get(path).raise_for_status()
    details = reply["usage"]["prompt_tokens_details"]["cached_tokens_details"]
    return reply["choices"][0]["message"]["content"], details["storage"]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    git(folder, "clone", ROOT, ".")
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built by way of the source distribution."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder)
    (source,) = folder.glob("*.tar.gz")
    (built,) = folder.glob(source.name.replace(".tar.gz", "-*.whl"))  # of the same version
    assert sum(name.endswith(".so") for name in zipfile.ZipFile(built).namelist()) == 2 * IS_X86_LINUX
    return built


def test_the_newest_dependencies_serve_and_an_upgrade_from_git_hits_their_store(clone, wheel, tmp_path):
    installed = install(tmp_path, wheel, TORCH)
    answer, stored = chat(tmp_path)
    assert "Paris" in answer
    assert stored == 0
    commit(clone)
    assert install(tmp_path, "--upgrade", f"git+{clone.as_uri()}") > installed > Version("0.1.0")
    again, stored = chat(tmp_path)
    assert again == answer
    assert stored > 600


def test_the_oldest_dependencies_serve(wheel, tmp_path):
    install(tmp_path, wheel, *lower_bounds())
    assert "Paris" in chat(tmp_path)[0]
