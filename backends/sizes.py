"""Sizes in bytes as people write them."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, ByteSize, TypeAdapter, ValidationError


def parse_size(value: object) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        raise ValueError("expected a size such as 512mb, 1.5 GB or 4GiB") from None


def format_size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


Size = Annotated[int, BeforeValidator(parse_size)]
