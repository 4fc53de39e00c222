"""Warnings that cannot flood an engine's log."""

import logging

MOST_WARNINGS = 100

_logger = logging.getLogger("stepwatch")
_said: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Logs the first message on a topic. By default a message is its own topic."""
    topic = topic or message
    if topic in _said or len(_said) >= MOST_WARNINGS:
        return
    _said.add(topic)
    _logger.warning("stepwatch: %s", message)
