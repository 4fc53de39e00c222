"""What the host process provides: its environment variables, and its log for warnings that cannot flood it."""

import hmac
import logging
import os
import re
from typing import NamedTuple

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\[\]\s]+)\]|(?P<host>[^\[\]\s:/]+)):(?P<port>[0-9]{1,5})")

MAX_WARNINGS = 100

_logger = logging.getLogger("stepwatch")
_warned_topics: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Logs the first message on a topic. By default a message is its own topic."""
    topic = topic or message
    if topic in _warned_topics or len(_warned_topics) >= MAX_WARNINGS:
        return
    _warned_topics.add(topic)
    _logger.warning("stepwatch: %s", message)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def variable(name: str) -> str | None:
    """None if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def address() -> Address | None:
    text = variable("STEPWATCH_ADDR")
    if text is None:
        return None
    match = _ADDRESS.fullmatch(text)
    if match is None or not 0 < int(match["port"]) < 65536:
        warn_once(f"STEPWATCH_ADDR is {text!r}, not HOST:PORT or [IPV6]:PORT, so nothing is reported")
        return None
    return Address(match["ipv6"] or match["host"], int(match["port"]))


def report_key() -> str | None:
    """What is sent in place of the watcher's API key. The connection is not encrypted, and this opens no route."""
    api_key = variable("STEPWATCH_API_KEY")
    return hmac.new(os.fsencode(api_key), b"stepwatch report", "sha256").hexdigest() if api_key else None
