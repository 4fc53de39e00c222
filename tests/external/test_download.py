"""A trained model by its Hub id, from an empty cache to the text that transformers gives."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openai
from conftest import FIXTURES, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = json.loads((FIXTURES / "smollm2-135m-instruct/reference.json").read_text())["cases"]


def assert_reference_chats(server: Server, cases: list[dict[str, Any]]) -> None:
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="unused")
    for case in cases:
        stream = client.chat.completions.create(
            model=MODEL,
            messages=case["messages"],
            temperature=0,
            max_tokens=48,
            stream=True,
            extra_body={"return_token_ids": True},
        )
        chunks = list(stream)
        assert chunks[0].to_dict()["prompt_token_ids"] == case["prompt_ids"]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == case["text"]


def test_smollm2_downloads_answers_as_the_reference_does_and_starts_offline_by_its_commit(
    serve: Callable[..., Server], tmp_path: Path
) -> None:
    cache = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    online = serve("--precision", "f32", model=MODEL, env=cache)
    assert "model.safetensors" in online.log.read_text()
    assert_reference_chats(online, CASES)
    online.process.terminate()
    assert online.process.wait(60) == 0

    [main] = tmp_path.glob("cache/models--*/refs/main")
    offline = serve(
        "--precision", "f32", "--revision", main.read_text(), model=MODEL, env=cache | {"HF_HUB_OFFLINE": "1"}
    )
    assert "downloading" not in offline.log.read_text()
    assert_reference_chats(offline, CASES[:1])
