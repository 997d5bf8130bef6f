"""The project's source, and git on copies of it."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
"""The pages of the manual."""


def git(folder, *arguments, **env):
    person = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *person, *arguments], cwd=folder, env=os.environ | env, check=True)


def commit(folder, **env):
    git(folder, "commit", "--quiet", "--allow-empty", "--message", "Change", **env)
