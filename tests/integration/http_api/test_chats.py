"""The cache, for those who have messages."""

import pytest

RULES = "You are a careful helper, who answers in few words. "
TOOLS = [{"type": "function", "function": {"name": name, "description": name * 20}} for name in "abc"]


def turns(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def ask(http, **body):
    reply = http.post("/v1/chat/completions", json={"max_tokens": 1} | body).raise_for_status().json()
    return reply["usage"]["prompt_tokens_details"] | {"prompt_tokens": reply["usage"]["prompt_tokens"]}


def test_a_chat_is_looked_up_pinned_and_listed(cluster, http):
    chat = {"messages": turns(RULES, "Hello?"), "tools": TOOLS, "cache_salt": "pinning"}
    cached = (ask(http, **chat)["prompt_tokens"] - 1) // 16 * 16
    cluster.drain()
    cluster.flush()
    assert http.post("/cache/lookup", json=chat).json()["cached_tokens_details"]["storage"] == cached
    assert http.post("/cache/prefetch", json=chat).json()["cached_tokens"] == cached
    assert http.post("/cache/lookup", json=chat).json()["cached_tokens_details"]["storage"] == 0
    pinned = http.post("/cache/pin", json=chat | {"ttl_s": 50}).json()["pinned_tokens"]
    [pin] = http.get("/cache/pins", params={"cache_salt": "pinning"}).json()["pins"]
    assert pin["pinned_tokens"] == pinned >= cached
    assert 0 < pin["ttl_s"] <= 50
    assert http.get("/cache/pins").json() == {"pins": []}
    assert http.post("/cache/unpin", json=chat).json() == {"unpinned_tokens": pinned}
    assert http.get("/cache/pins?cache_salt=pinning").json() == {"pins": []}


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({"messages": turns(f"At 12:01. {RULES}", "Hello?", "Hi.", "More?")}, "messages[0] (system) differs"),
        (
            {"messages": turns(f"At 12:00. {RULES}", "Hello?", "Ho.", "More?" * 9)},
            "messages[2] (assistant) differs",
        ),
        ({"tools": [TOOLS[0], TOOLS[2], TOOLS[1]]}, "tools[1] (c) has another place"),
        ({"tools": TOOLS[::2]}, "before tools[1] (c) is missing"),
    ],
)
def test_a_miss_says_what_changed_to_its_own_salt_only(http, changes, detail):
    chat = {
        "messages": turns(f"At 12:00. {RULES}", "Hello?", "Hi.", "More?"),
        "tools": TOOLS,
        "cache_salt": detail,
    }
    assert "miss_detail" not in ask(http, **chat)
    assert "miss_detail" not in ask(
        http, **chat | {"messages": [*chat["messages"], *turns("", "", "No.", "Why?")[2:]]}
    )
    assert "miss_detail" not in ask(http, **chat | changes | {"cache_salt": f"not {detail}"})
    assert detail in http.post("/cache/lookup", json=chat | changes).json()["miss_detail"]
    assert detail in ask(http, **chat | changes)["miss_detail"]


def test_cache_control_outlasts_a_flood_and_moves_with_the_chat(cluster, http):
    def send(*texts):
        blocks = [{"type": "text", "text": text} for text in texts]
        blocks[-1]["cache_control"] = {"type": "ephemeral"}
        body = {"messages": [{"role": "user", "content": blocks}], "max_tokens": 1}
        usage = http.post("/v1/messages", json=body | {"cache_salt": "kept", "store": False}).json()["usage"]
        return usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"], usage["input_tokens"]

    first = "a" * 100
    assert send(first) == (0, 112, 6)
    assert send(first) == (117, 0, 1)
    for salt in range(8):
        cluster.generate([5] * 1000, 1, cache_salt=str(salt), store=False)
    assert send(first, "b" * 50) == (96, 64, 9)
    [pin] = http.get("/cache/pins?cache_salt=kept").json()["pins"]
    assert pin["pinned_tokens"] == 160
    cluster.flush()


def test_a_response_is_continued_by_its_own_salt_only(http):
    def respond(**body):
        return http.post("/v1/responses", json={"max_output_tokens": 2, "cache_salt": "mine"} | body)

    first = respond(input=RULES * 2).json()
    for _ in range(4):  # a new connection may reach the other worker
        later = respond(input="More?", previous_response_id=first["id"]).json()["usage"]
        assert later["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 16
        http.get("/health", headers={"Connection": "close"})
    unkept = respond(input="a", store=False).json()["id"]
    for changes in ({"cache_salt": "other"}, {"previous_response_id": unkept}):
        refusal = respond(**{"input": "More?", "previous_response_id": first["id"]} | changes)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (404, "previous_response_not_found")


def test_the_latencies_are_counted(cluster, http):
    def counts():
        lines = (line.split() for line in http.get("/metrics").text.splitlines())
        values = {line[0]: float(line[1]) for line in lines if line[0].endswith("_seconds_count")}
        return [
            values[f"kvtier_{name}_seconds_count"]
            for name in ("queue_time", "inter_token_latency", "e2e_request_latency")
        ]

    before = counts()
    cluster.generate([7] * 300, 5, {"ignore_eos": True})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 4, 1]
