"""Admissions to vLLM's batch, with what its prefix cache had of each prompt."""

from typing import Any

from .._cache_misses import MIN_LOST_TOKENS, UncachedReason
from .._loop import Loop
from ._engine import Instrument


class AdmissionWatch:
    def __init__(self, scheduler: Any, loop: Loop) -> None:
        self._scheduler = scheduler
        self._loop = loop
        self._cache_misses = Instrument("cache misses")
        self._in_prefill: dict[str, Any] = {}

    def scheduled(self, output: Any, at: int) -> None:
        for new in output.scheduled_new_reqs:
            request = self._scheduler.requests[new.req_id]
            cached_tokens = min(new.num_computed_tokens, request.num_prompt_tokens)
            stats = getattr(request, "prefill_stats", None)
            if stats is not None and stats.num_external_cached_tokens:
                # Tokens that came by transfer were neither in the cache nor computed again.
                cached_tokens = min(stats.num_local_cached_tokens, cached_tokens)
                prompt = None
            else:
                prompt = self._cache_misses.run(self._comparable_prompt, request)
            if prompt:
                self._in_prefill[new.req_id] = request
            self._loop.admitted(
                new.req_id, request.num_prompt_tokens, cached_tokens=cached_tokens, at=at, **prompt or {}
            )

    def applied(self) -> None:
        """The loop sees no tokens, and a request for one token never decodes, so it is told when a prefill ends."""
        if not self._in_prefill:
            return
        for key, request in list(self._in_prefill.items()):
            if request.num_output_tokens or request.is_finished():
                self._loop.prefilled(key, completely=bool(request.num_output_tokens))
                del self._in_prefill[key]

    def _comparable_prompt(self, request: Any) -> dict[str, Any] | None:
        """The arguments that let the loop find a cache miss, or None if its answer could be wrong."""
        if not self._scheduler.kv_cache_manager.enable_caching or request.num_preemptions or _skips_cache(request):
            return None
        # Different images or embeddings have the same placeholder tokens.
        if request.mm_features or request.prompt_embeds is not None:
            return None
        lora = request.lora_request
        return {
            "token_ids": request.prompt_token_ids,
            "cache_salt": (request.cache_salt, lora and (lora.lora_name, lora.lora_path)),
            "block_size": self._scheduler.block_size,
            "uncached_reason": self._uncached_reason(request),
        }

    def _uncached_reason(self, request: Any) -> UncachedReason | None:
        """What it means if this request did not find a prefix that an earlier one had."""
        scheduler = self._scheduler
        # vLLM sets this if one group of layers had a longer prefix than all of them could resume from.
        if request.shared_prefix_boundary:
            return "no_state" if scheduler.has_mamba_layers else None
        # A drafter can cost a hit its last block, and one large block would look like an eviction.
        if scheduler.vllm_config.speculative_config is not None and scheduler.block_size >= MIN_LOST_TOKENS:
            return None
        if not scheduler.has_mamba_layers:
            return "evicted"
        # Without attention layers to compare with, a state that was never kept looks like one that was evicted.
        has_attention = getattr(scheduler.kv_cache_manager.coordinator, "full_attention_group_id", None) is not None
        return "evicted" if has_attention and scheduler.connector is None else None


def _skips_cache(request: Any) -> bool:
    if hasattr(request, "prefix_cache_hit_limit"):
        return request.prefix_cache_hit_limit is not None
    return bool(request.skip_reading_prefix_cache)
