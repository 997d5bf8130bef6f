"""Reads JSON bodies, and declares the fields that several routes share."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.disaggregation import Host, Part, Port, Room, TransferParams, source_of
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.wire.hints import KVHints
from kvtier.actors.wire.messages import Inherited
from kvtier.runtime.operations import Source

Model = TypeVar("Model", bound=BaseModel)

Name = Annotated[str, StringConstraints(max_length=limits.NAME_CHARS)]
Rid = Annotated[Name, StringConstraints(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
ListedTokenIds = Annotated[TokenIds, Field(max_length=limits.LISTED_TOKEN_IDS)]
_OR_ONE_STRING = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARS)]
Stops = Annotated[list[_Stop], Field(max_length=limits.STOP_STRINGS, fail_fast=True), _OR_ONE_STRING]
Images = Annotated[list[str], Field(max_length=limits.IMAGES, fail_fast=True), _OR_ONE_STRING]


def read_object(body: bytes | bytearray, what: str = "the body") -> dict[str, Any]:
    """Parse a JSON object. Nesting is bounded, and errors give a place without quoting the text."""
    try:
        value = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it is nested too deeply")
        raise Refusal(f"{what} is not valid JSON: {reason}") from None
    if not isinstance(value, dict):
        raise Refusal(f"{what} must be a JSON object")
    return value


def validate(model: type[Model], fields: dict[str, Any]) -> Model:
    """Validate parsed JSON. A refusal names the first bad field, and never quotes its value."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(f"{part!s:.60}" for part in first["loc"])
        message = first["msg"].removeprefix("Value error, ")
        raise Refusal(f"{place}: {message}" if place else message) from None


def parse(model: type[Model], body: bytes | bytearray) -> Model:
    return validate(model, read_object(body))


class Body(BaseModel):
    """The base of every request body.

    A null is an absent field. An unknown field is refused, since ignoring `cache_sallt` would leak.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())

    neutral: ClassVar[dict[str, Any]] = {}
    """Unsupported fields that clients send by habit, each with the value that asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("Input should be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        for name, value in given.items():
            if name not in cls.model_fields and value != cls.neutral.get(name):
                raise ValueError(f"{name!r:.60} is not supported")
        return given

    def only(self, part: type[Model]) -> Model:
        """Return a copy with just the fields of a base class."""
        return part.model_construct(**{name: getattr(self, name) for name in part.model_fields})


class Namespaced(Body):
    """The fields that choose a request's namespace."""

    cache_salt: Name = ""
    extra_key: Name = ""
    lora_path: Name = ""
    """The name of a loaded adapter."""


class Prompted(Namespaced):
    """A body whose prompt is text or token ids."""

    text: str | None = None
    input_ids: TokenIds | None = None

    @property
    def prompt(self) -> str | list[int]:
        if self.text is not None and self.input_ids is None:
            return self.text
        if self.input_ids is not None and self.text is None:
            return self.input_ids
        raise Refusal("give exactly one of text and input_ids")


class RequestFields(Namespaced):
    """The fields that every route that runs the model takes."""

    rid: Rid | None = None
    stream: bool = False
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    store: bool = True
    kv_hints: KVHints | None = None
    session_id: Name = ""
    """The name of the pins that `kv_hints` make or end without giving one."""
    kv_transfer_params: TransferParams | None = None
    bootstrap_host: Host = None
    bootstrap_port: Port = None
    bootstrap_room: Room = None
    cache_hit_threshold: float | None = Field(default=None, ge=0, le=1)
    """llm-d's: if a smaller share of the prompt is cached, the request ends at once."""

    def part(self, mode: str, room: str) -> Part | None:
        """Return what a router asks of this server, if anything. `room` is for a prefill that has none."""
        if self.bootstrap_room is not None:
            if mode == "null":
                raise Refusal("bootstrap_room: start the server with --disaggregation-mode prefill or decode")
            source = Source(self.bootstrap_host or "", self.bootstrap_port or 0, is_concurrent=True)
            return Part(mode == "prefill", str(self.bootstrap_room), None if mode == "prefill" else source)
        if not (params := self.kv_transfer_params):
            return None
        if params.do_remote_prefill and not params.do_remote_decode:
            return Part(False, params.remote_request_id or "", source_of(params))
        prefills = bool(params.do_remote_decode)
        return Part(prefills, room if prefills else "", source_of(params.remote_kv_source))

    def inherit(self, earlier: Inherited) -> None:
        """Take each field that it leaves out from the request that it continues.

        Its prompt contains the earlier one, so it cannot undo that one's `store: false`.
        """
        for name in vars(earlier).keys() - self.model_fields_set - {"store"}:
            setattr(self, name, getattr(earlier, name))
        self.store &= earlier.store

    def to_inherit(self) -> Inherited:
        return Inherited(self.lora_path, self.extra_key, self.priority, self.store)


def _schema(given: object) -> object:
    """Parse a schema that is given as text, which is how SGLang takes it."""
    return from_json(given) if isinstance(given, str) else given


def _bias(given: object) -> object:
    """Turn the keys of `logit_bias`, which in JSON are strings, into token ids."""
    if not isinstance(given, dict):
        return given
    return {int(key) if key.isdecimal() and len(key) < 12 else key: bias for key, bias in given.items()}


Penalty = Annotated[float, Field(ge=-2, le=2)]
_Shift = Annotated[float, Field(ge=-1e4, le=1e4)]
Bias = Annotated[dict[int, _Shift], Field(max_length=limits.LISTED_TOKEN_IDS), BeforeValidator(_bias)]


class SamplingFields(Body):
    neutral: ClassVar[dict[str, Any]] = {"no_stop_trim": False, "spaces_between_special_tokens": True}

    temperature: float = Field(default=1.0, ge=0, le=1000)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=-1, ge=-1, lt=2**31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: Bias = Field(default_factory=dict)
    min_new_tokens: Count = 0
    min_tokens: Count = 0
    """The name of `min_new_tokens` on OpenAI's routes."""
    json_schema: Annotated[dict[str, Any], BeforeValidator(_schema)] | None = None
    regex: str | None = None
    seed: int | None = None
    sampling_seed: int | None = None
    """SGLang's name for `seed`."""
    stop: Stops = []
    stop_token_ids: ListedTokenIds = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def follow_schema(self, schema: dict[str, Any] | None) -> None:
        """Take the schema from a dialect's own field, such as `response_format`."""
        if schema is not None and self.json_schema is not None:
            raise ValueError("give at most one of json_schema and a format")
        self.json_schema = self.json_schema if schema is None else schema
