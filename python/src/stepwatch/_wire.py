"""Lines of the report protocol. One bad line ends a connection, so values are held to its limits here."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ._environment import warn_once
from ._stalls import Stall

VERSION = 1
MAX_LINE_BYTES = 1 << 20
MAX_NAME_BYTES = 256
MAX_SPANS = 2048
MAX_HEADER_CHARACTERS = 1024
MAX_SETTINGS = 32
# The settings may take half of a hello's 4 KiB.
MAX_SETTINGS_BYTES = 2048
HOUR_NS = 3600 * 10**9

Fields = dict[str, Any]
Message = tuple[str, Fields]

_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode(message: Message) -> bytes:
    """Leaves out fields that are None. Raises if a value cannot be made to fit."""
    kind, fields = message
    checked = {key: _CHECKS[key](value) for key, value in fields.items() if value is not None}
    line = _to_json({kind: checked}).encode() + b"\n"
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"a line of {len(line)} bytes is too long")
    return line


def encode_stall(stall: Stall) -> bytes:
    """The values are this package's own, so only their length needs a limit."""
    fields = {"kind": stall.kind, "at": stall.at, "ns": min(stall.ns, HOUR_NS)}
    if stall.window_ns is not None:
        fields["window_ns"] = min(stall.window_ns, HOUR_NS)
    return _to_json({"stall": fields}).encode() + b"\n"


def _name(value: object) -> str:
    text = str(value)
    if text.isascii() and len(text) <= MAX_NAME_BYTES:
        return text
    encoded = text.encode(errors="backslashreplace")
    # A digest keeps long keys distinct, where cutting them short would not.
    return encoded.decode() if len(encoded) <= MAX_NAME_BYTES else hashlib.sha256(encoded).hexdigest()


def _names(values: Sequence[Any]) -> Sequence[str]:
    # A batch's keys are nearly always fit as they are, which is far quicker to check all at once.
    with suppress(TypeError):
        if "".join(values).isascii() and max(map(len, values), default=0) <= MAX_NAME_BYTES:
            return values
    return [_name(value) for value in values]


def _up_to(limit: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        number = int(value)
        if not 0 <= number <= limit:
            raise ValueError(f"{number} is not from 0 to {limit}")
        return number

    return check


def _one_of(*names: str, otherwise: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value in names:
            return names[names.index(value)]
        warn_once(f"{value!r} is not one of {', '.join(names)}; it is reported as {otherwise}", topic=names[0])
        return otherwise

    return check


def _header(value: object) -> str:
    """A client's text. The watcher ignores one that is malformed, and keeps less than this of any."""
    return str(value)[:MAX_HEADER_CHARACTERS].encode(errors="replace").decode()


def _settings(settings: Mapping[object, object]) -> dict[str, str]:
    kept: dict[str, str] = {}
    for flag, value in settings.items():
        if value is None:
            continue
        more = kept | {_name(flag): _name(str(value).lower() if isinstance(value, bool) else value)}
        if len(more) <= MAX_SETTINGS and len(_to_json(more)) <= MAX_SETTINGS_BYTES:
            kept = more
        else:
            warn_once(f"settings beyond {MAX_SETTINGS}, or {MAX_SETTINGS_BYTES} bytes, are left out")
    return kept


def _blocked_part(value: object) -> object:
    if value not in ("grammar", "kv_transfer"):
        raise ValueError(f"a request waits for grammar or kv_transfer, not for {value!r}")
    return value


def _ratio(value: Any) -> float:
    return min(max(float(value), 0.0), 1.0)


def _graph(value: object) -> object:
    if value not in ("full", "piecewise", "eager"):
        raise ValueError(f"a step's graph is full, piecewise or eager, not {value!r}")
    return value


def _drafts(rows: Sequence[tuple[object, Any, Any]]) -> list[tuple[str, int, int]]:
    return [(_name(request), _count(drafted), _count(accepted)) for request, drafted, accepted in rows]


def _nested(fields: Fields) -> Fields:
    return {key: _CHECKS[key](value) for key, value in fields.items() if value is not None}


_COUNTS = ["version", "rank", "ranks", "rows", "tokens", "decode_rows", "running", "collectives", "replica"]
_TOKEN_COUNTS = ["prompt_tokens", "cached_tokens", "draft_tokens"]
_LARGE = ["step", "now", "at", "submitted", "started", "dropped", "decode_context", "prompt_context", "blocked_ns"]
_DURATIONS = ["wall_ns", "prep_ns", "round_trip_ns", "sample_ns", "ns"]
_NAMES = ["role", "instance", "engine", "model", "device", "clock", "activity", "request", "id", "response_id"]

_count = _up_to(2**32 - 1)
_reason = _one_of("queued_batch", "queued_memory", "queued_prompts", "queued", otherwise="queued")

_CHECKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_COUNTS + _TOKEN_COUNTS, _count),
    **dict.fromkeys([*_LARGE, "round"], _up_to(2**63 - 1)),
    **dict.fromkeys(_DURATIONS, _up_to(HOUR_NS)),
    **dict.fromkeys(_NAMES, _name),
    **dict.fromkeys(["prefill", "decode", "requests"], _names),
    **dict.fromkeys(["done", "prep_hidden"], bool),
    **dict.fromkeys(["tier", "traceparent", "tracestate"], _header),
    **dict.fromkeys(["software", "software_version", "run"], _name),
    "settings": _settings,
    "key": str,
    "spans": list,
    "frames": list,
    "holds_gil": bool,
    "cache": dict,
    "part": _blocked_part,
    "position": _nested,
    "lockstep": _nested,
    "sampled": dict,
    "graph": _graph,
    "drafts": _drafts,
    "kv_usage": _ratio,
    # In a step report `waiting` is the reason for queueing, and in a load report it is the queue's length.
    "waiting": lambda value: _reason(value) if isinstance(value, str) else _count(value),
    "kind": _one_of("decode", "prefill", "mixed", otherwise="mixed"),
    "outcome": _one_of("stop", "length", "cancelled", "rejected", "invalid", "error", otherwise="error"),
}
