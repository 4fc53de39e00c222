import random
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import pytest
from fake_watcher import FakeWatcher
from stepwatch import Loop, _pacer, _prompts
from stepwatch._prompts import Overlap, PromptHistory


def text(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(150_000), k=length)


class Engine:
    def __init__(self, watcher: FakeWatcher) -> None:
        self.watcher = watcher
        self.loop = Loop(ranks=0)
        self._admitted = 0

    def admit(self, tokens: Sequence[int], cached: int = 0, **options: Any) -> Any:
        """Returns the admission's `cache`."""
        self._admitted += 1
        self.loop.admitted(
            self._admitted, len(tokens), cached_tokens=cached, token_ids=tokens, block_size=16, **options
        )
        return self.watcher.wait_for("admitted", self._admitted)[-1].get("cache")

    def serve(self, tokens: Sequence[int], cached: int = 0, **options: Any) -> Any:
        miss = self.admit(tokens, cached, **options)
        self.loop.tokens([self._admitted])
        return miss


@pytest.fixture
def engine(watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch) -> Iterator[Engine]:
    # With a random key, the first token of a change has its old hash one time in 256.
    monkeypatch.setattr(_prompts, "os", type("os", (), {"urandom": bytes}))
    monkeypatch.setattr(_pacer, "MAX_OPTIONAL_WORK_NS", 10**12)
    started = Engine(watcher)
    yield started
    started.loop.close()


@pytest.mark.parametrize(("at", "removed", "inserted"), [(0, 0, 5), (21, 3, 3), (100, 7, 0), (2050, 1, 2)])
def test_a_change_is_found_at_its_token(engine: Engine, at: int, removed: int, inserted: int) -> None:
    prompt = text(1, 6000)
    assert engine.serve(prompt) is None
    miss = engine.serve(array("i", prompt[:at] + text(2, inserted) + prompt[at + removed :]), at // 16 * 16)
    assert (miss["reason"], miss["at_token"]) == ("changed", at)
    assert miss["lost_tokens"] == pytest.approx(6000 - at, rel=0.03)


@pytest.mark.parametrize("reason", ["evicted", "no_state", None])
def test_an_unchanged_prefix_that_was_not_cached_has_the_engines_reason(engine: Engine, reason: str | None) -> None:
    engine.serve(text(1, 1000))
    miss = engine.serve(text(1, 1000) + text(2, 50), 160, uncached_reason=reason)
    assert miss == (reason and {"reason": reason, "at_token": 160, "lost_tokens": 992 - 160})


def test_a_conversation_is_found_among_many_with_its_system_prompt(engine: Engine) -> None:
    system = text(0, 512)
    for seed in range(1, 9):
        assert engine.serve(system + text(seed, 700), 0 if seed == 1 else 512) is None
    miss = engine.serve(system + text(1, 700) + text(9, 100), 512)
    assert miss == {"reason": "evicted", "at_token": 512, "lost_tokens": 688}


def test_hits_new_text_and_other_salts_are_no_miss(engine: Engine) -> None:
    prompt = text(1, 1024)
    engine.serve(prompt)
    assert engine.serve(prompt, 1008) is None
    assert engine.serve(prompt + text(2, 3000), 1024) is None
    assert engine.serve(prompt[:200] + text(3, 2000)) is None
    assert engine.serve(prompt, cache_salt="another") is None
    engine.serve([0] * 500, cache_salt="one")
    assert engine.serve([0] * 500, cache_salt="two") is None


def test_a_prompt_counts_only_once_its_prefill_is_over(engine: Engine) -> None:
    prompt = text(1, 500)
    engine.admit(prompt)
    assert engine.admit(prompt) is None
    engine.loop.ended(1, "cancelled")
    assert engine.admit(prompt) is None
    engine.loop.begin(0, decode=[2])
    assert engine.admit(prompt)["reason"] == "evicted"


def test_ids_that_are_not_numbers_lose_only_the_verdict(engine: Engine, caplog: pytest.LogCaptureFixture) -> None:
    wrong: Any = ["a"] * 100
    assert engine.serve(wrong) is None
    assert "was not compared" in caplog.text


def test_the_history_is_bounded_in_tokens_and_in_age(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_prompts, "MAX_TOKENS", 2500)
    history = PromptHistory(lambda: None)
    prompts = [history.fingerprint(text(seed, 1000), None) for seed in range(3)]
    for prompt in prompts:
        history.add(prompt)
    assert [history.overlap(prompt, 0) for prompt in prompts] == [Overlap(0, 0), Overlap(1000, 0), Overlap(1000, 0)]
    monkeypatch.setattr(_prompts, "MAX_AGE_SECONDS", 0)
    history.expire()
    assert not any(history._index)
