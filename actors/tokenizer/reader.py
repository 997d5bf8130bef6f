"""The reader, the first actor of a start. It fetches the model and reads its config for the other actors.

It is forked from the tokenizers' fork server, which imports this module first. So transformers is imported in
that one process, while another imports torch.
"""

from __future__ import annotations

import asyncio
import os
import sys
from functools import partial

from kvtier.actors.model.facts import check_pooling
from kvtier.actors.model.files import fetch
from kvtier.actors.wire.link import Link, facts_of

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that torch is missing.
# Where it finds torch, transformers imports much of it for any config, which triples its time and memory.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
from transformers import AutoConfig, AutoTokenizer, LlamaConfig  # noqa: E402, F401

if sys.modules["torch"] is None:
    del sys.modules["torch"]


async def run(link: Link) -> None:
    settings = link.settings
    find = partial(
        fetch,
        settings.model_path,
        progress=link.progress,
        revision=settings.revision,
        code=settings.trust_remote_code,
    )
    folder = await asyncio.to_thread(find, weights=False)
    facts = facts_of(folder, settings)
    # These checks come before the weights, so that gigabytes are not downloaded in vain.
    facts.check_sizes(settings.tp_size, settings.pp_size, settings.context_length)
    if settings.is_embedding:
        check_pooling(folder)
    if settings.load_format != "dummy":
        await asyncio.to_thread(find, weights=True)
    facts.leave_in(link.run_folder)
    link.ready(folder=str(folder))
    await link.stopping.wait()
