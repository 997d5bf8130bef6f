"""The official client, on the real cluster."""

import openai
import pytest

from support.cluster import prompt

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

MESSAGES = [{"role": "developer", "content": "Be brief. " * 8}, {"role": "user", "content": "Why?"}]
RENDERED = f"<|start|>system\n{'Be brief. ' * 8}<|end|><|start|>user\nWhy?<|end|><|start|>assistant\n"


@pytest.fixture
def client(cluster, http):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0, http_client=http)


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 2048)]


def test_chat_equals_generate_and_counts_its_tenants_cached_tokens(cluster, client):
    expected = cluster.generate(RENDERED, 20, cache_salt="chat-a")
    prompt_tokens = expected["meta_info"]["prompt_tokens"]
    options = {"model": "tiny", "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 20}
    options |= {"logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**options, extra_body={"cache_salt": "chat-b"})
    *chunks, last = client.chat.completions.create(
        **options, extra_body={"cache_salt": "chat-a"}, stream=True, stream_options={"include_usage": True}
    )
    (choice,), deltas = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert choice.message.content == "".join(each.delta.content for each in deltas) == expected["text"]
    assert choice.finish_reason == deltas[-1].finish_reason == "length"

    logprobs = pytest.approx([each[0] for each in expected["meta_info"]["output_token_logprobs"]], abs=1e-3)
    for entries in (choice.logprobs.content, [entry for each in deltas for entry in each.logprobs.content]):
        assert [entry.logprob for entry in entries] == logprobs
        assert [entry.top_logprobs[0].logprob for entry in entries] == logprobs
        assert {len(entry.top_logprobs) for entry in entries} == {3}

    assert (last.choices, {chunk.usage for chunk in chunks}) == ([], {None})
    for usage, cached_tokens in ((whole.usage, 0), (last.usage, prompt_tokens - 1)):
        assert (usage.prompt_tokens, usage.total_tokens) == (prompt_tokens, prompt_tokens + 20)
        assert usage.prompt_tokens_details.cached_tokens == cached_tokens


@pytest.mark.parametrize(("store", "reason"), [(False, "not_stored"), (True, "never_seen")])
def test_a_miss_says_that_the_request_keeps_out_of_storage(cluster, client, store, reason):
    reply = client.chat.completions.create(
        model="tiny", messages=MESSAGES, max_tokens=1, store=store, extra_body={"cache_salt": reason}
    )
    assert reply.usage.prompt_tokens_details.miss_reason == reason
    assert (
        cluster.generate(prompt(40, 22), store=store, cache_salt=reason)["meta_info"]["miss_reason"] == reason
    )


def test_completions_of_several_prompts_and_samples(cluster, client):
    prompts = [prompt(20, 20), prompt(30, 21)]
    options = {"model": "tiny", "prompt": prompts, "n": 2, "seed": 5, "temperature": 3}
    whole = client.completions.create(**options)
    expected = [
        cluster.generate(ids, 16, {"temperature": 3, "seed": seed})["text"]
        for ids in prompts
        for seed in (5, 6)
    ]
    assert [choice.text for choice in whole.choices] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (50, 64)
    streamed = [""] * 4
    for chunk in client.completions.create(**options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_echo_scores_the_prompt(cluster, client):
    (choice,) = client.completions.create(
        model="tiny", prompt="Score", echo=True, logprobs=1, max_tokens=0
    ).choices
    expected = cluster.generate("Score", 0, logprob_start_len=0)["meta_info"]["input_token_logprobs"]
    assert (choice.text, choice.logprobs.tokens) == ("Score", list("Score"))
    assert choice.logprobs.text_offset == [0, 1, 2, 3, 4]
    assert choice.logprobs.token_logprobs == pytest.approx([each[0] for each in expected], abs=1e-3)
    assert [top and len(top) for top in choice.logprobs.top_logprobs] == [None, 1, 1, 1, 1]
