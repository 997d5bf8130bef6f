"""Grammars and penalties, on the tiny random model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch

from support.cluster import assert_same_output, prompt
from support.models import oracle

ASK = [{"role": "user", "content": "Go."}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


def greedy(cluster, ids, count, change):
    """By transformers' model. `change` is given the logits and the output so far."""
    made = []
    for _ in range(count):
        with torch.no_grad():
            logits = oracle(cluster.model)(torch.tensor([ids + made])).logits[0, -1]
        made.append(int(change(logits, made).argmax()))
    return made


def test_penalties_are_those_of_openai_and_transformers(cluster):
    from transformers import RepetitionPenaltyLogitsProcessor

    ids, bias = prompt(40, 71), {5: 12.0, 6: 11.0}

    def change(logits, made):
        logits = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([ids + made]), logits[None])[0]
        counts = torch.bincount(torch.tensor(made, dtype=torch.long), minlength=len(logits))
        logits[list(bias)] += torch.tensor(list(bias.values()))
        return logits - 0.7 * counts - 0.4 * (counts > 0)

    params = {
        "frequency_penalty": 0.7,
        "presence_penalty": 0.4,
        "repetition_penalty": 1.3,
        "logit_bias": bias,
    }
    expected = greedy(cluster, ids, 30, change)
    assert 1 < expected.count(5) < 20
    for _ in ("cold", "cached"):
        assert cluster.generate(ids, 30, params | {"ignore_eos": True})["output_ids"] == expected


def test_min_p_and_min_tokens(cluster):
    ids = prompt(20, 72)
    plain = cluster.generate(ids, 8)["output_ids"]
    assert cluster.generate(ids, 8, {"temperature": 5, "min_p": 1})["output_ids"] == plain
    assert cluster.generate(ids, 8, {"temperature": 5, "min_p": 0.01, "seed": 1})["output_ids"] != plain
    eager = {"logit_bias": {"9": 100}, "stop_token_ids": [9], "min_new_tokens": 3}
    assert cluster.generate(ids, 8, eager)["output_ids"].index(9) == 3


def test_constrained_requests_leave_their_neighbours_alone(cluster):
    ids, pattern = prompt(30, 73), r"^(é|ab){2,4}-\d{3}$"
    alone = cluster.generate(ids, 30)
    params = [{"regex": pattern, "temperature": 1}, {"json_schema": json.dumps(SCHEMA), "temperature": 1}]
    with ThreadPoolExecutor(3) as pool:
        plain = pool.submit(cluster.generate, ids, 30)
        matched, filled = pool.map(lambda each: cluster.generate(ids, 200, each), params)
    assert re.fullmatch(pattern, matched["text"])
    jsonschema.validate(json.loads(filled["text"]), SCHEMA)
    assert (
        matched["meta_info"]["finish_reason"]["type"]
        == filled["meta_info"]["finish_reason"]["type"]
        == "stop"
    )
    assert_same_output(plain.result(), alone)


def test_each_dialect_forces_a_call_and_a_format(http):
    def post(path, **body):
        return http.post(f"/v1/{path}", json=body).raise_for_status().json()

    function, form = {"name": "f", "parameters": SCHEMA}, {"type": "json_schema", "schema": SCHEMA}
    tool, forced = {"type": "function", "function": function}, {"type": "function", "name": "f"}
    claude = {"messages": ASK, "max_tokens": 300}
    calls = post("chat/completions", messages=ASK, tools=[tool], tool_choice=tool, n=2)["choices"]
    assert [call["finish_reason"] for call in calls] == ["tool_calls"] * 2
    texts = [
        *(call["message"]["tool_calls"][0]["function"]["arguments"] for call in calls),
        post("responses", input=ASK, tools=[forced | function], tool_choice=forced)["output"][0]["arguments"],
        post("responses", input=ASK, text={"format": form})["output"][0]["content"][0]["text"],
        post("completions", prompt="a", max_tokens=99, response_format=form)["choices"][0]["text"],
        post("messages", **claude, output_config={"format": form})["content"][0]["text"],
    ]
    tools = [{"name": "f", "input_schema": SCHEMA}]
    used = post("messages", **claude, tools=tools, tool_choice={"type": "tool", "name": "f"})["content"][0]
    for value in (*map(json.loads, texts), used["input"]):
        jsonschema.validate(value, SCHEMA)


@pytest.mark.parametrize(
    "params",
    [
        {"json_schema": {"$ref": "#/0"} | {str(at): {"$ref": f"#/{at + 1}"} for at in range(9000)}},
        pytest.param({"regex": "a*b*" * 16_000}, marks=pytest.mark.slow),
    ],
)
def test_a_grammar_that_would_exhaust_the_stack_or_the_memory_harms_no_other(cluster, params):
    response = cluster.post("/generate", {"text": "a", "sampling_params": params})
    assert response.status_code == 400 and "too deep, or takes too much" in response.text
    word = "".join(params)
    assert cluster.generate("a", 20, {"regex": word})["text"] == word


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "params",
    [
        {"regex": "(a"},
        {"regex": "(a{9999}){9999}{9999}b(?=c)"},
        {"json_schema": {"type": "wrong"}},
        {"json_schema": {"$ref": "#/nowhere"}},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
    ],
)
def test_a_bad_grammar_gets_a_400(http, params, stream):
    response = http.post("/generate", json={"text": "a", "sampling_params": params, "stream": stream})
    assert response.status_code == 400
    assert "the schema or regex cannot be followed" in response.json()["error"]["message"]
