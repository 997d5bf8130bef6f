"""Encodes images with the model's own processor and encoder, one at a time, so that each can be cached.

The model is given a chunk's features as transformers' own chunked prefill gives them.
"""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.image_utils import load_image
from transformers.modeling_outputs import BaseModelOutputWithPooling

from kvtier.actors.model.batch import Outline, PromptImage
from kvtier.actors.model.config import model_errors
from kvtier.actors.model.transformers.model import TransformersModel
from kvtier.runtime.keys import digest

_TYPES = ("token_type_ids", "mm_token_type_ids")
# The outputs of a processor that describe the text, and not the image.
_OF_TEXT = ("input_ids", "attention_mask", "text_replacement_offsets", *_TYPES)
_MOST_NUMBERS = 16  # an input of integers that is this small describes the image's shape
_PROBE_SIZES = ((84, 56), (56, 140))
# The files that may name the processor's class, in the order in which AutoProcessor reads them.
_NAMING_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json", "config.json")
ON_WHITE = b"on white"
"""This enters what names a transparent image, of which stores may hold a version on black."""


def may_be_transparent(data: bytes) -> bool:
    """Whether an image's file can have transparent pixels. This reads only its header."""
    from PIL import Image

    with suppress(OSError):
        return bool(Image.open(io.BytesIO(data)).has_transparency_data)
    return False


def _on_white(image: Any) -> Any:
    """Return the PIL image on a white ground, or None if no pixel of it is transparent."""
    from PIL import Image, ImageOps

    if not image.has_transparency_data or image.convert("RGBA").getchannel("A").getextrema()[0] == 255:
        return None
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)


@dataclass(frozen=True)
class Features:
    """The encoder's output for one image."""

    rows: Tensor
    """`[streams, tokens, hidden]`, on the CPU. Streams after the first enter deeper layers."""
    is_stacked: bool
    """Whether the model takes one tensor, and not a list."""

    @property
    def is_finite(self) -> bool:
        return bool(self.rows.isfinite().all())


class Vision:
    """A model's image processor and encoder.

    It raises ValueError for an image that cannot be served. For such a model, making one may raise anything.
    """

    def __init__(
        self, model: TransformersModel, folder: Path, token_id: int, trust_remote_code: bool
    ) -> None:
        self._model, self._token_id = model, token_id
        module = model.module
        taken = signature(module.forward).parameters
        encoder = getattr(module.base_model, "get_image_features", None)
        if token_id < 0 or "mm_encoder_outputs" not in taken or not encoder:
            raise ValueError("this model cannot be given images that were encoded apart from its text")
        self._types = [name for name in _TYPES if name in taken]
        self._encoder_takes = signature(encoder).parameters
        self._processor = load_processor(folder, trust_remote_code)
        self.marker = str(self._processor.image_token)
        """The text that stands for an image in a prompt."""
        pixels = self._processor.image_processor
        files = [file.read_bytes() for file in sorted(folder.glob("*processor_config.json"))]
        self.identity = digest(type(pixels).__name__.encode(), *files)
        """A digest of how the processor turns images into pixels."""
        self._is_bidirectional = self._attends_ahead([5, token_id, token_id], [5, token_id, 6])
        if self._attends_ahead([5, 6, 7], [5, 6, 8]):
            raise ValueError("beside an image, this model's text attends both ways")
        self._takes_several = self._try_processor()

    def preprocess(self, data: bytes, content: bytes) -> tuple[Outline, dict[str, Any]]:
        """Return an image's outline, and what `encode` takes. Any thread may call it, one at a time."""
        from PIL import Image

        try:
            image = Image.open(io.BytesIO(data))
            flat = _on_white(image)
            made = self._processor(
                text=[self.marker],
                images=[[load_image(flat or image)]],
                add_special_tokens=False,
                return_text_replacement_offsets=True,
                return_tensors="pt",
            )
        except Exception as error:  # decoders and processors raise errors of many kinds
            raise ValueError(f"the image cannot be read: {error!s:.200}") from error
        if "text_replacement_offsets" not in made:
            raise ValueError("its processor does not say what takes an image's place in the text")
        text = made["text_replacement_offsets"][0][0]["replacement"]
        is_image = made["input_ids"] == self._token_id
        inputs = {name: value for name, value in made.items() if name not in _OF_TEXT}
        odd = [name for name in inputs if name not in self._encoder_takes]
        odd += [name for name in self._types if name in made and not made[name].equal(is_image.long())]
        if odd or not is_image.any():
            raise ValueError(f"this model's images need {[*odd, 'no tokens'][0]}, which is not supported")
        shapes = {
            name: value.tolist()
            for name, value in inputs.items()
            if isinstance(value, Tensor) and value.numel() <= _MOST_NUMBERS and not value.is_floating_point()
        }
        identity = digest(content, self.identity, *[ON_WHITE] * bool(flat))
        return Outline(identity, text, int(is_image.sum()), shapes, self._is_bidirectional), inputs

    @torch.inference_mode()
    def encode(self, inputs: dict[str, Any], tokens: int, adapter: str) -> Features:
        """Run the encoder on what `preprocess` has made of an image of so many tokens."""
        module = self._model.module
        given = transformers.BatchFeature(inputs).to(module.device, dtype=module.dtype)
        with self._model.adapted([adapter], 1):
            output = module.base_model.get_image_features(**given, return_dict=True)
        streams = [output.pooler_output, *(output.get("deepstack_features") or ())]
        rows = torch.stack([torch.cat([x.reshape(-1, x.shape[-1]) for x in each]) for each in streams])
        if rows.shape[1] != tokens:
            raise ValueError(f"the encoder gave {rows.shape[1]} vectors for the image's {tokens} tokens")
        features = Features(rows.cpu(), isinstance(output.pooler_output, Tensor))
        if not features.is_finite:
            raise ValueError("the encoder computed NaN or infinity; in float16, try --dtype bfloat16")
        return features

    @torch.inference_mode()
    def embeds(
        self, tokens: bytes, images: Sequence[PromptImage], features: dict[int, Features]
    ) -> PlacedImages:
        """Place a prompt's images. `features` has those that are not cached, by their index in `images`."""
        if len(images) > 1 and not self._takes_several:
            raise ValueError("a prompt may have only one, as this model's processor treats several otherwise")
        module = self._model.module
        ids = torch.tensor(np.frombuffer(tokens, np.int32), dtype=torch.long)[None]
        types = torch.zeros_like(ids)
        for image in images:
            types[:, image.start : image.end] = ids[:, image.start : image.end] == self._token_id
        given = dict.fromkeys(self._types, types) | {"attention_mask": torch.ones_like(ids)}
        for name in images[0].outline.shapes:
            given[name] = torch.cat([torch.tensor(image.outline.shapes[name]) for image in images])
        try:
            positions = module._prepare_position_ids_for_generation(ids, given)
        except (RuntimeError, LookupError, StopIteration) as error:  # as if no token parts two images
            raise ValueError(f"the prompt does not mark it as the model expects ({error!s:.100})") from error
        return PlacedImages(images, features, types, self._types, positions, module.device)

    def _try_processor(self) -> bool:
        """Return whether the processor expands two images in a prompt as it does each alone.

        Raises ValueError if it does not even do so for one.
        """
        from PIL import Image

        images, texts = [Image.new("RGB", size) for size in _PROBE_SIZES], []
        for image in images:
            image.save(file := io.BytesIO(), "PNG")
            texts.append(self.preprocess(file.getvalue(), b"")[0].text)

        def agrees(count: int) -> bool:
            text = "a".join(["", *[self.marker] * count, ""])
            made = self._processor(text=[text], images=[images[:count]], add_special_tokens=False)
            joined = "a".join(["", *texts[:count], ""])
            expected: list[int] = self._processor.tokenizer.encode(joined, add_special_tokens=False)
            return list(made["input_ids"][0]) == expected

        if not agrees(1):
            raise ValueError("its processor also changes the text around an image")
        try:
            return agrees(2)
        except Exception:  # some take only one
            return False

    @torch.inference_mode()
    def _attends_ahead(self, *texts: list[int]) -> bool:
        """Return whether the second of three tokens attends to the third, in which the texts differ."""
        module, rows = self._model.module, []
        for text in texts:
            ids = torch.tensor([text], device=module.device)
            types = dict.fromkeys(self._types, (ids == self._token_id).long())
            rows.append(module.base_model(input_ids=ids, use_cache=False, **types)[0][0, 1].float())
        return not torch.allclose(rows[0], rows[1], 1e-4, 1e-4 * float(rows[0].abs().max()))


@dataclass(frozen=True)
class PlacedImages:
    """The `ImageEmbeds` of one prompt."""

    images: Sequence[PromptImage]
    features: dict[int, Features]
    types: Tensor
    """`[1, prompt]`: 1 for an image token, and 0 for text."""
    type_names: list[str]
    positions: Tensor
    """`[1, prompt]`, or with a first axis for a RoPE of several dimensions."""
    device: torch.device

    def covers(self, position: int) -> bool:
        return any(image.start <= position < image.end for image in self.images)

    def shift(self, position: int) -> int:
        place = min(position, self.types.shape[1] - 1)
        return int(self.positions.flatten(0, -2)[-1, place]) - place

    def inputs(self, start: int, end: int) -> dict[str, Any]:
        index = next(at for at, image in enumerate(self.images) if image.start <= start < image.end)
        first, last = (int(self.types[0, self.images[index].start : at].sum()) for at in (start, end))
        inputs: dict[str, Any] = {name: self.types[:, :end].to(self.device) for name in self.type_names}
        inputs |= {"position_ids": self.positions[..., start:end].to(self.device), "is_first_iteration": True}
        if first < last:  # or it holds only the text between an image's tiles
            features = self.features[index]
            own, *deeper = features.rows[:, first:last].to(self.device)
            output = BaseModelOutputWithPooling(pooler_output=own[None] if features.is_stacked else [own])  # type: ignore[arg-type]
            if deeper:
                output["deepstack_features"] = [[stream] for stream in deeper]
            inputs["mm_encoder_outputs"] = {"image": output}
        return inputs


@model_errors("its processor does not load")
def load_processor(folder: Path, trust_remote_code: bool) -> Any:
    """Load a model's processor without its part for videos, which would need torchvision."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    saved = (json.loads(file.read_bytes()) for name in _NAMING_FILES if (file := folder / name).exists())
    named = next(filter(None, (each.get("processor_class") for each in saved)), None)
    whole: Any = processor_class_from_name(named) if named else PROCESSOR_MAPPING[type(config)]
    if whole is None:
        raise ValueError(f"transformers has no {named}")

    def check(self: Any, name: str, part: object) -> object:
        return name == "video_processor" or whole.check_argument_for_proper_class(self, name, part)

    kind: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": check})
    return kind.from_pretrained(folder, trust_remote_code=trust_remote_code, video_processor=_NoVideos())


class _NoVideos(dict[str, Any]):
    """Stands in for a video processor. It is a dict, since a processor writes its parts out as JSON."""

    valid_kwargs = transformers.processing_utils.VideosKwargs
    model_input_names: tuple[str, ...] = ()
