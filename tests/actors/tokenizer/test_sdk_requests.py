"""Every field of the SDKs' request types is accepted, or is refused as something that kvtier lacks.

The requests are made from the types themselves. Each has the required fields and one more, at any depth.
"""

import re
from typing import Literal, Union, get_args, get_origin

import pytest
from anthropic.types import MessageCountTokensParams, beta, message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import InputTokenCountParams, response_create_params
from typing_extensions import get_type_hints, is_typeddict

PLAIN = {str: "f", int: 1, float: 0.5, object: {}}
VALUES = {"model": "m", "arguments": "{}", "previous_response_id": None}
USUAL = ("type", "call_id", "file_id")  # These are optional in some types, and given all the same.
HEADERS = ("betas", "user_profile_id", "workspace_id")
ASK = [{"role": "user", "content": "Hi"}]
FUNCTION = {"type": "function", "name": "f"}
CHAT = {"messages": ASK, "logprobs": True, "tools": [{"type": "function", "function": {"name": "f"}}]}
RESPONSE = {"input": ASK, "tools": [FUNCTION]}
MESSAGE = {"messages": ASK, "tools": [{"name": "f", "input_schema": {}}]}

# Each pattern matches the paths of what kvtier lacks. The tiny model takes no images.
OPENAI_LACKS = (
    r"^\.(suffix|audio|moderation|web_search_options|conversation|context_management)"
    r"|^\.(modalities=audio|background=True|include=message.output_text|reasoning.(mode$|mode=pro|experimental\.))"
    r"|include_obfuscation=True|\.audio$|:(image_url|input_audio|file|input_file|input_video_reference)$"
    r"|:input_image\b.*|configuration_update\.(text|tools|reasoning.experimental\.)"
    r"|(tools|tool_choice):(?!function|custom|namespace|allowed_tools|tool_search\.execution=client)\w+$"
    r"|^\.input:(?!message|user|(function|custom_tool)_call|tool_search|additional_tools|reasoning\b|configuration|item_)"
)
ANTHROPIC_LACKS = (
    r"^\.(container|compaction|thread|mcp_servers|resumption:enabled)|^\.tools:(?!custom)|clear_at=next"
    r"|content:(?!text\b|document|search_result|thinking|redacted_thinking|tool_(use|result|reference))\w+$"
    r"|document\.source:(base64|url|file)"
)
# These fit the types, but no server takes them by themselves.
SENSELESS = (
    r"user\.content:(thinking|redacted_thinking|tool_use)|assistant\.content:tool_result"
    r"|^\.tools(:custom)?\.defer_loading=True"
)
IN_RESULT = r"tool_result\.content|call_output\.output"  # There, what is lacking becomes a note.
ROUTES = [
    ("/v1/completions", completion_create_params.CompletionCreateParamsNonStreaming, {}, OPENAI_LACKS),
    ("/v1/chat/completions", chat_create_params.CompletionCreateParamsNonStreaming, CHAT, OPENAI_LACKS),
    (
        "/v1/responses",
        response_create_params.ResponseCreateParamsNonStreaming,
        RESPONSE,
        rf"{OPENAI_LACKS}|^\.prompt$",
    ),
    ("/v1/responses/input_tokens", InputTokenCountParams, RESPONSE, OPENAI_LACKS),
    ("/v1/messages", message_create_params.MessageCreateParamsNonStreaming, MESSAGE, ANTHROPIC_LACKS),
    ("/v1/messages", beta.message_create_params.MessageCreateParamsNonStreaming, MESSAGE, ANTHROPIC_LACKS),
    ("/v1/messages/count_tokens", MessageCountTokensParams, MESSAGE, ANTHROPIC_LACKS),
    ("/v1/messages/count_tokens", beta.MessageCountTokensParams, MESSAGE, ANTHROPIC_LACKS),
]


def examples(kind, path, lacks):
    """Yield values of this type, each with the path to what is special in it."""
    origin, arguments = get_origin(kind), get_args(kind)
    if (name := path.rpartition(".")[2]) in VALUES and not is_typeddict(kind):
        yield path, VALUES[name]
    elif path.endswith("allowed_tools.tools"):
        yield path, [FUNCTION]
    elif origin is Union:
        for each in arguments:
            if getattr(each, "__name__", "") != "ItemReference":  # It needs a stored response.
                yield from examples(each, path, lacks)
    elif origin is Literal or kind is bool:
        yield from ((f"{path}={value}", value) for value in arguments or (False, True))
    elif is_typeddict(kind):
        yield from objects(kind, path, lacks)
    elif origin is dict:
        yield path, {}
    elif origin and arguments[0] is not bytes:
        yield from ((at, [value]) for at, value in examples(arguments[0], path, lacks))
    elif kind in PLAIN:
        yield path, PLAIN[kind]


def plainest(kind, path, lacks):
    """Return the first example that asks for nothing lacking, if there is one."""
    given = (value for at, value in examples(kind, path, lacks) if not re.search(lacks, at))
    return next(given, next(examples(kind, path, lacks))[1])


def objects(kind, path, lacks):
    fields = {name: each for name, each in get_type_hints(kind).items() if name not in HEADERS}
    marked = get_type_hints(kind, include_extras=True)
    needed = [name for name in fields if "Required[" in repr(marked[name])[:30] or name in USUAL]
    tags = [get_args(fields[name])[0] for name in ("type", "role") if get_origin(fields.get(name)) is Literal]
    path += f":{tags[0]}" if tags else ""
    plain = {name: plainest(fields[name], f"{path}.{name}", lacks) for name in needed}
    yield path, plain
    if not re.search(lacks, path):
        for name, each in fields.items():
            yield from ((at, plain | {name: value}) for at, value in examples(each, f"{path}.{name}", lacks))


@pytest.mark.parametrize(("route", "kind", "base", "lacks"), ROUTES)
def test_a_field_is_accepted_unless_it_asks_for_what_is_lacking(server, route, kind, base, lacks):
    wrong, accepted = [], 0
    for path, body in objects(kind, "", lacks):
        if re.search(SENSELESS, path):
            continue
        field = re.match(r"\.?(\w*)", path)[1]
        body |= {name: value for name, value in base.items() if name != field}
        if field == "input" and isinstance(body["input"], list):
            body["input"] = body["input"] + ASK
        if field.startswith("function"):
            body = {"functions": [{"name": "f"}]} | body | {"tools": None}
        reply = server.http.post(route, json=body)
        accepted += reply.is_success
        is_refused = reply.status_code == 400 and "not supported" in reply.text
        if not (
            is_refused if re.search(lacks, path) and not re.search(IN_RESULT, path) else reply.is_success
        ):
            wrong.append(f"{path}: {reply.text:.120}")
    assert not wrong, "\n".join(wrong[:20])
    assert accepted >= len(get_type_hints(kind)) - len(HEADERS)
