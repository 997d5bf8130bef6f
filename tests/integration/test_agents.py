"""Agent frameworks, unchanged, on a real server."""

import asyncio
import sys
from itertools import pairwise

import anthropic
import openai
import pytest

from support.cluster import Cluster
from support.models import tiny_model

PAGE = 16
RULES = "You tell the weather, and you ask the tool about each city. " * 3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    tiny_model(folder / "model", eos_token_id=257)
    cluster = Cluster(folder, max_total_tokens=4096, ignore_openai_store=True)
    cluster.command = (sys.executable, "-P", "-m", "support.playing_scheduler")
    with cluster:
        yield cluster
    assert "Traceback" not in cluster.log, cluster.log


def weather_tool(cities, between):
    def weather(city: str) -> str:
        """Looks outside."""
        cities.append(city)
        if len(cities) == 2:
            between()
        return f"Rain in {city}."

    return weather


async def openai_agents(url, weather, dialect, streams):
    """The answer, and each turn's prompt tokens and cached ones."""
    import agents

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=f"{url()}/v1", api_key="none", max_retries=0) as client:
        kind = agents.OpenAIChatCompletionsModel if dialect == "chat" else agents.OpenAIResponsesModel
        settings = agents.ModelSettings(include_usage=True)
        tools = [agents.function_tool(weather)]
        agent = agents.Agent(
            "a", instructions=RULES, tools=tools, model=kind("m", client), model_settings=settings
        )
        if streams:
            result = agents.Runner.run_streamed(agent, f"{dialect}?")
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(
                agent, f"{dialect}?", auto_previous_response_id=dialect == "kept"
            )
    usages = [response.usage for response in result.raw_responses]
    return result.final_output, [
        (each.input_tokens, each.input_tokens_details.cached_tokens) for each in usages
    ]


async def pydantic_agent(url, weather, dialect, streams):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if dialect == "messages":
        client = anthropic.AsyncAnthropic(base_url=url(), api_key="none", max_retries=0)
        settings = {"anthropic_cache_instructions": True, "anthropic_cache_messages": True}
        model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client), settings=settings)
    else:
        client = openai.AsyncOpenAI(base_url=f"{url()}/v1", api_key="none", max_retries=0)
        kind = OpenAIChatModel if dialect == "chat" else OpenAIResponsesModel
        model = kind("m", provider=OpenAIProvider(openai_client=client))

    async def ignore(_, events):
        async for _ in events:
            pass

    async with client:
        agent = Agent(model, instructions=RULES, tools=[weather])
        result = await agent.run(f"{dialect}!", event_stream_handler=ignore if streams else None)
    usages = [message.usage for message in result.all_messages() if message.kind == "response"]
    return result.output, [(each.input_tokens, each.cache_read_tokens) for each in usages]


def play(cluster, framework, dialect, streams, between=lambda: None):
    cluster.flush()
    cluster.post("/hicache/storage-backend/clear").raise_for_status()
    cities = []
    answer, turns = asyncio.run(
        framework(lambda: cluster.url, weather_tool(cities, between), dialect, streams)
    )
    assert (cities, answer) == (["Oslo", "Lima", "Kobe"], "Rain everywhere.")
    assert (len(turns), turns[0][1]) == (4, 0)
    assert all(cached > before - PAGE for (before, _), (_, cached) in pairwise(turns)), turns
    return turns


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("framework", "dialect"),
    [
        *((openai_agents, dialect) for dialect in ("chat", "responses", "kept")),
        *((pydantic_agent, dialect) for dialect in ("chat", "responses", "messages")),
    ],
)
def test_each_turn_hits_the_one_before(cluster, framework, dialect, streams):
    play(cluster, framework, dialect, streams)
    if dialect == "messages":
        assert cluster.get("/cache/pins").json()["pins"]
        cluster.flush()
    cluster.assert_idle()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "dialect"), [(openai_agents, "responses"), (pydantic_agent, "messages")]
)
def test_a_turn_after_a_restart_hits_in_storage(cluster, framework, dialect):
    port = int(cluster.url.rpartition(":")[2])
    turns = play(cluster, framework, dialect, True, between=lambda: cluster.restart(port=port))
    assert cluster.stats()["requests"]["hit_tokens"]["storage"] == turns[2][1]
