"""The runner on the stand-in cards, with interpreted kernels, and graphs that replay what was queued."""

import pytest
import torch

from kvtier.actors.model import graphs, placement
from kvtier.actors.model.batch import Chunk
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.llama import model
from support.cards import stand_in_cards
from support.models import tiny_model
from support.mutants import plant
from support.runners import Rig, assert_same, interpreted_attention, nan_pool, prompt


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_attention_heads": 2}
    folder = tiny_model(tmp_path_factory.mktemp("model"), **sizes)
    Rig(folder)  # What it imports must not see the stand-ins, and remember that there is a GPU.
    return folder


@pytest.fixture
def cards(folder, monkeypatch):
    with stand_in_cards() as cards, interpreted_attention(monkeypatch):
        from kvtier.kernels import attention_triton

        cards.launch_lazily(monkeypatch, attention_triton, "_write_kv", "_attend", "_merge")
        monkeypatch.setattr(placement, "uses_triton", lambda device: device.type == "cuda")
        monkeypatch.setattr(model, "_WARM_UP_PREFILLS", 1)
        yield cards


@pytest.mark.slow
def test_a_card_gives_what_the_cpu_gives(folder, cards):
    prompts = [prompt(2), prompt(9), prompt(4)]
    expected = Rig(folder).generate(prompts, 3, chunk_size=5)
    rig = Rig(folder, tokens=64, device="cuda")
    assert_same(rig.generate(prompts, 3, chunk_size=5), expected)
    rig.runner.step([Chunk(prompt(3), 0, rig.pages(3))])
    assert not any(stream.queue for stream in cards.streams), "a step returns before its KV is written"


def test_a_miscompiled_kernel_ends_the_start(folder, cards, monkeypatch):
    from kvtier.kernels import attention_check, attention_triton

    monkeypatch.setattr(attention_check, "_TOKENS", 4)
    plant(monkeypatch, attention_triton.write_kv, "(k, v, k_pool, v_pool,", "(k, k, k_pool, v_pool,")
    with pytest.raises(ModelError, match="on cuda:0, the kernel that Triton compiled writes wrong KV"):
        Rig(folder, tokens=64, device="cuda")


def test_a_pool_on_another_device_is_refused(folder, cards):
    with pytest.raises(ModelError, match="the pool is on cuda:1, but the model is on cpu"):
        Rig(folder).runner.bind(nan_pool(2, 1, 1, 4, 8, torch.float32, "cuda:1"), 4)


def test_exclusive_process_mode_is_named(folder, cards):
    cards.variable("taken").value = cards.variable("exclusive").value = True
    with pytest.raises(ModelError, match=r"cannot use cuda:0.*busy or unavailable.*Exclusive_Process"):
        Rig(folder, device="cuda")


def test_the_run_before_a_capture_waits_for_its_input(cards, monkeypatch):
    def first_run():
        indices, seen = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda")
        indices.fill_(7)
        graphs.cuda_capture()(lambda: seen.copy_(indices))
        return seen.item()

    assert first_run() == 7
    plant(monkeypatch, graphs.cuda_capture, "stream.wait_stream(torch.cuda.current_stream())", "pass")
    assert first_run() == 0
