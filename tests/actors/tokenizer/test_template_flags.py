"""`--chat-template` and `--default-chat-template-kwargs`."""

import pytest

from kvtier.actors.tokenizer.text.chat_template import read_template
from kvtier.actors.wire.link import StartError
from kvtier.actors.wire.messages import Generate
from support.scripted import Scripted, prompt_of

ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def test_a_file_replaces_the_template_and_a_request_overrides_its_defaults(folder, tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text(
        "{{ tone }} {{ enable_thinking }}\\n{% for m in messages %}{{ m.content }}{% endfor %}\n\n"
    )
    defaults = '{"tone": "dry", "enable_thinking": false}'
    with Scripted(folder, chat_template=str(file), default_chat_template_kwargs=defaults) as server:
        for path, fields, prompt in [
            ("/v1/chat/completions", {}, "dry False\nHi"),
            ("/v1/chat/completions", {"chat_template_kwargs": {"tone": "warm"}}, "warm False\nHi"),
            ("/v1/messages", {"thinking": {"type": "adaptive"}}, "dry True\nHi"),
        ]:
            server.http.post(path, json=ASK | fields).raise_for_status()
            assert bytes(prompt_of(server.heard(Generate))).decode() == prompt


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("chatml", None, "give the path of a Jinja file"),
        ("a.jinja", b"\n{{ a }}\n{% if %}", "line 2: Expected an expression"),
        ("a.jinja", b"", "not a Jinja template"),
        ("a.json", b'{"chat_template": "{{ a }}"}', "not a Jinja template"),
        ("a.jinja", b"{{ \xff }}", "utf-8"),
        pytest.param("a.jinja", b"{{ a }}" * 150_000, "exceeds the limit", id="large"),
    ],
)
def test_a_bad_file_ends_the_start_with_its_cause(tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(StartError, match=f"--chat-template .*{cause}"):
        read_template(str(tmp_path / name))
