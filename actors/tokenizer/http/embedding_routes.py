"""SGLang's `/encode` and OpenAI's `/v1/embeddings`: the last token's hidden state, of length 1."""

from __future__ import annotations

import base64
import math
import uuid
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field

from kvtier.actors.model.batch import Picture
from kvtier.actors.tokenizer.bodies import Images, Prompted, RequestFields, SamplingFields, parse, read_object
from kvtier.actors.tokenizer.generation import Ask, Batch, Generation, reuse_fields
from kvtier.actors.tokenizer.http.gate import Answer, Incoming, Route
from kvtier.actors.tokenizer.http.generate_route import batch_of
from kvtier.actors.tokenizer.http.openai_bodies import Prompts
from kvtier.actors.tokenizer.http.openai_routes import openai_words, usage
from kvtier.actors.tokenizer.http.replies import Json, encoded
from kvtier.actors.tokenizer.pictures import pictured
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service


class _Fields(RequestFields):
    neutral: ClassVar[dict[str, Any]] = {"log_metrics": True, "background": False}

    stream: Literal[False] = False
    dimensions: int | None = Field(default=None, ge=1)


class _Item(Prompted, _Fields):
    image_data: Images = Field(default_factory=list)


class _Embeddings(_Fields):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    model: str = ""
    user: str = ""


def _ask(fields: _Fields, arrived_s: float, pictures: Sequence[Picture] = ()) -> Ask:
    rid = fields.rid or uuid.uuid4().hex
    return Ask(fields, SamplingFields(temperature=0), rid, arrived_s, 0, 0, embeds=True, pictures=pictures)


def _vector(generation: Generation, dimensions: int | None) -> array[float]:
    """With `dimensions`, its first so many, scaled to length 1 again."""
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
    batch: Batch, dimensions: Sequence[int | None], make: Callable[[list[array[float]]], object]
) -> bytes:
    vectors = [_vector(*pair) for pair in zip(await batch.finished(), dimensions, strict=True)]
    return await encoded(partial(make, vectors), sum(map(len, vectors)) // 8)


async def encode(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=True)
    dimensions, arrived_s = [], incoming.arrived_s

    async def add(service: Service, batch: Batch, item: _Item) -> None:
        prompt, pictures = await pictured(service, item.prompt, item, item.image_data)
        batch.add(prompt, _ask(item, arrived_s, pictures))
        dimensions.append(item.dimensions)

    def replies(vectors: list[array[float]]) -> Iterator[Json]:
        for generation, vector in zip(batch.generations, vectors, strict=True):
            about = {"id": generation.ask.rid, "truncated": generation.truncated}
            about |= reuse_fields(generation.prompt_tokens, generation.reuse)
            yield {"embedding": vector.tolist(), "meta_info": about}

    batch, is_batched = await batch_of(service, read_object(incoming.body), _Item, add)
    return _reply(batch, dimensions, replies if is_batched else lambda vectors: next(replies(vectors)))


async def embeddings(service: Service, incoming: Incoming) -> Answer:
    service.require_task(embeds=True)
    body = parse(_Embeddings, incoming.body)
    service.choose_adapter(body, body.model)
    batch, name = Batch(service, len(body.input)), body.lora_path or service.model_name
    for prompt in body.input:
        with openai_words("input"):
            batch.add(await service.tokens(prompt, body), _ask(body, incoming.arrived_s))
    in_base64 = body.encoding_format == "base64"

    def reply(vectors: list[array[float]]) -> Json:
        spelled = (base64.b64encode(vector).decode() if in_base64 else vector.tolist() for vector in vectors)
        data = ({"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(spelled))
        cut = {"truncated": True} if any(each.truncated for each in batch.generations) else {}
        return {"object": "list", "data": data, "model": name, "usage": usage(batch, 1), **cut}

    return _reply(batch, [body.dimensions] * len(body.input), reply)


ROUTES = [
    Route("POST", "/encode", encode, takes_prompts=True),
    Route("POST", "/v1/embeddings", embeddings, takes_prompts=True),
]
