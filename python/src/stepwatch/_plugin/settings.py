"""An engine's settings, by the names of its flags."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import reduce

from .._environment import variable

# Some flags also take a path or a class, and those are never sent.
_PLAIN_VALUE = re.compile(r"[\w.,+-]{1,64}")


def read_settings(config: object, flags: Mapping[str, str]) -> dict[str, str]:
    """`flags` gives each flag's dotted path in `config`. One that is unset, or that this release lacks, is left out."""
    values: dict[str, object] = {"OMP_NUM_THREADS": variable("OMP_NUM_THREADS")}
    for flag, path in flags.items():
        values[flag] = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), config)
    texts = {flag: _text(value) for flag, value in values.items() if value is not None}
    return {flag: text for flag, text in texts.items() if _PLAIN_VALUE.fullmatch(text)}


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value.name if isinstance(value, Enum) else str(value).removeprefix("torch.")
