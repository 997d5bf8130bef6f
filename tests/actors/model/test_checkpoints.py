"""Weights as people save them, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.facts import ModelFacts
from support.folders import write
from support.models import oracle, tiny_model
from support.runners import Rig, prompt

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def tied(change):
    def save(folder, tensors):
        write(folder, "config.json", tie_word_embeddings=True)
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return save


def pickled_shards(folder, tensors):
    places = {name: f"part{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    write(folder, "pytorch_model.bin.index.json", metadata={}, weight_map=places)


def named_by_the_config(folder, tensors):
    save_file(tensors, folder / "tuned.safetensors")
    tiny_model(folder, seed=1, num_hidden_layers=1, transformers_weights="tuned.safetensors")


def without_prefix(folder, tensors):
    write(folder, "config.json", tie_word_embeddings=True, architectures=["FSDPLlamaForCausalLM"])
    del tensors[HEAD]
    save_file(
        {name.removeprefix("model."): each for name, each in tensors.items()}, folder / "model.safetensors"
    )


SAVES = {
    "tied, with a head of its own": tied(lambda tensors: None),
    "tied, with a copy": tied(lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()})),
    "tied, with a head of another dtype": tied(lambda tensors: tensors.update({HEAD: tensors[HEAD].half()})),
    "tied, with the head alone": tied(lambda tensors: tensors.pop(EMBEDDING)),
    "pickled": lambda folder, tensors: torch.save(tensors, folder / "pytorch_model.bin"),
    "pickled shards": pickled_shards,
    "named by the config": named_by_the_config,
    "without the prefix": without_prefix,
}


@pytest.mark.parametrize("name", SAVES)
def test_the_output_equals_transformers(tmp_path, name):
    file = tiny_model(tmp_path, num_hidden_layers=1) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    file.unlink()
    SAVES[name](tmp_path, tensors)
    Rig(tmp_path).assert_equals_transformers(tmp_path, [prompt(9)], 4)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_model_saved_again_by_transformers_is_the_same_model(tmp_path, architecture):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    old = tiny_model(
        tmp_path / "4", architecture, num_hidden_layers=1, rope_scaling=yarn, eos_token_id=[3, 5]
    )
    oracle(old).save_pretrained(new := tmp_path / "5", max_shard_size="100KB")
    assert "rope_parameters" in json.loads((new / "config.json").read_text())
    ModelFacts.read(new).leave_in(tmp_path)
    assert ModelFacts.read(old) == ModelFacts.left_in(tmp_path)
    Rig(new).assert_equals_transformers(old, [prompt(9)], 4)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", print])
def test_a_pickle_of_anything_but_tensors_is_refused(tmp_path, content):
    (tiny_model(tmp_path, num_hidden_layers=1) / "model.safetensors").unlink()
    file = tmp_path / "pytorch_model.bin"
    file.write_bytes(content) if isinstance(content, bytes) else torch.save({HEAD: content}, file)
    with pytest.raises(ModelError, match=r"cannot read the weights in .*pytorch_model\.bin"):
        Rig(tmp_path)
