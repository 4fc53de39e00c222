"""Fingerprints of the latest prompts, and how much of a new prompt they share. No token is kept."""

import hashlib
import os
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

MAX_TOKENS = 4 << 20
MAX_AGE_SECONDS = 30 * 60
BLOCK_TOKENS = 32
PROMPTS_PER_BLOCK = 4
LOOKUP_PLACES = 8
MAX_SAMPLED_BLOCKS = 64
# The index is many dictionaries, since one that grew to its whole size would hold the GIL for milliseconds.
INDEX_SHARDS = 128
SLICE_TOKENS = 2048
# A slice is hashed with this many tokens before it, which is more than any byte depends on.
OVERLAP_TOKENS = 16


class Fingerprint(NamedTuple):
    """`hashes` has a byte for each token, which is a keyed hash of that token and the seven before it."""

    scope: int
    hashes: bytes


class Overlap(NamedTuple):
    """`prefix` tokens start an earlier prompt too. About `moved` of the uncached tokens after them occur in one."""

    prefix: int
    moved: int


class PromptHistory:
    """Only the sender's thread uses it. It calls `share_gil` between short pieces of work."""

    def __init__(self, share_gil: Callable[[], None]) -> None:
        self._share_gil = share_gil
        self._secret = os.urandom(32)
        self._prompts: OrderedDict[int, tuple[float, Fingerprint]] = OrderedDict()
        # From a block's hash to the serial numbers of the last prompts that had it.
        self._index: list[dict[int, tuple[int, ...]]] = [{} for _ in range(INDEX_SHARDS)]
        self._next_serial = 0
        self._tokens = 0

    def fingerprint(self, token_ids: Sequence[int], cache_salt: object) -> Fingerprint:
        digest = hashlib.blake2b(ascii(cache_salt).encode(), key=self._secret, digest_size=40).digest()
        key = int.from_bytes(digest[:32], "little")
        slices = []
        for start in range(0, len(token_ids), SLICE_TOKENS):
            overlap = min(start, OVERLAP_TOKENS)
            packed = array("i", token_ids[start - overlap : start + SLICE_TOKENS]).tobytes()
            # Each 32-bit limb of the product mixes eight tokens with the key's eight limbs. Its top byte is kept.
            product = (int.from_bytes(packed, "little") * key).to_bytes(len(packed) + 32, "little")
            slices.append(product[4 * overlap + 3 : len(packed) : 4])
            self._share_gil()
        return Fingerprint(int.from_bytes(digest[32:], "little"), b"".join(slices))

    def add(self, prompt: Fingerprint) -> None:
        serial = self._next_serial
        self._next_serial += 1
        self._prompts[serial] = (time.monotonic(), prompt)
        self._tokens += len(prompt.hashes)
        for shard, block in self._aligned_blocks(prompt):
            serials = shard.get(block, ())
            if serial not in serials:
                shard[block] = (*serials[1 - PROMPTS_PER_BLOCK :], serial)
        self.expire()

    def expire(self) -> None:
        while self._prompts:
            serial, (added_at, prompt) = next(iter(self._prompts.items()))
            if self._tokens <= MAX_TOKENS and time.monotonic() - added_at <= MAX_AGE_SECONDS:
                return
            del self._prompts[serial]
            self._tokens -= len(prompt.hashes)
            for shard, block in self._aligned_blocks(prompt):
                # The oldest prompt comes first wherever it is still listed.
                serials = shard.get(block, ())
                if serials == (serial,):
                    del shard[block]
                elif serials[:1] == (serial,):
                    shard[block] = serials[1:]

    def overlap(self, prompt: Fingerprint, cached_tokens: int) -> Overlap:
        candidates = self._candidates(prompt, cached_tokens)
        if not candidates:
            return Overlap(0, 0)
        prefix = max(self._common_prefix(prompt.hashes, candidate) for candidate in candidates)
        return Overlap(prefix, self._shared_tokens(prompt.hashes[max(prefix, cached_tokens) :], candidates[0]))

    def _aligned_blocks(self, prompt: Fingerprint) -> Iterator[tuple[dict[int, tuple[int, ...]], int]]:
        for start in range(0, len(prompt.hashes) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            if start % SLICE_TOKENS == 0:
                self._share_gil()
            block = hash(prompt.hashes[start : start + BLOCK_TOKENS]) ^ prompt.scope
            yield self._index[block % INDEX_SHARDS], block

    def _candidates(self, prompt: Fingerprint, cached_tokens: int) -> list[bytes]:
        """The earlier prompts that share a block with this one. The first shares most of its uncached part."""
        span = max(len(prompt.hashes) - cached_tokens - 2 * BLOCK_TOKENS, 0)
        places = {cached_tokens + span * number // (LOOKUP_PLACES - 1) for number in range(LOOKUP_PLACES)}
        matches = Counter(dict.fromkeys(self._prompts_at(prompt, 0), 0))
        for place in places:
            matches.update(self._prompts_at(prompt, place))
        serials = sorted(matches, key=lambda serial: (matches[serial], serial), reverse=True)
        return [self._prompts[serial][1].hashes for serial in serials]

    def _prompts_at(self, prompt: Fingerprint, place: int) -> set[int]:
        """Text that has moved is no longer aligned, so every offset within a block is tried."""
        self._share_gil()
        serials: set[int] = set()
        for start in range(place, place + BLOCK_TOKENS):
            block = hash(prompt.hashes[start : start + BLOCK_TOKENS]) ^ prompt.scope
            serials.update(self._index[block % INDEX_SHARDS].get(block, ()))
        return serials

    def _common_prefix(self, hashes: bytes, other: bytes) -> int:
        self._share_gil()
        low = 0
        high = min(len(hashes), len(other))
        while low < high:
            middle = (low + high + 1) // 2
            if other.startswith(hashes[low:middle], low):
                low = middle
            else:
                high = middle - 1
        return low

    def _shared_tokens(self, hashes: bytes, other: bytes) -> int:
        samples = min(len(hashes) // BLOCK_TOKENS, MAX_SAMPLED_BLOCKS)
        found = 0
        for number in range(samples):
            self._share_gil()
            # Each block ends its share of the text, since the hashes just after a change never match.
            end = len(hashes) * (number + 1) // samples
            found += hashes[end - BLOCK_TOKENS : end] in other
        return len(hashes) * found // samples if samples else 0
