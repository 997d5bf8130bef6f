import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.version import Version

from support.cluster import Cluster, prompt, tiers
from support.sources import ROOT, commit, git

PACKAGES = ("actors", "backends", "kernels", "runtime")
BUILD_FILES = ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE", ".gitattributes")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built without a compiler, from a copy, since setuptools would add what a build left in build/."""
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(
            ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*", "*.so")
        )
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    env = os.environ | {"CC": "no-such-compiler"}
    subprocess.run([sys.executable, "-P", "-c", build], cwd=source, env=env, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        yield source, wheel


def test_the_wheel_holds_the_whole_tree_and_nothing_else(wheel):
    source, archive = wheel
    files = [path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"kvtier/{path.relative_to(source)}" for path in files}


@pytest.mark.slow
def test_the_wheel_serves_from_another_folder_without_triton(wheel, tmp_path, monkeypatch):
    site = tmp_path / "site"
    wheel[1].extractall(site)
    (site / "sitecustomize.py").write_text(
        "import sys\n"
        "sys.modules.update(triton=None)\n"
        "sys.meta_path[:] = [finder for finder in sys.meta_path if '__editable__' not in repr(finder)]\n"
    )
    monkeypatch.chdir(tmp_path)
    env = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import kvtier.actors as package; print(package.__file__)"]
    assert subprocess.check_output(where, env=os.environ | env, text=True).startswith(str(site))
    with Cluster(tmp_path, env=env, tokenizer=None, skip_tokenizer_init=True) as cluster:
        cluster.generate(prompt(40))
        assert tiers(cluster.generate(prompt(40))) == (39, 0, 0)
        assert cluster.get("/").status_code == 200


@pytest.mark.slow
def test_the_version_grows_with_each_commit_however_the_source_came(tmp_path):
    def version(folder):
        printed = subprocess.check_output([sys.executable, "setup.py", "--version"], cwd=folder, text=True)
        return Version(printed.split()[-1])

    def copies(name):
        """A shallow clone's version, and an archive's."""
        git(tmp_path, "clone", "--depth", "1", source.as_uri(), f"{name}-clone")
        git(source, "archive", "--output", tmp_path / "source.zip", "HEAD")
        shutil.unpack_archive(tmp_path / "source.zip", tmp_path / f"{name}-archive")
        return version(tmp_path / f"{name}-clone"), version(tmp_path / f"{name}-archive")

    source = tmp_path / "source"
    source.mkdir()
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, source)
    plain = version(source)
    git(source, "init")
    git(source, "add", ".")
    commit(source, GIT_COMMITTER_DATE="2027-01-01T12:00:00+09:00")
    first, early = version(source), copies("early")
    assert first.public == "0.1.0.post20270101030000"
    commit(source, GIT_COMMITTER_DATE="2027-01-01T12:00:00+09:00")
    assert Version("0.1.0") < plain < first < version(source)
    commit(source, GIT_COMMITTER_DATE="2027-01-01T03:00:01+00:00")
    assert min(copies("late")) > max(early) >= min(early) > plain
    git(source, "tag", "v0.2.0")
    assert version(source) == Version("0.2.0")
    commit(source)
    assert Version("0.2.0") < version(source) < Version("0.2.1")


def test_nothing_tells_users_to_install_kvtier_by_name():
    """That name on PyPI is someone else's."""
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    files += [path for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
    by_name = re.compile(r"kvtier\[|pip install\W+kvtier")
    assert [path for path in files if by_name.search(path.read_text())] == []
