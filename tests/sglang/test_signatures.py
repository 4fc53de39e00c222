"""Fails when a release of SGLang changes a function that the plugin wraps, even one that only a GPU would call.

Read what changed, and adapt the plugin before you change this table. The source is parsed, since importing it is slow.
"""

import ast
import re
from importlib.metadata import distribution
from pathlib import Path

import pytest
import stepwatch.sglang
from stepwatch.sglang import _ranks

SOURCE = Path(str(distribution("sglang").locate_file("sglang/srt")))
# Each line has a file, a function in it, and its parameters.
SIGNATURES = [line.split() for line in (Path(__file__).parent / "signatures.txt").read_text().splitlines()]


def parameters(path: str, name: str) -> list[str]:
    node: ast.AST = ast.parse((SOURCE / path).read_text())
    for part in name.split("."):
        node = next(child for child in ast.iter_child_nodes(node) if getattr(child, "name", None) == part)
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    arguments = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
    # A hook that runs after a coroutine function would run before its body.
    return ["async"] * isinstance(node, ast.AsyncFunctionDef) + [argument.arg for argument in arguments]


@pytest.mark.parametrize("signature", SIGNATURES, ids=lambda signature: signature[1])
def test_a_wrapped_function_is_as_it_was(signature: list[str]) -> None:
    path, name, *expected = signature
    assert parameters(path, name) == expected


def test_the_table_has_every_function_that_the_plugin_wraps() -> None:
    plugin = "".join(path.read_text() for path in Path(stepwatch.sglang.__file__).parent.glob("*.py"))
    named = re.findall(r'\.(?:watch\w*|time)\(.*?, "(\w+)"(?:, (?:before|after|"grammar")|\)\n)', plugin)
    wrapped = {*named, *_ranks.COLLECTIVES, *_ranks.DRAFTER_METHODS, _ranks.NGRAM_METHOD}
    assert "run_batch" in wrapped
    # This one is FlashInfer's, and its hooks read no argument.
    assert wrapped - {name.split(".")[-1] for _, name, *_ in SIGNATURES} == {"allreduce_fusion"}
