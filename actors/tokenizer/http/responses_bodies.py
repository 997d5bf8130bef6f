"""The body of OpenAI's `/v1/responses`, and its conversion to a `Chat`."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvtier.actors.tokenizer.bodies import Body, Count, Name, SamplingFields, TopLogprobs
from kvtier.actors.tokenizer.chat import request
from kvtier.actors.tokenizer.chat.request import Chat, Message, message
from kvtier.actors.tokenizer.http.openai_bodies import AnswerSchema, OpenAIFields, ToolFields
from kvtier.actors.tokenizer.http.responses_items import Callee, as_message, callees

_Items = Annotated[
    list[Annotated[dict[str, Any], AfterValidator(as_message)]],
    BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
]


class _Text(Body):
    format: AnswerSchema = None
    verbosity: str = ""


class _Reasoning(Body):
    neutral: ClassVar[dict[str, Any]] = {"mode": "standard", "experimental": {}}

    effort: Name = ""
    # These are ignored. The reasoning itself is returned, and the template decides which of it is kept.
    summary: str = ""
    generate_summary: str = ""
    context: str = ""


class ResponsesBody(OpenAIFields, ToolFields):
    neutral = SamplingFields.neutral | {
        "background": False,
        "context_management": [],
    }

    input: _Items = Field(default=[], fail_fast=True)
    instructions: str = ""
    truncation: Literal["auto", "disabled"] = "disabled"
    previous_response_id: Name = ""
    tools: list[Annotated[Any, AfterValidator(callees)]] = Field(default=[], fail_fast=True)
    max_output_tokens: Count | None = None
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    # These change no reply.
    include: list[str] = Field(default=[], fail_fast=True)
    client_metadata: dict[str, Any] | None = None
    background_options: dict[str, Any] | None = None
    access_programs: dict[str, Any] | None = None
    storage_routing: dict[str, Any] | None = None
    image: dict[str, Any] | None = None
    personality: str = ""
    max_tool_calls: Count | None = None
    """It counts only calls to built-in tools."""
    top_logprobs: TopLogprobs = 0
    """It counts only if `include` asks for log-probs."""

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if not (self.input or self.previous_response_id):
            raise ValueError("input: Field required")
        if "message.output_text.logprobs" in self.include:
            raise ValueError(
                "include: message.output_text.logprobs is not supported; /v1/chat/completions has log-probs"
            )
        self.follow_schema(self.text.format)
        if self.only_warms:
            self.max_output_tokens = 0
        return self

    @property
    def only_warms(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.get("prewarm"))

    def every_tool(self, earlier: list[Message]) -> dict[str, Callee]:
        """Return every tool by the name that the model sees: those of `tools`, and those that items add."""
        added = [callees(tool) for each in earlier + self.input for tool in each.get("tools", ())]
        return {callee.name: callee for some in added + self.tools for callee in some}

    def chat(self, earlier: list[Message]) -> Chat:
        """Build the chat from the instructions, the items of `earlier` responses and the input."""
        items = [("instructions", message("system", self.instructions))] * bool(self.instructions)
        items += [(f"item {at} of the earlier responses", each) for at, each in enumerate(earlier)]
        items += [(f"input[{at}]", each) for at, each in enumerate(self.input)]
        effort = next(
            (each["effort"] for _, each in items[::-1] if each.get("effort")), self.reasoning.effort
        )
        items = [
            (at, {k: v for k, v in each.items() if k != "tools"}) for at, each in items if "role" in each
        ]
        runs: list[list[Message]] = []
        places, names = [], dict[str, str]()
        for place, each in items:
            names |= {call["id"]: call["function"]["name"] for call in each.get("tool_calls", ())}
            name = {"name": names[each["tool_call_id"]]} if each.get("tool_call_id") in names else {}
            if runs and _merges_into(runs[-1][-1], each, is_first=len(runs) == 1):
                runs[-1].append(each)
            else:
                runs.append([each | name])
                places.append(place)
        tools = [callee.tool for some in self.tools for callee in some]
        shown = {tool["function"]["name"] for tool in tools}
        deferred = [callee.tool for name, callee in self.every_tool(earlier).items() if name not in shown]
        options = request.effort_options(effort) | self.chat_template_kwargs
        return Chat(
            [*map(_joined, runs)],
            places,
            tools,
            self.choice,
            options,
            deferred=deferred,
            is_lenient=True,
            truncates=self.truncation == "auto",
        )


def _merges_into(last: Message, each: Message, is_first: bool) -> bool:
    """Whether `each` belongs to the same turn as `last`.

    The assistant's items do, and so do the leading system messages, since many templates take only one.
    """
    is_text = isinstance(last["content"], str) and isinstance(each["content"], str)
    role = each["role"]
    return bool(is_text and role == last["role"] and (role == "assistant" or (role == "system" and is_first)))


def _joined(run: list[Message]) -> Message:
    """Merge the messages of one turn."""
    if len(run) == 1:
        return run[0]
    content = "\n\n".join(filter(None, (each["content"] for each in run)))
    reasoning = "\n\n".join(filter(None, (each.get("reasoning_content") for each in run)))
    calls = [call for each in run for call in each.get("tool_calls", ())]
    return message(run[0]["role"], content, reasoning, tool_calls=calls)
