"""Third-party clients against a server on loopback."""

import asyncio
from urllib.request import ProxyHandler, build_opener

import agents
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat.chat_templates import load_template_model
from tests.support.chat.scripted_output import ScriptedOutput
from tests.support.stub_models import request_chat_completion, run_test_server

CALL = "<tool_call>\n<function=get_release>\n<parameter=version>\n3.10\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with run_test_server(load_template_model(tmp_path_factory.mktemp("agent"), "qwen3-coder")) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model_type", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_agents_sdk_completes_a_tool_loop(client, monkeypatch, model_type, stream):
    agents.set_tracing_disabled(True)
    scripted_output, versions = ScriptedOutput(monkeypatch, client.server.service.model.tokenizer), []
    scripted_output.texts = [f"Hm\n</think>\n\n{CALL}", "So\n</think>\n\nIn 2021."]

    @agents.function_tool
    def get_release(version: str | None) -> str:
        """Return the release date of a version."""
        versions.append(version)
        return "2021-10-04"

    async def run_agent():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none", max_retries=0) as async_client:
            agent = agents.Agent(
                "A", instructions="Be brief.", tools=[get_release], model=model_type("any", async_client)
            )
            if not stream:
                return await agents.Runner.run(agent, "When?")
            result = agents.Runner.run_streamed(agent, "When?")
            async for _ in result.stream_events():
                pass
            return result

    assert (asyncio.run(run_agent()).final_output, versions) == ("In 2021.", ["3.10"])
    assert CALL in scripted_output.prompts[1] and "2021-10-04" in scripted_output.prompts[1]


def test_prometheus_parses_the_metrics(client):
    request_chat_completion(client, max_tokens=1)
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{client.port}/metrics") as response:
        families = {family.name: family for family in text_string_to_metric_families(response.read().decode())}
    types = [families[f"gpuplan_{name}"].type for name in ("running", "output_tokens", "request_duration_seconds")]
    assert types == ["gauge", "counter", "histogram"] and families["gpuplan_output_tokens"].samples[0].value > 0
