"""SGLang's `/encode` and OpenAI's `/v1/embeddings`, which return the last token's normalized hidden state."""

from __future__ import annotations

import base64
import math
import uuid
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field

from kvtier.actors.model.batch import PromptImage
from kvtier.actors.tokenizer.batch import Batch
from kvtier.actors.tokenizer.bodies import Images, Prompted, RequestFields, SamplingFields, parse, read_object
from kvtier.actors.tokenizer.generation import Generation, GenerationParams
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.generate_route import batch_of
from kvtier.actors.tokenizer.http.openai_bodies import Prompts
from kvtier.actors.tokenizer.http.openai_routes import usage
from kvtier.actors.tokenizer.http.replies import Json, encoded
from kvtier.actors.tokenizer.prompt_images import place_images
from kvtier.actors.tokenizer.refusal import Refusal, openai_words
from kvtier.actors.tokenizer.service import Service

_Vectors = list["array[float]"]


class _EmbeddingFields(RequestFields):
    neutral: ClassVar[dict[str, Any]] = {"log_metrics": True, "background": False}

    stream: Literal[False] = False
    dimensions: int | None = Field(default=None, ge=1)


class _EncodeItem(Prompted, _EmbeddingFields):
    image_data: Images = Field(default_factory=list)


class _EmbeddingsBody(_EmbeddingFields):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    model: str = ""
    user: str = ""


def _ask(fields: _EmbeddingFields, images: Sequence[PromptImage] = ()) -> GenerationParams:
    rid, greedy = fields.rid or uuid.uuid4().hex, SamplingFields(temperature=0)
    return GenerationParams(fields, greedy, rid, 0, 0, embeds=True, images=images)


def _vector(generation: Generation, dimensions: int | None) -> array[float]:
    """Return the embedding. With `dimensions`, it is cut to that many and normalized again."""
    vector = array("f", generation.embedding)
    if not vector:
        raise Refusal("the request was aborted")
    if dimensions is None:
        return vector
    if dimensions > len(vector):
        raise Refusal(f"dimensions is {dimensions}, but this model's embeddings have {len(vector)}")
    length = math.hypot(*vector[:dimensions]) or 1.0
    return array("f", [value / length for value in vector[:dimensions]])


async def _reply(
    service: Service, batch: Batch, dimensions: Sequence[int | None], make: Callable[[_Vectors], object]
) -> bytes:
    """Wait for the batch, and encode what `make` makes of its vectors."""
    vectors = [_vector(*pair) for pair in zip(await batch.finished(), dimensions, strict=True)]
    return await encoded(service, partial(make, vectors), sum(map(len, vectors)) // 8)


async def encode(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=True)
    dimensions = []

    async def add(service: Service, batch: Batch, item: _EncodeItem) -> None:
        prompt, images = await place_images(service, item.prompt, item, item.image_data)
        batch.add(prompt, _ask(item, images))
        dimensions.append(item.dimensions)

    def replies(vectors: _Vectors) -> Iterator[Json]:
        for generation, vector in zip(batch.generations, vectors, strict=True):
            yield {"embedding": vector.tolist(), "meta_info": generation.meta_info}

    batch, is_batched = await batch_of(service, read_object(incoming.body), _EncodeItem, add)
    return _reply(service, batch, dimensions, replies if is_batched else lambda one: next(replies(one)))


async def embeddings(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=True)
    body = parse(_EmbeddingsBody, incoming.body)
    service.names.choose_adapter(body, body.model)
    batch, name = Batch(service, len(body.input)), body.lora_path or service.names.model
    for prompt in body.input:
        with openai_words("input"):
            batch.add(await service.tokens(prompt, body), _ask(body))
    in_base64, truncated = body.encoding_format == "base64", batch.added_fields

    def reply(vectors: _Vectors) -> Json:
        spelled = (base64.b64encode(vector).decode() if in_base64 else vector.tolist() for vector in vectors)
        data = ({"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(spelled))
        return {"object": "list", "data": data, "model": name, "usage": usage(batch, 1)} | truncated

    return _reply(service, batch, [body.dimensions] * len(body.input), reply)


ROUTES = [
    Route("POST", "/encode", encode, takes_prompts=True),
    Route("POST", "/v1/embeddings", embeddings, takes_prompts=True),
]
