#!/usr/bin/env python3
"""Checks the Markdown files: every relative link and anchor resolves, and every Python snippet compiles.

A page of the manual that any other file names must exist too. The Rust snippets are doctests, so this only checks
that no page which has one is left out of them.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CODE_BLOCK = re.compile(r"^```(\w*).*?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def git(*arguments: str) -> list[str]:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).splitlines()


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link: str, source: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def doctested_pages() -> set[Path]:
    lines = git("grep", "--only-matching", r'doc = include_str!("[^"]*', "--", "*.rs")
    return {(ROOT / line.split(":")[0]).parent.joinpath(line.split('"')[1]).resolve() for line in lines}


def faults_in_page(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in link and not resolves(link, page):
            yield f"the link to {link} is broken"
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "rust" and page not in doctested_pages():
            yield "it has a Rust snippet, but no doctest includes the page"
        if language == "python":
            try:
                compile(code, "the snippet", "exec")
            except SyntaxError as error:
                yield f"a Python snippet does not compile: {error}"


def faults() -> Iterator[str]:
    for name in git("ls-files", "*.md"):
        yield from (f"{name}: {fault}" for fault in faults_in_page(ROOT / name))
    # The release's check names the release's pages.
    mentions = git("grep", "--only-matching", "-E", r"\bdocs/[a-z-]+\.md(#[a-z0-9_-]+)?", "--", ":!tests/release")
    for name, link in (mention.split(":") for mention in mentions):
        if not resolves(link, ROOT / "README.md"):
            yield f"{name}: {link} does not exist"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
