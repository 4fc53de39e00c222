#!/usr/bin/env python3
"""Checks that each module imports only from those below it, and that no files import each other in a circle."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Each crate's modules, lowest first. Files beside lib.rs are helpers that any of them may use.
LAYERS = {
    "timing/src": ["measure", "metrics", "requests", "steps", "events", "remote", "explain", "export", "monitor", "watch"],
    "src": [
        "backend",
        "model",
        "device",
        "scheduler",
        "engine",
        "conformance",
        "hub",
        "text",
        "server",
        "cli",
    ],
}


def imports(file: Path, crate: Path) -> Iterator[Path]:
    """The files that `file` names in its paths, outside its tests and comments."""
    code = re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)]\n.*mod tests \{", file.read_text())[0])
    own = file.parent if file.name == "mod.rs" else file.with_suffix("")
    for start, path in re.findall(r"\b(crate::|(?:super::)+)([a-z_0-9:]+)", code):
        place = crate if start == "crate::" else own.parents[start.count("super") - 1]
        found = None
        for name in filter(None, path.split("::")):
            place /= name
            found = next((known for known in (place.with_suffix(".rs"), place / "mod.rs") if known.exists()), found)
        if found and found != file:
            yield found


def faults(crate: Path, layers: list[str]) -> Iterator[str]:
    def layer(file: Path) -> int | None:
        top = file.relative_to(crate).parts[0]
        return None if top.endswith(".rs") else layers.index(top)

    files = [file for file in crate.rglob("*.rs") if "tests" not in file.relative_to(crate).with_suffix("").parts]
    graph = {file: set(imports(file, crate)) for file in files if file.name not in ("lib.rs", "testing.rs")}
    for file, imported in graph.items():
        for other in imported:
            own, others = layer(file), layer(other)
            if own is not None and others is not None and others > own:
                yield f"{file.relative_to(ROOT)} imports {other.relative_to(ROOT)}, which is above it"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield "a circle: " + " <- ".join(str(file.relative_to(ROOT)) for file in error.args[1])


if __name__ == "__main__":
    found = [fault for crate, layers in LAYERS.items() for fault in faults(ROOT / crate, layers)]
    sys.exit("\n".join(found) or None)
