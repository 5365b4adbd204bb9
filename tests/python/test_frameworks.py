"""Agent frameworks, with their default settings, against a real server.

pydantic-ai comes with the `test` extra, and the others with `frameworks`.
"""

import asyncio
from importlib.util import find_spec

import openai
import pytest

from scripted_agent import ANSWER, PLACE, REPORT, RESULT, Report
from servers import MODEL, STREAMED_AND_WHOLE

pytestmark = STREAMED_AND_WHOLE
PROTOCOLS = pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason="needs the `frameworks` extra")


@pytest.fixture(autouse=True)
def environment(agent_server, monkeypatch):
    """Only the address and a key are set, and nothing is traced."""
    for name, value in {
        "OPENAI_BASE_URL": f"{agent_server.url}/v1",
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": agent_server.url,
        "ANTHROPIC_API_KEY": "none",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "LANGCHAIN_TRACING_V2": "false",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def weather():
    """A tool that must be called once."""
    calls = []

    def weather(city: str) -> str:
        """The sky over a city."""
        calls.append({"city": city})
        return RESULT

    yield weather
    assert calls == [PLACE]


@PROTOCOLS
def test_pydantic_ai(weather, protocol, stream):
    from pydantic_ai import Agent

    provider = {"chat": "openai-chat", "responses": "openai-responses", "messages": "anthropic"}

    async def run(question, **options):
        agent = Agent(f"{provider[protocol]}:{MODEL}", **options)
        async with agent:
            if not stream:
                return (await agent.run(question)).output
            async with agent.run_stream_events(question) as events:
                return [event async for event in events][-1].result.output

    assert asyncio.run(run("Go", tools=[weather])) == ANSWER
    assert asyncio.run(run("A report", output_type=Report)) == Report(**REPORT)


@needs("agents")
@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_the_openai_agents_sdk(weather, protocol, stream):
    import agents

    agents.set_tracing_disabled(True)

    async def run(question, **options):
        async with openai.AsyncOpenAI() as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agents.set_default_openai_api(
                "responses" if protocol == "responses" else "chat_completions"
            )
            agent = agents.Agent(name="a", model=f"openai/{MODEL}", **options)
            if not stream:
                return (await agents.Runner.run(agent, question)).final_output
            result = agents.Runner.run_streamed(agent, question)
            assert [event async for event in result.stream_events()]
            return result.final_output

    assert asyncio.run(run("Go", tools=[agents.function_tool(weather)])) == ANSWER
    assert asyncio.run(run("A report", output_type=Report)) == Report(**REPORT)


@needs("langchain")
@PROTOCOLS
def test_langchain(weather, protocol, stream):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if protocol == "messages":
        model = ChatAnthropic(model=MODEL)
    else:
        model = ChatOpenAI(model=MODEL, use_responses_api=protocol == "responses")

    def run(question, **options):
        agent, state = create_agent(model, **options), {"messages": [("user", question)]}
        if not stream:
            return agent.invoke(state)
        parts = list(agent.stream(state, stream_mode=["messages", "values"]))
        assert len([mode for mode, _ in parts if mode == "messages"]) > 2
        return parts[-1][1]

    assert run("Go", tools=[weather])["messages"][-1].text == ANSWER
    assert run("A report", response_format=Report)["structured_response"] == Report(**REPORT)
    structured = model.with_structured_output(Report)
    last = list(structured.stream("A report"))[-1] if stream else structured.invoke("A report")
    assert last == Report(**REPORT)
