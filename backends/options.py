"""Checks a backend's options, and words failures so that they hold no secret."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from kvtier.backends.base import BackendError, Context
from kvtier.backends.sizes import format_size, parse_size


def _folder(value: object) -> Path:
    if not isinstance(value, str | Path) or not value or "\0" in str(value):
        raise ValueError("expected the path of a folder")
    return Path(os.path.expanduser(value)).absolute()


Folder = Annotated[Path, PlainValidator(_folder)]
Bytes = Annotated[int, Field(gt=0, lt=1 << 53), BeforeValidator(parse_size)]
BytesOrZero = Annotated[int, Field(lt=1 << 53), BeforeValidator(parse_size)]
Seconds = Annotated[float, Field(gt=0, le=3600)]


class BackendOptions(BaseModel):
    """The base class of a backend's options. Each is a field, and any other option is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate the options, or raise a `BackendError` that names the first bad one, but not its value."""
        try:
            return cls.model_validate({str(name).replace("-", "_"): value for name, value in options.items()})
        except ValidationError as error:
            problem = error.errors()[0]
        name = repr(str(problem["loc"][0])[:60]) if problem["loc"] else ""
        if problem["type"] == "extra_forbidden":
            raise BackendError(f"unknown option {name}; the options are {', '.join(cls.model_fields)}")
        if problem["type"] == "missing":
            raise BackendError(f"the option {name} is required")
        reason = problem["msg"].removeprefix("Value error, ")
        raise BackendError(f"option {name}: {reason}" if name else reason)


def check_capacity(
    given: int, usable: int, context: Context, cost: Callable[[int], int] = int, option: str = "capacity"
) -> None:
    """Refuse a size whose `usable` bytes hold no page. `cost` is the room that a value of a length takes."""
    needed = sum(map(cost, context.page_lengths or [1]))
    if usable < needed:
        raise BackendError(
            f"option {option!r}: {given:,} bytes cannot hold one page, which needs about "
            f"{format_size(needed * given // max(usable, 1))}. A bare number counts bytes; "
            "add a unit, as in 500MiB or 500GiB"
        )


def without_credentials(text: str) -> str:
    return re.sub(r"://\S*@", "://***@", text)


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """Put a client's error in one line, without `secrets` or the credentials of any URL."""
    text = str(error)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = " ".join(without_credentials(text).split())
    return text if isinstance(error, BackendError) else f"{type(error).__name__}: {text[:300]}"


@contextmanager
def reported(
    place: str, kinds: tuple[type[Exception], ...] = (OSError,), secrets: Iterable[str] = (), advice: str = ""
) -> Iterator[None]:
    """Turn errors of these kinds into a `BackendError` that names their place, and holds no secret."""
    try:
        yield
    except kinds as error:
        reason = error.strerror if isinstance(error, OSError) else None
        raise BackendError(f"{place}: {reason or describe(error, secrets)}{advice}") from None
