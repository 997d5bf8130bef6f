"""`PrefixCache` on a machine's controller."""

import subprocess
import sys

import pytest

from kvtier.actors.engines.transformers import PrefixCache, attached
from kvtier.runtime import Cache, CacheConfig, Misuse
from support.architectures import tiny
from support.cluster import eventually, prompt
from support.engine import SPEC
from support.machine_controller import MachineController
from support.models import oracle, tiny_model
from support.prefix_cache import PAGE, check

pytestmark = pytest.mark.filterwarnings("error:kvtier")

FIRST_PROCESS = """
import sys, torch, transformers
from kvtier.actors.engines.transformers import PrefixCache

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
PrefixCache(model, page_size=16).generate(torch.tensor([eval(sys.argv[2])]), max_new_tokens=1)
"""


@pytest.fixture(scope="module")
def endpoint():
    with MachineController() as controller:
        yield controller.start().endpoint


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text", "mistral"])
def test_a_new_cache_finds_a_chat_in_memory(kind, endpoint, monkeypatch):
    """The buffer is as small as it can be, so pages pass in pieces. Mistral has only checkpoints."""
    monkeypatch.setattr(attached, "_BUFFER_BYTES", 0)
    with PrefixCache(tiny(kind), controller=endpoint, page_size=PAGE) as cache:
        turn = check(cache, prompt(19))
        turn = check(cache, turn + prompt(22, seed=1), memory=16, max_new_tokens=6)
    with PrefixCache(tiny(kind), controller=endpoint, page_size=PAGE) as cache:
        check(cache, turn + prompt(20, seed=2), memory=48)
        check(cache, turn, cache_salt="another")


def test_an_embedded_cache_does_not_ignore_the_setting():
    with pytest.raises(Misuse, match="has its own pools"):
        Cache(SPEC, CacheConfig(controller="ipc:///nowhere"), model_id="a")


@pytest.mark.slow
def test_pages_outlive_a_process_and_calls_outlive_the_controller(tmp_path, monkeypatch):
    folder = tiny_model(tmp_path, num_hidden_layers=2)
    with MachineController() as controller:
        monkeypatch.setenv("KVTIER_CONTROLLER", controller.endpoint)
        with PrefixCache(oracle(folder), page_size=PAGE) as cache:
            check(cache, prompt(50))
            assert cache.miss_reason == "store_down"
            controller.start()
            command = [sys.executable, "-P", "-c", FIRST_PROCESS, folder, str(prompt(50))]
            subprocess.run(command, check=True)
            eventually(lambda: cache._cache.is_usable)
            check(cache, prompt(50), memory=48)
            with controller.frozen():
                check(cache, prompt(50))
            eventually(lambda: cache._cache.is_usable)
            check(cache, prompt(50), memory=48)
            controller.kill()
            check(cache, prompt(50))
            controller.start()
            eventually(lambda: cache._cache.is_usable)
            check(cache, prompt(50))
            check(cache, prompt(50), memory=48)
