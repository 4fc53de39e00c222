"""Each kind of reply, against OpenAI's published schema."""

import json
import os
import urllib.error
import urllib.request
from pathlib import Path

import jsonschema
import pytest
from reciter import call as written_call

pytestmark = pytest.mark.skipif("OPENAI_SCHEMA" not in os.environ, reason="OPENAI_SCHEMA names no file")

FUNCTION = {
    "name": "f",
    "parameters": {"type": "object", "properties": {}, "additionalProperties": False},
    "strict": True,
}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 80, "seed": 1}
RESPONSE = {"input": "a", "max_output_tokens": 80, "seed": 1}
CHATS = [
    CHAT | {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}},
    CHAT | {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    CHAT | {"tools": [{"type": "function", "function": FUNCTION | {"strict": False}}]},
]
NAMESPACE = {"type": "namespace", "name": "files", "description": "a", "tools": [{"type": "custom", "name": "edit"}]}
RESPONSES = [
    RESPONSE | {"tools": [NAMESPACE]},
    RESPONSE | {"tools": [NAMESPACE], "max_output_tokens": 8},
    RESPONSE,
    RESPONSE | {"chat_template_kwargs": {"enable_thinking": True}},
    RESPONSE | {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
]


def with_nulls(schema):
    """Parts of the document use OpenAPI 3.0's `nullable`, which JSON Schema lacks."""
    if isinstance(schema, list):
        return [with_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [converted, {"type": "null"}]} if schema.get("nullable") is True else converted


@pytest.mark.parametrize("is_reciting", [False, True])
def test_replies_fit_the_schema(serve, reciting, is_reciting):
    components = with_nulls(json.loads(Path(os.environ["OPENAI_SCHEMA"]).read_text())["components"])
    turn = "\n".join(["Look.", written_call("f"), written_call("edit", input="a\nb\nc")])
    url = reciting({0: turn}) + "/" if is_reciting else serve(model="qwen3").url + "/v1/"
    faults = set()

    def check(name, reply):
        validator = jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})
        faults.update(f"{name}{error.json_path}: {error.message[:300]}" for error in validator.iter_errors(reply))

    def call(route, body=None):
        try:
            return urllib.request.urlopen(url + route, body and json.dumps(body).encode()).read().decode()
        except urllib.error.HTTPError as error:
            return error.read().decode()

    for route, bodies, whole, event in [
        ("chat/completions", CHATS, "CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"),
        ("responses", RESPONSES, "Response", "ResponseStreamEvent"),
    ]:
        for body in bodies:
            check(whole, json.loads(call(route, body)))
            lines = [line for line in call(route, body | {"stream": True}).split("\n") if line.startswith("data: {")]
            assert lines
            for line in lines:
                check(event, json.loads(line.removeprefix("data: ")))
    check("CreateCompletionResponse", json.loads(call("completions", {"prompt": "a", "logprobs": 1})))
    check("ListModelsResponse", json.loads(call("models")))
    check("ErrorResponse", json.loads(call("completions", {"prompt": 1.5})))
    assert not faults, "\n".join(sorted(faults))
