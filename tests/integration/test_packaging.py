import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.cluster import Cluster, prompt, tiers

ROOT = Path(__file__).parents[2]
PACKAGES = ("actors", "backends", "kernels", "runtime")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since setuptools would add whatever an earlier build left in build/."""
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        yield source, wheel


def test_the_wheel_holds_the_whole_tree_and_nothing_else(wheel):
    source, archive = wheel
    files = [path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"kvtier/{path.relative_to(source)}" for path in files}


@pytest.mark.slow
def test_the_wheel_serves_from_another_folder_without_triton_or_transformers(wheel, tmp_path, monkeypatch):
    site = tmp_path / "site"
    wheel[1].extractall(site)
    (site / "sitecustomize.py").write_text(
        "import sys\n"
        "sys.modules.update(triton=None, transformers=None)\n"
        "sys.meta_path[:] = [finder for finder in sys.meta_path if '__editable__' not in repr(finder)]\n"
    )
    monkeypatch.chdir(tmp_path)
    env = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import kvtier.actors as package; print(package.__file__)"]
    assert subprocess.check_output(where, env=os.environ | env, text=True).startswith(str(site))
    with Cluster(tmp_path, env=env, tokenizer=None, skip_tokenizer_init=True) as cluster:
        cluster.generate(prompt(40))
        assert tiers(cluster.generate(prompt(40))) == (32, 0, 0)
        assert cluster.get("/").status_code == 200
