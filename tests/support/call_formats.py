"""Formats of reasoning and calls: one reply in each named format, and small templates for derived ones."""

import json
from functools import cache

from kvtier.actors.tokenizer.chat.derivation import formats_of
from kvtier.actors.tokenizer.chat.formats import Formats
from kvtier.actors.tokenizer.chat.request import message, past_call
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate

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
_PYTHON = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in ARGUMENTS.items())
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
    "lfm2": (
        "<think><|tool_list_start|>",
        _THINK,
        f"<|tool_call_start|>[weather({_PYTHON})]<|tool_call_end|>",
    ),
    "gpt-oss": (
        "<|channel|>",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
    ),
}


def template(call, start="", between="", end="", thinking=("<think>", "</think>"), answer=("", "")):
    """A chat template in which `call` writes `c`, a call of the function `f`."""
    return (
        "{% macro raw(v) %}{{ v if v is string else v | tojson }}{% endmacro %}"
        "{% macro nested(v) %}{% if v is mapping %}{% for k, x in v.items() %}<|ns|><{{ k }}>{{ nested(x) }}"
        "<|ns|></{{ k }}>{% endfor %}{% elif v is iterable and v is not string %}{% for x in v %}<|ns|><item>"
        "{{ nested(x) }}<|ns|></item>{% endfor %}{% else %}{{ raw(v) }}{% endif %}{% endmacro %}"
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}:{% if m.reasoning_content %}"
        + thinking[0]
        + "{{ m.reasoning_content }}"
        + thinking[1]
        + "{% endif %}{% if m.content %}"
        + answer[0]
        + "{{ m.content }}"
        + answer[1]
        + "{% endif %}{% if m.tool_calls %}"
        + start
        + "{% for c in m.tool_calls %}{% set f = c.function %}{% if not loop.first %}"
        + between
        + "{% endif %}"
        + call
        + "{% endfor %}"
        + end
        + "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
    )


def _each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


_REPR = "{% if v is string %}'{{ v }}'{% else %}{{ v }}{% endif %}"
TEMPLATES = {
    "list": template("{{ f | tojson }}", "<tool_calls>[", ", ", "]</tool_calls>"),
    "name_as_key": template("{{ {f.name: f.arguments} | tojson }}", "<|do|>[", ", ", "]<|done|>"),
    "numbered": template(
        "<|one|>functions.{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}<|fin|>",
        "<|do|>",
        end="<|done|>",
        thinking=("<|muse|>", "<|mused|>"),
        answer=("<|say|>", "<|said|>"),
    ),
    "named_by_id": template("<|one|>{{ c.id }}<|with|>{{ f.arguments | tojson }}<|fin|>", "<|do|>"),
    "fenced": template("<|one|>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```<|fin|>", "<|do|>"),
    "key_and_value": template(
        "<tool_call>{{ f.name }}\n" + _each("<k>{{ k }}</k>\n<v>{{ raw(v) }}</v>\n") + "</tool_call>"
    ),
    "typed": template(
        '<|ML|use name="{{ f.name }}">\n'
        + _each('<|ML|arg name="{{ k }}" text="{{ (v is string) | tojson }}">{{ raw(v) }}</|ML|arg>\n')
        + "</|ML|use>\n",
        "<|ML|calls>\n",
        end="</|ML|calls>",
    ),
    "nested": template(
        '<|ns|><use name="{{ f.name }}">{{ nested(f.arguments) }}<|ns|></use>',
        "<|ns|><calls>",
        end="<|ns|></calls>",
        thinking=("<my:think>", "</my:think>"),
    ),
    "cdata": template(
        '<use name="{{ f.name }}">'
        + _each("""<arg name="{{ k }}">{{ '<![CDATA[' ~ v ~ ']]>' if '<' in raw(v) else v }}</arg>""")
        + "</use>"
    ),
    "python": template(
        "{{ f.name }}(" + _each(f"{{{{ k }}}}={_REPR}{{{{ '' if loop.last else ', ' }}}}") + ")",
        "<|do|>[",
        ", ",
        "]<|done|>",
    ),
}


@cache
def derived(source):
    return formats_of(ChatTemplate({"default": source}, {}).render, source, None, "auto", "auto")


def written(source, calls, text="", thought=""):
    """What a model with this template writes for calls, each of which is a name and arguments."""
    ids = [f"functions.{name}:{at}" for at, (name, _) in enumerate(calls)]
    past = [past_call(each, *call) for each, call in zip(ids, calls, strict=True)]
    chat = [message("user", "Go."), message("assistant", text, thought, tool_calls=past)]
    whole = ChatTemplate({"default": source}, {}).render(chat, TOOLS, {"add_generation_prompt": False})
    return whole.partition("assistant:")[2].removesuffix("<|end|>")


@cache
def sample(name):
    """The formats of this name, reasoning with a place for its text, the opener of an answer, and a call."""
    if name in FORMATS:
        signs, thinking, call = FORMATS[name]
        formats = Formats(signs, None, "auto", "auto")
    else:
        formats, call = derived(TEMPLATES[name]), written(TEMPLATES[name], [("weather", ARGUMENTS)])
        thinking = written(TEMPLATES[name], [], thought="%s")
    return formats, thinking, formats.reasoning.answer, call


NAMES = [*FORMATS, *TEMPLATES]
