"""A chat's next turn is computed while its user reads, under a template that drops earlier reasoning."""

import contextlib
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import Cluster, eventually, prompt
from support.models import tiny_model

PAGE, SHORT_STEP = 16, 64
TEMPLATE = """\
{% set last = namespace(user=0) %}\
{% for message in messages %}\
{% if message.role == "user" %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}\
{% if tools %}<|start|>tools
{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|end|>{% endif %}\
{% for message in messages %}<|start|>{{ message.role }}
{% if message.reasoning_content and (keeps or loop.index0 > last.user) %}\
<think>{{ message.reasoning_content }}</think>{% endif %}\
{{ message.content }}{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>\
{% endfor %}<|end|>{% endfor %}\
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
RESULT = "It rains all day, and all night too. " * 3
NEW = "And how will it be tomorrow, and the day after?"
NEW_TOKENS = len(NEW) + len("<<assistant\n")  # with the end of its message and the start of the reply
TENANTS = "tenants: {alice: {api_keys: [alice-key]}, bob: {api_keys: [bob-key]}}"
ADMIN = {"Authorization": "Bearer admin-key"}


class Server(Cluster):
    def __init__(self, folder, **settings):
        (folder / "template.jinja").write_text(TEMPLATE)
        (folder / "steps").touch()
        if not (folder / "model").exists():
            tiny_model(folder / "model", eos_token_id=257)
        defaults = {"chat_template": folder / "template.jinja", "max_total_tokens": 8192}
        super().__init__(folder, env={"WARMING_FOLDER": str(folder)}, **defaults | settings)
        self.command = (sys.executable, "-P", "-m", "support.warming_scheduler")

    def steps(self):
        """The first position and the tokens of each step of a warming."""
        return [tuple(map(int, line.split())) for line in (self.folder / "steps").read_text().splitlines()]

    @contextlib.contextmanager
    def holding(self, step):
        """Holds the warmings' `step`th step from now, counted from 1. Yields a check that it has begun."""
        count = len(self.steps()) + step
        (draft := self.folder / "draft").write_text(str(count))
        draft.replace(self.folder / "hold")
        try:
            yield lambda: len(self.steps()) == count
        finally:
            (self.folder / "hold").unlink()

    def admin(self, method, path, body=None):
        return self.request(method, path, body, headers=ADMIN).raise_for_status().json()

    def stats(self):
        return self.admin("GET", "/cache/stats")

    def settle(self):
        """Gives a warming that should not run the time to show itself."""
        time.sleep(0.15)
        return self.assert_idle()


class Agent:
    """Asks for the weather, runs the model's three calls, and then speaks again. It uses chat completions."""

    def __init__(self, server, **fields):
        self.server, self.fields = server, {"cache_salt": uuid.uuid4().hex} | fields
        self.history = [{"role": "user", "content": "How is the weather?"}]

    def loop(self):
        """Returns the reuse of each request."""
        return [self.ask() for _ in range(4)]

    def speak(self):
        self.history.append({"role": "user", "content": NEW})
        return self.ask()

    def body(self, history):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
        return {"messages": history, "tools": tools} | self.fields

    def post(self, path, body):
        return self.server.post(path, body).raise_for_status().json()

    def ask(self):
        reply = self.post(
            "/v1/chat/completions", self.body(self.history) | {"temperature": 0, "logprobs": True}
        )
        self.history.append(message := reply["choices"][0]["message"])
        for call in message.get("tool_calls", ()):
            self.history.append({"role": "tool", "tool_call_id": call["id"], "content": RESULT})
        self.logprobs = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
        return reply["usage"]["prompt_tokens_details"] | {"prompt_tokens": reply["usage"]["prompt_tokens"]}

    def look_up(self):
        """What the user's next message would find."""
        body = self.body([*self.history, {"role": "user", "content": NEW}])
        return self.post("/cache/lookup", {name: value for name, value in body.items() if name != "store"})

    def assert_exact(self):
        """The last request had the log-probs that it has without a hit."""
        cold = Agent(self.server, **self.fields | {"cache_salt": uuid.uuid4().hex})
        cold.history = self.history[:-1]
        assert cold.ask()["cached_tokens"] == 0
        assert self.logprobs == pytest.approx(cold.logprobs, abs=2e-3)


class AnthropicAgent(Agent):
    def ask(self):
        body = {"messages": self.history, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
        reply = self.post("/v1/messages", body | {"max_tokens": 500} | self.fields)
        self.history.append({"role": "assistant", "content": reply["content"]})
        for call in (block for block in reply["content"] if block["type"] == "tool_use"):
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": RESULT}
            self.history.append({"role": "user", "content": [result]})
        usage = reply["usage"]
        cached = usage["cache_read_input_tokens"]
        tokens = usage["input_tokens"] + usage["cache_creation_input_tokens"] + cached
        return usage | {"cached_tokens": cached, "prompt_tokens": tokens}


class ResponsesAgent(Agent):
    def ask(self):
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
        reply = self.post("/v1/responses", {"input": self.history, "tools": tools} | self.fields)
        self.history += reply["output"]
        for call in (item for item in reply["output"] if item["type"] == "function_call"):
            self.history.append(
                {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT}
            )
        return reply["usage"]["input_tokens_details"] | {"prompt_tokens": reply["usage"]["input_tokens"]}


def is_warm(reuse):
    """All but the new message is cached, in whole pages at least."""
    return reuse["cached_tokens"] >= (reuse["prompt_tokens"] - NEW_TOKENS) // PAGE * PAGE


def read(agent):
    """The user reads the reply for as long as the warming takes."""
    eventually(lambda: is_warm(agent.look_up()))
    agent.server.assert_idle()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warming")
    (folder / "tenants.yaml").write_text(TENANTS)
    settings = {"tenants_config": folder / "tenants.yaml", "admin_api_key": "admin-key"}
    with Server(folder, record_trace=folder / "trace.jsonl", **settings) as server:
        server.headers["Authorization"] = "Bearer alice-key"
        yield server
    assert "Traceback" not in server.log, server.log


@pytest.fixture
def server(shared):
    shared.admin("POST", "/flush_cache")
    yield shared
    shared.assert_idle()


@pytest.mark.parametrize("kind", [Agent, AnthropicAgent, ResponsesAgent])
def test_all_but_the_new_message_hits_after_a_tool_loop(server, kind):
    agent, before = kind(server), len(server.steps())
    assert [each["miss_reason"] for each in agent.loop()] == ["never_seen", None, None, None]
    eventually(lambda: len(server.steps()) > before)
    server.assert_idle()
    reuse = agent.speak()
    assert reuse["cached_tokens_details"]["device"] == reuse["prompt_tokens"] - NEW_TOKENS > 600
    assert reuse["miss_reason"] is None and "miss_detail" not in reuse
    assert max(tokens for _, tokens in server.steps()) == SHORT_STEP
    if kind is Agent:
        agent.assert_exact()


def test_a_warming_enters_no_count(server):
    def counts():
        report = server.admin("GET", "/dashboard.json")
        cache, requests = report["cache"]["requests"], report["requests"]
        return {
            "prompt_tokens": cache["prompt_tokens"],
            "hit_tokens": sum(cache["hit_tokens"].values()),
            "tenant's tokens": report["cache"]["tenants"]["alice"]["prompt_tokens"],
            "misses": sum(cache["misses"].values()),
            "requests": sum(requests["finished"].values()),
            "queue times": sum(requests["queue"]["counts"]),
            "traced": len((server.folder / "trace.jsonl").read_text().splitlines()),
            "open": report["running"] + report["queued"] + server.admin("GET", "/get_load")[0]["num_reqs"],
        }

    before, agent = counts(), Agent(server)
    with server.holding(2) as has_begun:
        reuses = agent.loop()
        eventually(has_begun)
        assert counts()["open"] == 0
    read(agent)
    tokens, hits = (sum(each[name] for each in reuses) for name in ("prompt_tokens", "cached_tokens"))
    assert [value - before[name] for name, value in counts().items()] == [tokens, hits, tokens, 1, 4, 4, 4, 0]


def test_nothing_is_computed_where_nothing_differs(server):
    agent, before = Agent(server, chat_template_kwargs={"keeps": True}), server.steps()
    agent.loop()
    server.settle()
    assert (agent.speak()["miss_reason"], server.steps()) == (None, before)


def waits(server):
    return server.admin("GET", "/get_load")[0]["num_reqs"]


def check_a_next_turn_in_the_middle(server, **fields):
    agent = Agent(server, **fields)
    with ThreadPoolExecutor(1) as pool:
        with server.holding(3) as has_begun:
            agent.loop()
            eventually(has_begun)
            steps, speaking = server.steps(), pool.submit(agent.speak)
            eventually(lambda: waits(server))
        reuse = speaking.result()
    assert (reuse["cached_tokens"], reuse["miss_reason"]) == (sum(steps[-1]), "rewritten")
    assert "chat template" in reuse["miss_detail"]
    agent.assert_exact()


def test_a_next_turn_waits_for_one_step_and_reuses_all_steps_so_far(server):
    check_a_next_turn_in_the_middle(server)


def test_a_warming_gives_way_to_another_request_and_then_goes_on(server):
    agent, before = Agent(server), len(server.steps())
    with ThreadPoolExecutor(1) as pool, server.holding(2) as has_begun:
        agent.loop()
        eventually(has_begun)
        other = pool.submit(
            server.post, "/generate", {"input_ids": [5] * 40, "sampling_params": {"max_new_tokens": 3}}
        )
        eventually(lambda: waits(server))
        (server.folder / "hold").write_text(str(before + 3))  # It would wait for ever behind that step.
        assert other.result().status_code == 200
    read(agent)
    steps = server.steps()[before:]
    assert [start for start, _ in steps[1:]] == [sum(step) for step in steps[:-1]]


@pytest.mark.parametrize(
    "path", ["/flush_cache", "/tenants/alice/cache", "/hicache/storage-backend/clear", "/cache/drain"]
)
def test_no_operation_needs_a_warming_to_end_and_only_a_drain_lets_it_go_on(server, path):
    agent = Agent(server)
    with server.holding(2) as has_begun:
        agent.loop()
        eventually(has_begun)
        steps = server.steps()
        server.admin("DELETE" if "tenants" in path else "POST", path)
    if "drain" in path:
        return read(agent)
    stats = server.settle()
    assert server.steps() == steps
    assert "storage" in path or stats["device"]["cached"] == 0


@pytest.mark.parametrize("store", [True, False])
def test_warmed_pages_reach_storage_only_if_the_request_allows_it(server, store):
    (agent := Agent(server, store=store)).loop()
    read(agent)
    server.admin("POST", "/flush_cache")
    reuse = agent.speak()
    assert reuse["cached_tokens"] == reuse["cached_tokens_details"]["storage"]
    assert is_warm(reuse) if store else reuse["cached_tokens"] == 0


def test_a_client_whose_next_turns_do_not_come_is_warmed_no_more(server):
    def is_warmed(number, salt):
        agent, before = Agent(server, cache_salt=salt), server.steps()
        agent.history = [{"role": "user", "content": f"{number} weather" + "?" * 40}]
        agent.history += [{"role": "assistant", "content": "Hm."}, {"role": "tool", "content": "Rain."}] * 3
        agent.history[1] = agent.history[1] | {"reasoning_content": "Let me see."}
        agent.ask()
        return agent, lambda: server.steps() != before

    for number in range(8):
        eventually(is_warmed(number, "once")[1])
        server.assert_idle()
    last, has_run = is_warmed(8, "once")
    server.settle()
    assert not has_run()
    eventually(is_warmed(9, "another")[1])
    assert last.speak()["miss_reason"] == "rewritten"
    read(last)
    eventually(is_warmed(10, "once")[1])


@pytest.mark.slow
def test_without_warming_the_miss_names_the_template(tmp_path):
    with Server(tmp_path, disable_next_turn_warming=True) as server:
        agent = Agent(server)
        assert [each["miss_reason"] for each in agent.loop()][1:] == [None] * 3
        server.settle()
        foretold, reuse = agent.look_up(), agent.speak()
        assert foretold["miss_reason"] == reuse["miss_reason"] == "rewritten" and not server.steps()
        assert reuse["cached_tokens"] < 64 and "chat template" in reuse["miss_detail"]
        assert 'kvtier_misses_total{reason="rewritten"} 1.0' in server.get("/metrics").text


@pytest.mark.slow
def test_a_hybrid_resumes_from_a_warming_and_from_before_the_newest_question(tmp_path):
    from support.architectures import saved

    saved(tmp_path / "model", "qwen3_5_text", eos_token_id=257)
    with Server(tmp_path, max_total_tokens=65536) as server:
        (agent := Agent(server)).loop()
        read(agent)
        assert agent.speak()["miss_reason"] is None
        agent.assert_exact()
        server.settle()
        check_a_next_turn_in_the_middle(server)

        rules, asker = {"role": "system", "content": "Answer briefly. " * 20}, Agent(server)
        for question in "Is the weather fine?" * 4, NEW:
            asker.history = [rules, {"role": "user", "content": question}]
            reuse = asker.ask()
        assert is_warm(reuse)
        server.assert_idle()


@pytest.mark.slow
def test_replicas_ranks_and_adapters_are_warmed_and_a_change_of_the_model_ends_that(tmp_path):
    from support.adapters import tiny_adapter

    adapter = tiny_adapter(tiny_model(tmp_path / "model", eos_token_id=257), tmp_path / "adapter")
    with Server(tmp_path, dp_size=2, tp_size=2, lora_paths=[f"a={adapter}"]) as server:
        for fields in {}, {"lora_path": "a"}:  # They go to different replicas.
            before, agent = len(server.steps()), Agent(server, store=False, **fields)
            agent.loop()
            read(agent)
            assert server.steps()[before][0] > 0, "the warming ran on a replica without the chat"
            reuse = agent.speak()
            assert is_warm(reuse) and reuse["miss_reason"] is None
            agent.assert_exact()
            server.settle()

        changes = [
            ({"lora_path": "a"}, "/unload_lora_adapter", {"lora_name": "a"}),
            (
                {},
                "/update_weights_from_disk",
                {"model_path": str(tiny_model(tmp_path / "new", seed=1, eos_token_id=257))},
            ),
        ]
        for fields, path, body in changes:
            with ThreadPoolExecutor(1) as pool:
                with server.holding(1) as has_begun:
                    Agent(server, **fields).loop()
                    eventually(has_begun)
                    steps, models = server.steps(), server.get("/v1/models").text
                    changing = pool.submit(server.admin, "POST", path, body)
                    eventually(lambda models=models: server.get("/v1/models").text != models)
                    time.sleep(0.3)  # The other replica may have been the quicker one.
                changing.result()
            server.settle()
            assert server.steps() == steps, "the warming went on"
        assert "Traceback" not in server.log, server.log


def test_a_prompt_that_repeats_another_and_its_output_is_no_miss(server):
    sampling = {"max_new_tokens": 20, "ignore_eos": True}
    first = server.post("/generate", {"input_ids": prompt(70), "sampling_params": sampling}).json()
    for tokens, reason in (first["output_ids"], None), (first["output_ids"][:12], "never_seen"):
        later = {"input_ids": prompt(70) + tokens + prompt(40, 1)}
        assert server.post("/cache/lookup", later).json()["miss_reason"] == reason
        assert server.post("/generate", later).json()["meta_info"]["miss_reason"] == reason


@pytest.mark.slow
def test_an_image_after_the_change_is_warmed_without_being_read_or_encoded_again(tmp_path):
    from support.vision import picture, tiny_seeing_model

    template = tmp_path / "seeing.jinja"
    template.write_text(
        "{% for message in messages %}{{ message.role }}:"
        "{{ message.reasoning_content if message.reasoning_content and messages[-1].role == 'tool' }}"
        "{% for part in message.content %}{{ '<boi>' if part.type == 'image' else part.text }}{% endfor %}"
        "<|end|>{% endfor %}assistant:"
    )
    tiny_seeing_model(tmp_path / "model", "gemma3")
    (file := tmp_path / "shot.png").write_bytes(picture(1))
    settings = {"tokenizer": None, "chat_template": template, "allowed_local_media_path": tmp_path}
    with Server(tmp_path, **settings) as server:
        agent = Agent(server, tools=[], max_tokens=4)
        shot = [{"type": "image_url", "image_url": {"url": str(file)}}, {"type": "text", "text": RESULT}]
        agent.history = [
            {"role": "user", "content": "What does the screen show?"},
            {"role": "assistant", "content": "I will look.", "reasoning_content": "Take a screenshot."},
            {"role": "tool", "content": shot},
        ]
        agent.ask()
        eventually(server.steps)
        encoder = server.assert_idle()["encoder"]
        assert (encoder["preprocessed"], encoder["encoded"], encoder["memory_hits"]) == (1, 1, 0)
        reuse = agent.speak()
        assert reuse["miss_reason"] is None and reuse["cached_tokens"] > reuse["prompt_tokens"] - 80
        agent.assert_exact()
