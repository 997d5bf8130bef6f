"""A tokenizer of UTF-8 bytes, for `--tokenizer support.fake_tokenizer:FakeTokenizer`.

Ids below 256 are bytes, the next three are special, and each higher one reads `<ID>`.
"""

import re
from types import MappingProxyType

SPECIAL = {"<|start|>": 256, "<|end|>": 257, "<|pad|>": 258}
TEMPLATE = """\
{% if tools %}<|start|>tools
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|end|>{% endif %}
{% for message in messages %}<|start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>\
{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""

_NAMES = {token: name.encode() for name, token in SPECIAL.items()}


class FakeTokenizer:
    chat_templates = MappingProxyType({"default": TEMPLATE})
    special_tokens = MappingProxyType({"bos_token": "<|start|>", "eos_token": "<|end|>"})

    def __init__(self, folder=None):
        pass

    def encode(self, text, add_special_tokens=True):
        ids = []
        for piece in re.split(r"(<\|\w+\|>)", text):
            ids += [SPECIAL[piece]] if piece in SPECIAL else piece.encode()
        return ids

    def decode(self, ids, skip_special_tokens=True):
        kept = (token for token in ids if not (skip_special_tokens and token in _NAMES))
        pieces = (bytes([token]) if token < 256 else _NAMES.get(token, b"<%d>" % token) for token in kept)
        return b"".join(pieces).decode(errors="replace")
