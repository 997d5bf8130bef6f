"""Runs one rank of a model: `python -m support.model_ranks FOLDER RANK SIZE`. FOLDER holds `jobs.json`."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from kvtier.actors.model.batch import Chunk, Sampling
from kvtier.actors.model.config import ModelError
from support.runners import Rig, prompt

SPOILED_PAGE = 2


def observe(rig, update):
    """What must be the same at every parallel size."""
    text = prompt(9)
    results = rig.generate([prompt(40), prompt(1), prompt(14)], 3, chunk_size=13)
    results += rig.generate([text], 3, sampling=Sampling(1.0, 0.9, seed=1))
    results += rig.generate([prompt(12), text], 3, logprobs=False)
    rig.runner.step([Chunk(text, 0, rig.pages(9))])
    inputs = rig.runner.step([Chunk(text[:-1], 0, rig.pages(8), targets=text[1:])])[0].inputs
    results.append(([score.token for score in inputs], [score.logprob for score in inputs]))
    fingerprints = [rig.runner.fingerprint]
    if update:
        with pytest.raises(ModelError, match="lack"):
            rig.runner.update_weights(Path(update, "broken"))
        results += rig.generate([text], 3)
        rig.runner.update_weights(Path(update, "new"))
        results += rig.generate([text], 3)
        fingerprints.append(rig.runner.fingerprint)
    return results, fingerprints


def spoil_the_last_rank(rig, rank, size):
    """Only that rank has NaN in a page, and only its loads raise, with errors that no one has foreseen."""
    for layer in rig.layers:
        for part in layer:
            part.zero_()
    if rank == size - 1:
        rig.runner.model.load = rig.runner.model.prepare_adapter = lambda *_: {}["unforeseen"]
        rig.layers[-1][1][SPOILED_PAGE] = torch.nan


def assert_all_ranks_agree(rig, folder):
    text = prompt(9)
    # The chunks have no logits, and the last layer attends for none of their tokens.
    chunks = [Chunk(text[:4], 0, [1]), Chunk(text[3:4], 3, [SPOILED_PAGE])]
    assert [outcome.is_finite for outcome in rig.runner.step(chunks)] == [True, False]
    before = rig.generate([text], 3)
    for load, name in (rig.runner.update_weights, "new"), (rig.runner.load_adapter, "adapter"):
        with pytest.raises(ModelError, match=r"rank \d: cannot load .*unforeseen"):
            load(Path(folder, name))
    assert rig.generate([text], 3) == before


if __name__ == "__main__":
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=size)
    seen = []
    for job in json.loads((folder / "jobs.json").read_text()):
        rig = Rig(Path(job["model"]), tokens=256, rank=rank, **job["options"])
        if rank:
            rig.runner.follow()
        else:
            seen.append(observe(rig, job["update"]))
            rig.runner.stop()
        if job["update"]:
            rig = Rig(Path(job["model"]), tokens=256, rank=rank, **job["options"])
            spoil_the_last_rank(rig, rank, size)
            if rank:
                rig.runner.follow()
            else:
                assert_all_ranks_agree(rig, job["update"])
                rig.runner.stop()
    if not rank:
        (folder / "seen.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
