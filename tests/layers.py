#!/usr/bin/env python3
"""Checks that each module imports only from those below it, and that no files import each other in a circle."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Each crate's folders, lowest first. A file belongs to the deepest one that holds it. A file beside lib.rs is as
# high as the highest file that it imports.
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
        "backend",
        "scheduler",
        "analysis",
        "model",
        "backend/cpu",
        "backend/self_test",
        "backend/cuda",
        "backend/check.rs",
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
    # The binary's modules name the library by its own name.
    words = ["crate" if word == "stepwatch" else word for word in tokens(file)]
    for at, word in enumerate(words[:-1]):
        if word in ("crate", "super") and words[at + 1] == "::" and words[at - 1] != "::":
            yield from read_tree(words, at)[0]


def reexports(crate: Path) -> dict[str, RustPath]:
    """Where each name that lib.rs re-exports is defined."""
    words = tokens(crate / "lib.rs")
    trees = (read_tree(words, at + 1)[0] for at, word in enumerate(words) if word == "use")
    return {path[-1]: path for tree in trees for path in tree}


def file_of(place: Path, names: RustPath) -> list[Path]:
    """The innermost file on the path `names` from `place`, if there is one."""
    folders = (place.joinpath(*names[: depth + 1]) for depth in range(len(names)))
    candidates = (file for folder in folders for file in (folder / "mod.rs", folder.with_suffix(".rs")))
    return [file for file in candidates if file.exists()][-1:]


def imports(file: Path, crate: Path, exported: dict[str, RustPath]) -> Iterator[Path]:
    own = file.parent if file.name == "mod.rs" else file.with_suffix("")
    for path in paths_in(file):
        names = [name for name in path if name not in ("crate", "super")]
        place = crate if path[0] == "crate" else own.parents[path.count("super") - 1]
        if place == crate and names[0] == "*":
            yield from (file for name in exported.values() for file in file_of(crate, name))
            continue
        if place == crate and names[0] in exported:
            names = exported[names[0]]
        yield from (found for found in file_of(place, names) if found != file)


def faults(crate: Path, layers: list[str]) -> Iterator[str]:
    def layer(file: Path) -> int:
        if file.parent == crate:
            return max(map(layer, graph.get(file, ())), default=-1)
        return layers.index(max((folder for folder in layers if file.is_relative_to(crate / folder)), key=len))

    files = [file for file in crate.rglob("*.rs") if "tests" not in file.relative_to(crate).with_suffix("").parts]
    exported = reexports(crate)
    graph = {file: set(imports(file, crate, exported)) for file in files if file.name not in ("lib.rs", "testing.rs")}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield "a circle: " + " <- ".join(str(file.relative_to(crate)) for file in error.args[1])
        # The layer of a file beside lib.rs cannot be worked out in a circle.
        return
    for file, imported in graph.items():
        for other in sorted(other for other in imported if layer(other) > layer(file)):
            yield f"{file.relative_to(crate)} imports {other.relative_to(crate)}, which is above it"


if __name__ == "__main__":
    found = [f"{crate}: {fault}" for crate, layers in LAYERS.items() for fault in faults(ROOT / crate, layers)]
    sys.exit("\n".join(found) or None)
