"""Tokenizes a prompt with images: each marker is replaced by the tokens that the model's processor gives."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import chain

from kvtier.actors.model.batch import Outline, PromptImage
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import Namespaced
from kvtier.actors.tokenizer.chat.request import ReadImages
from kvtier.actors.tokenizer.image_sources import read_image
from kvtier.actors.tokenizer.origin import ARRIVED_S, END_PARSING_TURN
from kvtier.actors.tokenizer.refusal import Refusal, TooLong
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import OutlineImage


def require_images(service: Service) -> str:
    """Return the text that marks an image in a prompt, or refuse if the server takes none."""
    service.scheduler.require_ready()
    if not (marker := service.link.cluster.facts.get("image_marker")):
        raise Refusal(f"images are not supported: {service.link.cluster.facts['no_images']}")
    return str(marker)


async def place_images(
    service: Service,
    prompt: str | list[int],
    owner: Namespaced,
    sources: Sequence[str],
    add_special_tokens: bool = True,
    most: int = 0,
    read: ReadImages | None = None,
) -> tuple[array[int], list[PromptImage]]:
    """Return a prompt's ids, as `Service.tokens` does, and the place of each image among them.

    `read` has the images that were read before, and gets the others.
    """
    if not sources:
        return await service.tokens(prompt, owner, add_special_tokens, most), []
    marker, tokenizer = require_images(service), service.text.tokenizer
    if isinstance(prompt, str):
        markers = prompt.count(marker)
    else:
        markers = prompt.count(marker_id := tokenizer.encode(marker, False)[-1])
    if markers != len(sources):
        raise Refusal(f"the prompt has {marker} {markers} times, but there are {len(sources)} images")
    images = await _outlined(service, owner, sources, most, {} if read is None else read)
    outlines = [outline for *_, outline in images]
    if isinstance(prompt, str):
        prompt = expanded(service, prompt, outlines)
    else:
        pieces = (tokenizer.encode(outline.text, False) for outline in outlines)
        prompt = [each for token in prompt for each in (next(pieces) if token == marker_id else [token])]
    ids = await service.tokens(prompt, owner, add_special_tokens, most)
    _check_length(service, len(ids), most)
    places = [place for place, token in enumerate(ids) if token == service.model.image_token_id]
    if len(places) != sum(outline.tokens for *_, outline in images):
        raise Refusal("the prompt has the model's image token outside its images")
    prompt_images, first = [], 0
    for data, content, outline in images:
        prompt_images.append(
            PromptImage(places[first], places[first + outline.tokens - 1] + 1, data, content, outline)
        )
        first += outline.tokens
    if prompt_images[-1].end == len(ids):
        raise Refusal("the prompt ends with an image; add the text that follows it")
    return ids, prompt_images


def expanded(service: Service, text: str, outlines: Sequence[Outline]) -> str:
    """Replace each marker with its image's text. `text` may be only the start of the prompt."""
    first, *later = text.split(require_images(service)) if outlines else [text]
    return "".join([first, *chain(*zip((outline.text for outline in outlines), later, strict=False))])


async def _outlined(
    service: Service, owner: Namespaced, sources: Sequence[str], most: int, read: ReadImages
) -> list[tuple[bytes, bytes, Outline]]:
    """Read each image, and return its file, the file's digest and its outline."""
    if len(sources) > limits.IMAGES:
        raise Refusal(f"a prompt can have at most {limits.IMAGES} images")
    namespace, images, size_bytes, tokens = service.names.namespace(owner), [], 0, 0
    END_PARSING_TURN.get()()  # Images may take minutes, and text must not wait for them.
    for index, source in enumerate(sources):
        try:
            reading = partial(service.image_threads.run, namespace.tenant, read_image)
            data, content = read[source][:2] if source in read else await reading(source, service.settings)
            if (size_bytes := size_bytes + len(data)) > limits.BATCH_IMAGE_BYTES:
                raise Refusal(f"the images together exceed the limit of {limits.BATCH_IMAGE_BYTES} bytes")
            if source not in read:
                call = OutlineImage(
                    namespace=namespace, content=content, data=data, arrived_s=ARRIVED_S.get()
                )
                read[source] = data, content, Outline(**await service.scheduler.call(call))
        except Refusal as refusal:
            raise Refusal(f"image {index}: {refusal}", refusal.status) from None
        images.append(read[source])
        _check_length(service, tokens := tokens + read[source][2].tokens, most)
    return images


def _check_length(service: Service, tokens: int, most: int) -> None:
    limit, limiter = (most, "the limit") if most else service.token_limit()
    if tokens > limit:
        raise TooLong(tokens, 0, limit, limiter)
