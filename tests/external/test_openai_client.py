"""The official client against the real server, with every response checked against the client's own types."""

import json

import openai
import pytest
from conftest import FIXTURES

MODEL = "tiny"
CASES = {case["name"]: case for case in json.loads((FIXTURES / "qwen3_5/reference.json").read_text())["cases"]}


@pytest.fixture
def connect(serve):
    def start(*flags):
        server = serve("--precision", "f32", "--api-key", "sesame", "--served-model-name", MODEL, *flags)
        return openai.OpenAI(
            base_url=server.url + "/v1", api_key="sesame", max_retries=0, _strict_response_validation=True
        )

    return start


def test_chat(connect):
    client, case = connect(), CASES["chat"]
    request = {"model": MODEL, "messages": case["messages"], "temperature": 0, "max_completion_tokens": 32}
    answer = client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    assert answer.choices[0].message.content == case["text"]
    assert answer.usage.prompt_tokens == len(case["prompt_ids"])
    logprobs = [entry.logprob for entry in answer.choices[0].logprobs.content]
    assert logprobs == pytest.approx(case["logprobs"], abs=5e-4)

    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == case["text"]
    assert chunks[-1].usage.completion_tokens == 32
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0

    with client.chat.completions.stream(**request, n=2) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [(choice.message.role, choice.message.content) for choice in choices] == [("assistant", case["text"])] * 2


def test_an_answer_can_be_sent_back_as_the_client_dumps_it(connect):
    client, messages = connect(), [{"role": "user", "content": "Hi"}]
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "ignore_eos": True}
    first = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=4, seed=1, extra_body=thinking)
    assert first.choices[0].message.reasoning_content
    messages += [first.choices[0].message.model_dump(), {"role": "user", "content": "Go on"}]
    second = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens


def test_completions(connect):
    client, case = connect(), CASES["stop"]
    request = {"model": MODEL, "prompt": case["prompt_ids"], "temperature": 0, "max_tokens": 32}
    choice = client.completions.create(**request, logprobs=1).choices[0]
    assert (choice.text, choice.finish_reason) == (case["text"], "stop")
    assert choice.logprobs.token_logprobs == pytest.approx(case["logprobs"][: case["stop_index"] + 1], abs=5e-4)

    # The client's type has no null finish_reason, which OpenAI's own streams send too.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)
    assert (
        "".join(chunk.choices[0].text for chunk in lenient.completions.create(**request, stream=True)) == case["text"]
    )


def test_models(connect):
    client = connect()
    assert list(client.models.list()) == [client.models.retrieve(MODEL)]


def test_errors_become_the_clients_exceptions(connect):
    client = connect("--inject", "panic,rank=0,step=3", "--max-restarts", "0")
    request = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**request | {"model": "other"})
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**request, modalities=["audio"])
    assert refusal.value.param == "modalities"
    with pytest.raises(openai.APIError, match="rank 0 failed"):
        list(client.chat.completions.create(**request, stream=True, extra_body={"ignore_eos": True}))
