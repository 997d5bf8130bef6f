"""The live page in a real browser."""

import os
import shutil
import subprocess

import pytest

CHROMIUM_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --no-proxy-server --virtual-time-budget=1500 --dump-dom"""


def page_in_chromium(url, profile):
    """The page's DOM after its script has run."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "needs Chromium or Chrome on the PATH"
        )
    flags = CHROMIUM_FLAGS.split()
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # as root it will not start otherwise
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={profile}"]
    return subprocess.run(
        [browser, *flags, url], capture_output=True, text=True, timeout=120, check=True
    ).stdout
