"""Real agents through a loop of several calls, with only the base URL changed. The model recites its turns."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from npm import npm_install
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from reciter import call

TEXT = 'Dear "all",\n3 < 4 </parameter> \\ 🦀\n'
CALLS = [
    ["read", {"limit": 50, "path": "notes/2026"}],
    ["read", {"path": "notes/b"}],
    ["write", {"text": TEXT, "sizes": {"a": 1e-05}, "to": "ann@example.org"}],
]
FIRST, SECOND, THIRD = (call(name, **values) for name, values in CALLS)
TURNS = {0: f"Let me look.\n\n{FIRST}", 1: f"Now both.\n\n{SECOND}\n{THIRD}", 3: "It is written."}


@pytest.fixture(scope="module")
def vercel_agent():
    folder = npm_install("vercel", "ai@6.0.347", "@ai-sdk/openai@3.0.141", "zod@4.6.7")
    return shutil.copy(Path(__file__).with_name("vercel_agent.mjs"), folder)


@pytest.mark.parametrize("mode", ["generate", "stream"])
def test_the_vercel_ai_sdk(reciting, vercel_agent, mode):
    printed = subprocess.check_output(["node", vercel_agent, reciting(TURNS), mode], timeout=120)
    assert json.loads(printed) == {"calls": CALLS, "text": "It is written."}


@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_pydantic_ai(reciting, api, is_streamed):
    class Note(BaseModel):
        to: str = Field(pattern="@")
        text: str = Field(min_length=3)
        sizes: dict[str, float]

    async def handle_events(_context, events):
        async for _ in events:
            pass

    calls = []
    agent = Agent(api("reciter", provider=OpenAIProvider(base_url=reciting(TURNS), api_key="none")))

    @agent.tool_plain(sequential=True)
    def read(path: Path, limit: int | None = None) -> str:
        calls.append(["read", {"path": str(path)} | ({"limit": limit} if limit else {})])
        return "a"

    @agent.tool_plain(sequential=True)
    def write(note: Note) -> str:
        calls.append(["write", note.model_dump()])
        return "b"

    result = agent.run_sync("Write the note.", event_stream_handler=handle_events if is_streamed else None)
    assert (calls, result.output) == (CALLS, "It is written.")
