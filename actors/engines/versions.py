"""The releases of each engine that the plug-ins know. setup.cfg's extras have the same bounds.

Neither engine tells a plug-in when its weights change, so the plug-ins watch the code that changes them.
Another release may have a further route, whose KV would be stored under the old weights' identity.
"""

from __future__ import annotations

import re

SUPPORTED = {"vllm": "0.35", "sglang": "1.0.1"}


def require_supported(engine: str, version: str) -> None:
    """Raises ValueError unless `version` is the supported release, or a fix or a build of it."""
    release = SUPPORTED[engine]
    if not re.match(rf"{re.escape(release)}(?!\d)", version):
        raise ValueError(
            f"kvtier: {engine} {version} is not supported, since it may change weights in ways that kvtier "
            f"does not notice; install '{engine}=={release}.*'"
        )
