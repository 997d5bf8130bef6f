"""What the connector needs of the process that starts vLLM's engine and takes its requests.

vLLM makes no connector there, but it imports the connector's module as it reads the config.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from vllm.multimodal.processing.inputs import ProcessorInputs

from kvtier.runtime.controller import DRAIN_S

_BY_CONTENT, _BY_UUID = "content:", "uuid:"  # vLLM's own tags


def is_named_by_content(item: Any) -> bool:
    """Whether a media item's hash is of its content, and not a name that a client has chosen."""
    return bool((item.mm_hash or item.identifier).startswith(_BY_CONTENT))


def prepare() -> None:
    # Otherwise vLLM kills its engine and workers before their queued writes have ended.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(int(DRAIN_S)))
    get_mm_hashes = ProcessorInputs.get_mm_hashes

    @functools.wraps(get_mm_hashes)
    def with_uuids_tagged(inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        """vLLM hashes a uuid together with any options of the processor, and tags the result as content."""
        hashes = get_mm_hashes(inputs, *arguments, **keywords)
        for modality, uuids in (inputs.mm_uuid_items or {}).items():
            for index, name in enumerate(hashes.get(modality, ())):
                if uuids[index] is not None and name.startswith(_BY_CONTENT):
                    hashes[modality][index] = _BY_UUID + name
        return hashes

    ProcessorInputs.get_mm_hashes = with_uuids_tagged
