"""A model's fingerprint seeds every stored key. Changing a value here orphans every user's store."""

import json
import math

import numpy as np
from safetensors.numpy import load_file

from support.models import tiny_model
from support.runners import Rig

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}


def fixed_model(folder, files, **config):
    """A tiny model whose bytes depend on no library's random numbers or file writer."""
    single = tiny_model(folder, num_hidden_layers=1, **config) / "model.safetensors"
    shapes = sorted((name, tensor.shape) for name, tensor in load_file(single).items())
    single.unlink()
    weight_map = {}
    for index, file in enumerate(files):
        header, data = {}, b""
        for name, shape in shapes[index :: len(files)]:
            start, weight_map[name] = len(data), file
            data += (np.arange(math.prod(shape)) % 7 / 8).astype("<f4").tobytes()
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
        text = json.dumps(header).encode().ljust(4096)
        (folder / file).write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_the_fingerprint_of_a_plain_model_is_pinned(tmp_path):
    rig = Rig(fixed_model(tmp_path, ["model.safetensors"]))
    assert rig.runner.fingerprint == "749a31d81ff1d77cc2bcf28957b2fb64"


def test_that_of_split_weights_with_scaled_rope_and_fp8_kv_is_pinned(tmp_path):
    files = ["model-2.safetensors", "model-1.safetensors"]
    folder = fixed_model(tmp_path, files, architecture="qwen2", rope_scaling=YARN)
    rig = Rig(folder, dtype="float16", kv="fp8_e4m3")
    assert rig.runner.fingerprint == "27222ab743fbff05709814590b3ebad1"
