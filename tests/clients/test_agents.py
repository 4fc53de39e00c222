"""Agent libraries against a trained model, with only the base URL changed."""

import os

import openai
import pytest
from pydantic import BaseModel

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

MODEL = os.environ.get("STEPWATCH_CHAT_MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
QUESTION = "What is the temperature in Oslo?"
SENTENCE = "Extract the person as JSON: Ingrid is 41 years old."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {"name": "get_temperature", "description": "The temperature in a city.", "parameters": CITY},
}


class Person(BaseModel):
    name: str
    age: int


INGRID = Person(name="Ingrid", age=41)


def get_temperature(city: str) -> str:
    """The temperature in a city."""
    return "17 degrees" if city == "Oslo" else "unknown"


@pytest.fixture
def url(serve):
    return serve("--quantize=int8", "--served-model-name=smol", "--max-context=600", model=MODEL).url + "/v1"


def test_openai_parses_and_makes_a_round_trip(url):
    client = openai.OpenAI(base_url=url, api_key="none", _strict_response_validation=True)
    ask = {"model": "smol", "temperature": 0}
    parsed = client.chat.completions.parse(
        **ask, messages=[{"role": "user", "content": SENTENCE}], response_format=Person
    )
    assert parsed.choices[0].message.parsed == INGRID
    with client.responses.stream(**ask, input=SENTENCE, text_format=Person) as stream:
        assert stream.get_final_response().output_parsed == INGRID

    messages = [{"role": "user", "content": QUESTION}]
    with client.chat.completions.stream(**ask, messages=messages, tools=[TOOL]) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.name == "get_temperature" and "Oslo" in call.function.arguments
    messages.append({"role": "assistant", "tool_calls": [call.model_dump()]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "17 degrees"})
    assert "17" in client.chat.completions.create(**ask, messages=messages, tools=[TOOL]).choices[0].message.content


def test_an_openai_agent_uses_its_tool(url):
    import agents

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=url, api_key="none"), use_for_tracing=False)
    tools = [agents.function_tool(get_temperature)]
    agent = agents.Agent(name="weather", model="smol", tools=tools, model_settings=agents.ModelSettings(temperature=0))
    assert "17" in agents.Runner.run_sync(agent, QUESTION, max_turns=3).final_output


def test_langchain(url):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=url, api_key="none", model="smol", temperature=0)
    assert model.with_structured_output(Person).invoke(SENTENCE) == INGRID
    assert model.bind_tools([get_temperature]).invoke(QUESTION).tool_calls[0]["args"] == {"city": "Oslo"}


def test_litellm(url):
    import litellm

    def ask(content, **options):
        messages = [{"role": "user", "content": content}]
        return litellm.completion("hosted_vllm/smol", messages, api_base=url, temperature=0, **options)

    reply = litellm.stream_chunk_builder(list(ask(QUESTION, tools=[TOOL], tool_choice="required", stream=True)))
    assert "Oslo" in reply.choices[0].message.tool_calls[0].function.arguments
    with pytest.raises(litellm.ContextWindowExceededError):
        ask("word " * 700)
