"""A chat's next turn, on SmolLM2 under a template that drops earlier reasoning when the user speaks.

SmolLM2 neither reasons nor calls tools, so the client writes those steps of each turn, and the model writes
the answer. llama.cpp's server gets the same template. It runs with its flash attention and without, and the
better time counts. It does nothing between requests, so only kvtier is given the pause in which a user reads.
"""

from __future__ import annotations

import json
import random
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

import llama_cpp
from report import Row, show
from served import fresh_tokens, ratio, server, timed

TURNS, PAUSE_S, CONTEXT = 10, 3.0, 8192
QUESTION_WORDS, REASONING_WORDS, RESULT_WORDS, STEPS, ANSWER_TOKENS = 12, 80, 230, 2, 24
AGAIN_TOKENS, AGAIN_TIMES = 2000, 15
CLIENTS, LOADED_TURNS, LOADED_RESULT_WORDS, ROUNDS = 8, 3, 20, 4
TEMPLATE = """\
{%- set last = namespace(user=0) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- if message.reasoning_content and loop.index0 > last.user %}
    {{- '<think>' + message.reasoning_content + '</think>' }}
  {%- endif %}
  {{- message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
WORDS = "the file has a line that calls this test and then returns an error when its value is not in our list"
AGENT = "an agent's first token after the user speaks: llama.cpp / kvtier"
AGAIN = f"the same {AGAIN_TOKENS:,} tokens again: llama.cpp / kvtier"


class Agent:
    """Agents with one seed send the same, but for the answers that their servers gave."""

    def __init__(self, url: str, seed: int, result_words: int = RESULT_WORDS) -> None:
        self._url, self._random, self._result_words = url, random.Random(seed), result_words
        self._messages = [{"role": "system", "content": self._text(100)}]
        self.prompt_tokens = 0

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(WORDS.split(), k=words))

    def _ask(self, max_tokens: int) -> Any:
        body = {"messages": self._messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        request = urllib.request.Request(f"{self._url}/v1/chat/completions", json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=600) as stream:
            reply = json.load(stream)
        self.prompt_tokens = reply["usage"]["prompt_tokens"]
        return reply["choices"][0]["message"]["content"]

    def speak(self) -> float:
        """Returns the seconds to the first token."""
        self._messages.append({"role": "user", "content": self._text(QUESTION_WORDS)})
        began_s = time.perf_counter()
        self._ask(1)
        return time.perf_counter() - began_s

    def work(self, reasoning_words: int = REASONING_WORDS) -> None:
        for _ in range(STEPS):
            thought = {"reasoning_content": self._text(reasoning_words)}
            self._messages.append({"role": "assistant", "content": "I will read it."} | thought)
            self._messages.append({"role": "tool", "content": self._text(self._result_words)})
        self._messages.append({"role": "assistant", "content": self._ask(ANSWER_TOKENS)})


def _agents(urls: dict[str, str]) -> Row:
    agents, times = {side: Agent(url, seed=0) for side, url in urls.items()}, defaultdict(list)
    for turn in range(TURNS + 1):
        for side, agent in agents.items():
            time.sleep(0.05)  # the last side's threads spin on for a moment
            times[side].append(agent.speak())
            if turn < TURNS:
                agent.work()
                time.sleep(PAUSE_S if side == "kvtier" else 0)
        if not turn:  # Later prompts hold each server's own answers.
            assert len({agent.prompt_tokens for agent in agents.values()}) == 1, "the prompts differ"
    means = {side: mean(seconds[1:]) for side, seconds in times.items()}
    flash = min("on", "off", key=means.__getitem__)
    value, detail = ratio([means[flash]], [means["kvtier"]])
    tokens = agents["kvtier"].prompt_tokens
    return Row(AGENT, value, f"{detail}; flash attention {flash}; up to {tokens:,} tokens", 10)


def _again(sides: dict[str, Any]) -> Row:
    tokens, times = fresh_tokens(AGAIN_TOKENS), defaultdict(list)
    for _ in range(AGAIN_TIMES + 1):
        for side, ask in sides.items():
            time.sleep(0.05)
            times[side].append(ask(tokens).first_s)
    flash = min("on", "off", key=lambda side: median(times[side][1:]))
    value, detail = ratio(times[flash][1:], times["kvtier"][1:])
    return Row(AGAIN, value, f"{detail}; flash attention {flash}", 1)


def _loaded_s(url: str, seed: int) -> float:
    """The time in which agents that never pause have their turns."""

    def play(client: int) -> None:
        agent = Agent(url, 1 + seed * CLIENTS + client, LOADED_RESULT_WORDS)
        for _ in range(LOADED_TURNS):
            agent.speak()
            agent.work(LOADED_RESULT_WORDS)

    began_s = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(play, range(CLIENTS)))
    return time.perf_counter() - began_s


def _under_load(servers: dict[str, Any]) -> Row:
    times = defaultdict(list)
    for seed in range(ROUNDS):
        for side in ("on", "off") if seed % 2 else ("off", "on"):
            times[side].append(_loaded_s(servers[side].url, seed))
            servers[side].call("POST", "/flush_cache")  # which also drops the last turns' warmings
    value, detail = ratio(times["off"], times["on"])
    return Row("throughput under full load: warming on / off", value, detail, 0.98)


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (template := Path(folder, "template.jinja")).write_text(TEMPLATE)
        settings = {"chat_template": template, "max_total_tokens": 2 * CONTEXT}
        ours = stack.enter_context(server(f"{folder}/on", **settings))
        with server(f"{folder}/off", disable_next_turn_warming=True, **settings) as without:
            loaded = _under_load({"on": ours, "off": without})
        if not llama_cpp.build():
            return [loaded, *(Row(what, None, "llama.cpp could not be built") for what in (AGENT, AGAIN))]
        flags = "--ctx-size", CONTEXT, "--parallel", 1, "--jinja", "--chat-template-file", template
        urls = {
            flash: stack.enter_context(llama_cpp.serving(*flags, "--flash-attn", flash))
            for flash in ("on", "off")
        }
        peers = {flash: partial(llama_cpp.timed, url) for flash, url in urls.items()}
        return [
            _again({"kvtier": partial(timed, ours)} | peers),
            _agents({"kvtier": ours.url} | urls),
            loaded,
        ]


if __name__ == "__main__":
    show(run())
