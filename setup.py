"""Takes the version from git, and compiles the CPU's kernels. All else is in setup.cfg.

A tagged commit has its tag's version. Any other is a post-release, numbered by the commit's time in UTC:
unlike a count of commits, that is also known in a shallow clone and in an archive.
"""

import email
import platform
import subprocess
import sys
import time
from pathlib import Path

from setuptools import Extension, setup

LAST_RELEASE = "0.1.0"  # stands in where no tag is to be seen
ARCHIVED_AT = "$Format:%ct$"  # filled in by `git archive`


def post_release(release: str) -> str:
    seconds = ARCHIVED_AT
    if Path(".git").exists():
        seconds = subprocess.getoutput("git log -1 --no-show-signature --format=%ct")
    stamp = time.strftime("%Y%m%d%H%M%S", time.gmtime(int(seconds))) if seconds.isdigit() else 0
    return f"{release}.post{stamp}"


def kernels(instructions: str, level: str) -> Extension:
    """Without a compiler the install goes on, and their twins in torch run."""
    return Extension(
        f"kvtier.kernels._{instructions}",
        sorted(map(str, Path("kernels/c").glob("*.c"))),
        depends=sorted(map(str, Path("kernels/c").glob("*.h"))),
        extra_compile_args=[
            f"-march={level}",
            "-O2",
            "-g0",
            "-fopenmp",
            "-fno-strict-aliasing",
            "-fno-tree-vectorize",
        ],
        extra_link_args=["-fopenmp"],
        libraries=["m"],
        optional=True,
        py_limited_api=True,  # they are loaded by ctypes, and know no Python
    )


is_x86_linux = (sys.platform, platform.machine()) == ("linux", "x86_64")
compiled = [kernels("avx2", "x86-64-v3"), kernels("avx512", "x86-64-v4")] if is_x86_linux else []
if Path("PKG-INFO").exists():  # a source distribution
    setup(ext_modules=compiled, version=email.message_from_bytes(Path("PKG-INFO").read_bytes())["Version"])
else:
    setup(
        ext_modules=compiled,
        use_scm_version={
            "fallback_version": post_release(LAST_RELEASE),
            "version_scheme": lambda at: post_release(at.tag.base_version) if at.distance else str(at.tag),
            # The count orders commits of one second.
            "local_scheme": lambda at: f"+{at.distance}.{at.node[:8]}" if at.distance else "",
        },
    )
