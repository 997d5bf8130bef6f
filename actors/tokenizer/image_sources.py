"""Reads an image's bytes from base64, a file or a URL, and checks its header. No pixels are decoded here."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import time
import urllib.request
import warnings
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kvtier.actors.settings.server import Settings
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_JPEG_IN_BASE64 = "/9j/"  # Every JPEG starts so in base64, which would pass for a path.


def read_image(source: str, settings: Settings) -> tuple[bytes, bytes]:
    """Return an image's bytes and their SHA-256. This blocks, so call it on a thread."""
    scheme = source[:8].partition(":")[0].lower()
    if scheme in ("http", "https"):
        data = _from_url(source, settings.allowed_media_domains)
    elif scheme == "file" or (source.startswith("/") and not source.startswith(_JPEG_IN_BASE64)):
        data = _from_file(unquote(urlsplit(source).path) if scheme == "file" else source, settings)
    else:
        data = _from_base64(source.partition(";base64,")[2] if scheme == "data" else source)
    if len(data) > limits.IMAGE_BYTES:
        raise Refusal(f"it exceeds the limit of {limits.IMAGE_BYTES} bytes")
    _check_header(data)
    return data, hashlib.sha256(data).digest()


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise Refusal("it is neither base64 nor a data URL with base64") from None


def _from_file(name: str, settings: Settings) -> bytes:
    if not settings.allowed_local_media_path:
        raise Refusal("it is a path, and the server reads none without --allowed-local-media-path")
    try:
        path = Path(os.path.realpath(name))
        if path.is_relative_to(os.path.realpath(settings.allowed_local_media_path)) and path.is_file():
            with path.open("rb") as file:
                return file.read(limits.IMAGE_BYTES + 1)
    except (OSError, ValueError):
        pass
    raise Refusal("it is not a readable file within --allowed-local-media-path")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, since one could lead to a host that is not allowed."""

    def redirect_request(self, *_: object) -> None:
        return None


def _from_url(url: str, allowed: list[str]) -> bytes:
    deadline_s, data = time.monotonic() + limits.FETCH_TIMEOUT_S, bytearray()
    try:
        place = urlsplit(url)
        if "@" in place.netloc or not {place.hostname, place.netloc.lower()} & set(map(str.lower, allowed)):
            raise Refusal("it is a URL, and its host is not among --allowed-media-domains")
        with urllib.request.build_opener(_NoRedirects).open(url, timeout=limits.FETCH_TIMEOUT_S) as reply:
            while len(data) <= limits.IMAGE_BYTES and (piece := reply.read1(1 << 20)):
                if time.monotonic() > deadline_s:
                    raise TimeoutError(f"it took more than {limits.FETCH_TIMEOUT_S} s")
                data += piece
    except (OSError, ValueError, HTTPException) as error:
        raise Refusal(f"it cannot be fetched: {error!s:.200}") from None
    return bytes(data)


def _check_header(data: bytes) -> None:
    from PIL import Image

    too_many = Refusal(f"it exceeds the limit of {limits.IMAGE_PIXELS} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            width, height = Image.open(io.BytesIO(data), formats=_FORMATS).size
    except Image.DecompressionBombError:
        raise too_many from None
    except (OSError, ValueError):
        raise Refusal(f"it is not an image in one of {', '.join(_FORMATS)}") from None
    if width * height > limits.IMAGE_PIXELS:
        raise too_many
    if max(width, height) > limits.IMAGE_ASPECT * min(width, height):
        raise Refusal(f"one of its sides is more than {limits.IMAGE_ASPECT} times the other")
