"""What only SGLang's scheduler knows of a request: its admission, its waits, and its tokens if it is not streamed."""

from collections.abc import Iterable
from typing import Any

from .._cache_misses import UncachedReason
from .._loop import Loop
from . import _metadata
from ._engine import Instrument

# Attributes that are added to SGLang's requests.
IS_ADMITTED = "stepwatch_is_admitted"
REPORTED_TOKENS = "stepwatch_reported_tokens"


class RequestWatch:
    def __init__(self, scheduler: Any, loop: Loop) -> None:
        self._scheduler = scheduler
        self._loop = loop
        self._admissions = Instrument("admissions")
        self._cache_misses = Instrument("cache misses")
        self._retracted: list[str] = []

    def attach(self, *, reports_arrivals: bool) -> None:
        scheduler = self._scheduler
        if reports_arrivals:
            arrivals = Instrument("the requests of replicas")
            arrivals.watch(arrivals.find("sglang.srt.managers.req:Req"), "__init__", after=self._created)
        if scheduler.is_generation:
            tokens = Instrument("the tokens of requests that are not streamed")
            # The object has slots. The tokens are reported before they are sent, so that they precede the request's end.
            streamer = tokens.run(lambda: type(scheduler.output_streamer))
            tokens.watch(streamer, "stream_output", before=self._streaming)
        retractions = Instrument("retractions")
        retractions.watch(
            retractions.run(getattr, scheduler, "request_retirer"), "retract", after=self._note_retraction
        )
        grammars = Instrument("waits for grammars")
        manager = grammars.run(getattr, scheduler, "grammar_manager")
        grammars.watch(manager, "process_req_with_grammar", after=self._looked_up_grammar)
        grammars.watch(manager, "get_ready_grammar_requests", after=self._compiled_grammars)
        # The scheduler polls a compiling grammar for some milliseconds in each step.
        grammars.time(manager, "get_ready_grammar_requests", "grammar")

    def admit(self, batch: Any, at: int) -> None:
        self._admissions.run(self._admit, batch, at)

    def processed(self, batch: Any) -> None:
        """The step's result has been applied."""
        self._admissions.run(self._end_prefills, batch)
        # These are reported here and not at scheduling, when an earlier token may still be on its way to the frontend
        # and would seem to end the retraction.
        for key in self._retracted:
            self._loop.preempted(key)
        self._retracted.clear()

    def _created(self, _result: None, request: Any, *_: Any, **__: Any) -> None:
        arrival = _metadata.arrival(request)
        if arrival is not None:
            self._loop.arrived(_metadata.keys(request)[0], **arrival)

    def _admit(self, batch: Any, at: int) -> None:
        for request in batch.reqs[: batch.num_prefill_rows()]:
            # A request is in a prefill again for each further chunk, and after a retraction.
            if hasattr(request, IS_ADMITTED):
                continue
            setattr(request, IS_ADMITTED, True)
            prompt = self._cache_misses.run(self._comparable_prompt, request) or {}
            key = _metadata.keys(request)[0]
            self._loop.admitted(
                key, len(request.origin_input_ids), cached_tokens=request.cached_tokens, at=at, **prompt
            )

    def _end_prefills(self, batch: Any) -> None:
        """A streamed request for one token never decodes, so the loop is told when its prefill ends."""
        if batch.forward_mode.is_extend():
            for request in batch.reqs:
                if request is not batch.chunked_req:
                    self._loop.prefilled(_metadata.keys(request)[0])

    def _comparable_prompt(self, request: Any) -> dict[str, Any] | None:
        """The arguments that let the loop find a cache miss, or None if its answer could be wrong."""
        scheduler = self._scheduler
        if scheduler.tree_cache.disable or request.skip_radix_cache_insert or request.session is not None:
            return None
        # The cache serves none of a prompt that is scored.
        if request.return_logprob and 0 <= request.logprob_start_len < len(request.origin_input_ids) - 1:
            return None
        # Different images or embeddings have the same placeholder tokens.
        embeddings = (request.multimodal_inputs, request.input_embeds, request.positional_embed_overrides)
        if any(embedding is not None for embedding in embeddings):
            return None
        return {
            "token_ids": request.origin_input_ids,
            # The extra key includes the LoRA.
            "cache_salt": (request.cache_salt, request.extra_key),
            "block_size": scheduler.page_size,
            "uncached_reason": self._uncached_reason(request),
        }

    def _uncached_reason(self, request: Any) -> UncachedReason | None:
        """What it means if this request did not find a prefix that an earlier one had."""
        if self._scheduler.is_hybrid_ssm:
            # SGLang sets this if the attention layers had a longer prefix than the recurrent ones could resume from.
            return None if request.mamba_branching_seqlen is None else "no_state"
        # A sliding window's tokens are freed when they leave it, which is no eviction.
        return None if self._scheduler.is_hybrid_swa else "evicted"

    def _streaming(self, _streamer: Any, reqs: Iterable[Any], *_: Any, **__: Any) -> None:
        tokens: list[str] = []
        for request in reqs:
            if request.stream:
                continue
            count = len(request.output_ids) if request.finished_len is None else request.finished_len
            tokens += _metadata.keys(request) * (count - getattr(request, REPORTED_TOKENS, 0))
            setattr(request, REPORTED_TOKENS, count)
        self._loop.tokens(tokens)

    def _note_retraction(self, resumes: bool, req: Any, *_: Any, **__: Any) -> None:
        if resumes:
            self._retracted += _metadata.keys(req)

    def _looked_up_grammar(self, is_compiling: bool, req: Any) -> None:
        if is_compiling:
            for key in _metadata.keys(req):
                self._loop.blocked(key, "grammar")

    def _compiled_grammars(self, requests: Iterable[Any]) -> None:
        for request in requests:
            for key in _metadata.keys(request):
                self._loop.unblocked(key)
