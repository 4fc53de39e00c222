"""Says whether an admitted prompt missed the prefix cache, and why."""

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ._environment import warn_once
from ._prompts import Fingerprint, Overlap, PromptHistory
from ._sender import Sender
from ._wire import Fields, Message

UncachedReason = Literal["evicted", "no_state"]

MIN_LOST_TOKENS = 64
MAX_PROMPTS_IN_PREFILL = 1024
# For the bound on the sender's queue, this many token ids weigh as much as one mark.
TOKENS_PER_VALUE = 64


@dataclass(slots=True)
class _Prompt:
    token_ids: Sequence[int]
    cache_salt: object
    block_size: int
    uncached_reason: UncachedReason | None
    fingerprint: Fingerprint | None = None


class CacheMisses:
    """The engine's threads only copy the token ids. The sender's thread hashes and compares them, in order."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._history = PromptHistory(lambda: sender.pacer.share_gil())
        self._in_prefill: dict[object, _Prompt] = {}

    def report_admission(
        self,
        fields: Fields,
        token_ids: Sequence[int],
        cache_salt: object,
        block_size: int,
        uncached_reason: UncachedReason | None,
    ) -> None:
        prompt = _Prompt(copy.copy(token_ids), cache_salt, block_size, uncached_reason)
        if len(self._in_prefill) >= MAX_PROMPTS_IN_PREFILL:
            # Another thread may change the dictionary meanwhile.
            with suppress(RuntimeError, StopIteration):
                self._in_prefill.pop(next(iter(self._in_prefill)), None)
        self._in_prefill[fields["request"]] = prompt
        self._sender.put(partial(self._admission, fields, prompt), len(token_ids) // TOKENS_PER_VALUE)

    def prefilled(self, requests: Collection[object]) -> None:
        """Only from now on could a later prompt have found these requests' prompts in the cache."""
        if not self._in_prefill:
            return
        for request in requests:
            if request in self._in_prefill and (prompt := self._in_prefill.pop(request, None)):
                self._sender.put(partial(self._remember, prompt))

    def forget(self, request: object) -> None:
        self._in_prefill.pop(request, None)

    def expire(self) -> None:
        self._history.expire()

    def _admission(self, fields: Fields, prompt: _Prompt) -> Message:
        try:
            if self._sender.pacer.has_time():
                fields["cache"] = self._find_miss(prompt, fields["cached_tokens"])
        except (TypeError, ValueError, ArithmeticError) as error:
            warn_once(f"a prompt was not compared with earlier ones: {error}", topic="token_ids")
        finally:
            prompt.token_ids = ()
            prompt.cache_salt = None
        return "admitted", fields

    def _find_miss(self, prompt: _Prompt, cached_tokens: int | None) -> Fields | None:
        length = len(prompt.token_ids)
        if length < MIN_LOST_TOKENS:
            return None
        prompt.fingerprint = self._history.fingerprint(prompt.token_ids, prompt.cache_salt)
        if cached_tokens is None or length - cached_tokens < MIN_LOST_TOKENS:
            return None
        overlap = self._history.overlap(prompt.fingerprint, int(cached_tokens))
        return _verdict(overlap, length, int(cached_tokens), int(prompt.block_size), prompt.uncached_reason)

    def _remember(self, prompt: _Prompt) -> None:
        if prompt.fingerprint is not None and self._sender.pacer.has_time():
            self._history.add(prompt.fingerprint)


def _verdict(
    overlap: Overlap, length: int, cached_tokens: int, block_size: int, uncached_reason: UncachedReason | None
) -> Fields | None:
    # A cache holds whole blocks, and the last token is always computed, for its logits.
    reusable = min(overlap.prefix, length - 1) // block_size * block_size
    evicted = max(reusable - cached_tokens, 0)
    lost = evicted + overlap.moved
    if lost < MIN_LOST_TOKENS or 2 * lost < length - cached_tokens:
        return None
    if overlap.moved > evicted:
        return {"reason": "changed", "at_token": max(overlap.prefix, cached_tokens), "lost_tokens": lost}
    if uncached_reason is None:
        return None
    return {"reason": uncached_reason, "at_token": cached_tokens, "lost_tokens": lost}
