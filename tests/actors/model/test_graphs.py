"""The CUDA path on a CPU: interpreted kernels, and a "graph" that repeats the captured call."""

import numpy as np
import pytest
import torch

from kvtier.actors.model import placement
from kvtier.actors.model.batch import Chunk
from kvtier.actors.model.graphs import DecodeGraphs
from kvtier.actors.model.llama import model
from kvtier.actors.model.step import Indices, Step
from support.models import tiny_model
from support.runners import GREEDY, Rig, assert_same, interpreted_attention, prompt


def test_padded_replays_equal_eager_decodes(tmp_path, monkeypatch):
    folder = tiny_model(tmp_path, num_hidden_layers=1, num_key_value_heads=1, num_attention_heads=2)
    prompts = [prompt(2), prompt(9), prompt(4)]
    expected = Rig(folder).generate(prompts, 3, chunk_size=5)
    replays = []

    def capture(work):
        return lambda: replays.append(work.args[1]) or work()

    monkeypatch.setattr(placement, "uses_triton", lambda device: True)
    monkeypatch.setattr(model, "cuda_capture", lambda: capture)
    monkeypatch.setattr(model, "_WARM_UP_PREFILLS", 1)
    with interpreted_attention(monkeypatch):
        rig = Rig(folder, tokens=64)
        assert_same(rig.generate(prompts, 3, chunk_size=5), expected)
    assert replays == [4, 1]
    written = (~rig.layers[0][0][:-1].isnan()).any(-1).sum()
    assert written == sum(len(one) + 2 for one in prompts), "padding touched more than the null page"


@pytest.mark.parametrize("count", [1, 3, 17, 20])
def test_a_later_stage_pads_its_hidden_states_at_the_longest_context(count):
    def forward(indices: Indices, hidden):
        (group,) = indices.groups
        last_pages = group.pages[group.page_starts + (group.lengths - 1) // 2]
        assert last_pages.tolist() == indices.pages.tolist()
        assert set(indices.pages[count:].tolist()) <= {999}
        return hidden + last_pages[:, None]

    sizes = {"max_batch": 20, "page_size": 2, "pages_each": 8, "null_page": 999}
    graphs = DecodeGraphs(forward, lambda work: work, torch.empty(0, 3), **sizes)
    tables = np.arange(count * 8).reshape(count, 8)
    step = Step.of([Chunk([1], 15, table, GREEDY) for table in tables], 2)
    hidden = torch.rand(count, 3)
    assert torch.equal(graphs.run(step, hidden), hidden + torch.from_numpy(tables[:, -1:]))
