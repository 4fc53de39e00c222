#!/usr/bin/env python3
"""Checks that each module imports only from those below it, and that no files import each other in a circle."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Each crate's folders, lowest first. A file belongs to the deepest one that holds it. Files beside lib.rs are
# helpers that any of them may use.
LAYERS = {
    "timing/src": [
        "measure",
        "metrics",
        "requests",
        "steps",
        "events",
        "remote",
        "explain",
        "export",
        "monitor",
        "watch",
    ],
    "src": [
        "server/http",
        "server/operations",
        "analysis",
        "backend",
        "model",
        "backend/cpu",
        "backend/self_test",
        "backend/cuda",
        "backend/check.rs",
        "scheduler",
        "engine",
        "conformance",
        "hub",
        "text",
        "server",
        "server/completion",
        "server/openai",
        "server/mod.rs",
        "bench",
        "cli",
    ],
}

# The names in one path, such as ["crate", "engine", "Engine"].
RustPath = list[str]


def tokens(file: Path) -> list[str]:
    """The words and punctuation of `file`, outside its comments and its module of tests."""
    code = re.split(r"#\[cfg\(test\)]\n.*mod tests \{", file.read_text())[0]
    return re.findall(r"\w+|::|\S", re.sub(r"//.*", "", code))


def read_tree(words: list[str], at: int) -> tuple[list[RustPath], int]:
    """The paths of the tree that starts at `words[at]`, such as `a::{b, c::d}`, and where it ends."""
    if words[at] == "{":
        paths = []
        at += 1
        while words[at] != "}":
            branch, at = read_tree(words, at)
            paths += branch
            while words[at] not in ",}":
                at += 1
            at += words[at] == ","
        return paths, at + 1
    if words[at + 1 : at + 2] != ["::"]:
        return [[words[at]]], at + 1
    rests, end = read_tree(words, at + 2)
    return [[words[at], *rest] for rest in rests], end


def paths_in(file: Path) -> Iterator[RustPath]:
    """Every path that starts with `crate` or `super`, in a `use` or anywhere else."""
    words = tokens(file)
    for at, word in enumerate(words[:-1]):
        if word in ("crate", "super") and words[at + 1] == "::" and words[at - 1] != "::":
            yield from read_tree(words, at)[0]


def reexports(crate: Path) -> dict[str, RustPath]:
    """Where each name that lib.rs re-exports is defined."""
    words = tokens(crate / "lib.rs")
    trees = (read_tree(words, at + 1)[0] for at, word in enumerate(words) if word == "use")
    return {path[-1]: path for tree in trees for path in tree}


def imports(file: Path, crate: Path, exported: dict[str, RustPath]) -> Iterator[Path]:
    own = file.parent if file.name == "mod.rs" else file.with_suffix("")
    for path in paths_in(file):
        names = [name for name in path if name not in ("crate", "super")]
        place = crate if path[0] == "crate" else own.parents[path.count("super") - 1]
        if place == crate and names[0] in exported:
            names = exported[names[0]]
        found = None
        for name in names:
            place /= name
            found = next((known for known in (place.with_suffix(".rs"), place / "mod.rs") if known.exists()), found)
        if found and found != file:
            yield found


def faults(crate: Path, layers: list[str]) -> Iterator[str]:
    def layer(file: Path) -> int | None:
        if file.parent == crate:
            return None
        return layers.index(max((folder for folder in layers if file.is_relative_to(crate / folder)), key=len))

    files = [file for file in crate.rglob("*.rs") if "tests" not in file.relative_to(crate).with_suffix("").parts]
    exported = reexports(crate)
    graph = {file: set(imports(file, crate, exported)) for file in files if file.name not in ("lib.rs", "testing.rs")}
    for file, imported in graph.items():
        for other in imported:
            own, others = layer(file), layer(other)
            if own is not None and others is not None and others > own:
                yield f"{file.relative_to(crate)} imports {other.relative_to(crate)}, which is above it"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield "a circle: " + " <- ".join(str(file.relative_to(crate)) for file in error.args[1])


if __name__ == "__main__":
    found = [f"{crate}: {fault}" for crate, layers in LAYERS.items() for fault in faults(ROOT / crate, layers)]
    sys.exit("\n".join(found) or None)
