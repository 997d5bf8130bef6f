"""Sizes in bytes as people write them."""

from __future__ import annotations

import re
from contextlib import suppress

from pydantic import ByteSize, TypeAdapter, ValidationError


def parse_size(value: object) -> int:
    # pydantic passes over whatever follows a size, so it would read "1,000GB" as one byte.
    if re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", str(value)):
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(value))
    raise ValueError("expected a size such as 512mb, 1.5 GB or 4GiB")


def format_size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")
