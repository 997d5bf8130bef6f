"""Tiny random models that take images, saved with their processors, and what transformers makes of them."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvtier.actors.model.transformers.vision import load_processor

_SPECIAL = "<|end|> <boi> <eoi> <img> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>".split()  # noqa: SIM905
_IDS = {name: 256 + index for index, name in enumerate(_SPECIAL)}
_TEXT = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None, "bos_token_id": None}
_QWEN = {
    f"{name}_token_id": _IDS[f"<|{name}{'' if '_' in name else '_pad'}|>"]
    for name in ("image", "video", "vision_start", "vision_end")
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
_TOWER = _PATCHES | {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_CONFIGS = {
    "gemma3": {
        "text_config": _TEXT
        | {"head_dim": 16, "sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"] * 2},
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "image_size": 48, "patch_size": 4},
        "mm_tokens_per_image": 36,
        "boi_token_index": _IDS["<boi>"],
        "eoi_token_index": _IDS["<eoi>"],
        "image_token_index": _IDS["<img>"],
    },
    "qwen2_vl": _QWEN
    | {"text_config": _TEXT | _MROPE, "vision_config": _PATCHES | {"embed_dim": 32, "hidden_size": 64}},
    "qwen2_5_vl": _QWEN
    | {
        "text_config": _TEXT | _MROPE,
        "vision_config": _TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _QWEN
    | {
        "text_config": _TEXT | _MROPE | {"head_dim": 16},
        "vision_config": _TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN | {"text_config": _TEXT | _MROPE | _LINEAR | {"head_dim": 64}, "vision_config": _TOWER},
}


def marker(kind):
    return "<boi>" if kind == "gemma3" else "<|vision_start|><|image_pad|><|vision_end|>"


def tiny_seeing_model(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_CONFIGS[kind])
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=min(weight[0].numel(), 64) ** -0.5)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    of_bytes = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    of_bytes.pre_tokenizer, of_bytes.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    of_bytes.add_special_tokens(_SPECIAL)
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<img>"} if kind == "gemma3" else {}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=of_bytes, extra_special_tokens=names)
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
        f"{{{{ '{marker(kind)}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}<|end|>{% endfor %}assistant:"
    )
    if kind == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
        transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=36).save_pretrained(folder)
    else:
        size = {"shortest_edge": 64, "longest_edge": 1 << 14}
        transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def picture(seed=0, width=56, height=40, kind="PNG", **options):
    """The bytes of a file."""
    pixels, file = (
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8),
        io.BytesIO(),
    )
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


class Seer:
    """The model and its processor, as transformers runs them on a whole prompt."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.processor = load_processor(folder, trust_remote_code=False)

    def reference(self, text, pictures, new_tokens):
        """The prompt's length, and the greedy tokens with their log-probs."""
        images = [transformers.image_utils.load_image(Image.open(io.BytesIO(data))) for data in pictures]
        given = self.processor(text=[text], images=[images] if images else None, return_tensors="pt")
        output = self.model.generate(
            **given,
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs, tokens = torch.cat(output.logits).log_softmax(-1).max(-1)
        return given["input_ids"].shape[1], tokens.tolist(), logprobs.tolist()
