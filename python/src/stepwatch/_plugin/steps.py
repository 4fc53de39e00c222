"""What a scheduler reports of each step: its shape, and the load."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._loop import Loop

# A load that has not changed is reported again after this many steps, for a watcher that has restarted.
LOAD_STEPS = 16

# A request's key, whether it is in prefill, its tokens in this step without drafts, and its context before them.
Row = tuple[str, bool, int, int]


def step_shape(rows: Iterable[Row]) -> dict[str, Any]:
    """Keyword arguments for `Loop.begin`."""
    prefill = []
    decode = []
    prompt_context = 0
    decode_context = 0
    for key, is_prefill, tokens, context in rows:
        if is_prefill:
            prefill.append(key)
            prompt_context += tokens * context + tokens * (tokens - 1) // 2
        else:
            decode.append(key)
            decode_context += context
    shape = decode_shape(decode, decode_context)
    if prefill:
        shape.update(kind="mixed" if decode else "prefill", prefill=prefill, prompt_context=prompt_context)
    return shape


def decode_shape(keys: Sequence[str], context: int) -> dict[str, Any]:
    """The same for a step that only decodes, with no work for each row. `context` is the sum over the rows."""
    return {"kind": "decode", "decode": keys, "decode_rows": len(keys), "decode_context": context, "prompt_context": 0}


class LoadReporter:
    """Most steps leave the numbers of requests as they were, and then the load is not reported."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._counts: tuple[int, int] | None = None
        self._due_at_step = 0

    def is_due(self, step: int, running: int, waiting: int) -> bool:
        """Ask this first, and find the KV cache's usage only if it holds."""
        return (running, waiting) != self._counts or step >= self._due_at_step

    def report(self, step: int, running: int, waiting: int, kv_usage: float | None) -> None:
        self._loop.load(running, waiting, kv_usage)
        self._counts = (running, waiting)
        self._due_at_step = step + LOAD_STEPS
