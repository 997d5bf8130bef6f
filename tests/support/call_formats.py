"""One reply in each format of reasoning and calls, with what a chat template of that format has."""

import json

ARGUMENTS = {"city": 'Os"lo\n東京 </b>', "days": 3, "tags": ["a", "b"], "hot": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "hot": {"type": "boolean"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]

_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_XML = "".join(
    f"<parameter={name}>\n{value if isinstance(value, str) else json.dumps(value)}\n</parameter>\n"
    for name, value in ARGUMENTS.items()
)
_GEMMA = f'{{city:<|"|>{ARGUMENTS["city"]}<|"|>,days:3,hot:true,tags:[<|"|>a<|"|>,<|"|>b<|"|>]}}'
_THINK = "<think>\n%s\n</think>\n\n"

# The signs in the template, reasoning with a place for its text, and a call.
FORMATS = {
    "hermes": (
        "<think><tool_call>",
        _THINK,
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>',
    ),
    "qwen3_coder": (
        "<think><tool_call><parameter=",
        _THINK,
        f"<tool_call>\n<function=weather>\n{_XML}</function>\n</tool_call>",
    ),
    "llama3": (
        '<think> Answer as {"name": ..., "parameters": ...}',
        _THINK,
        f'{{"name": "weather", "parameters": {_JSON}}}',
    ),
    "mistral": ("[THINK][TOOL_CALLS][ARGS]", "[THINK]%s[/THINK]", f"[TOOL_CALLS]weather[ARGS]{_JSON}"),
    "mistral_list": (
        "[THINK][TOOL_CALLS]",
        "[THINK]%s[/THINK]",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {_JSON}}}]',
    ),
    "gemma4": (
        "<|channel><|tool_call>",
        "<|channel>thought\n%s<channel|>",
        f"<|tool_call>call:weather{_GEMMA}<tool_call|>",
    ),
    "gpt-oss": (
        "<|channel|>",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
    ),
}
