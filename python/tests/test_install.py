"""The two ways to install. Both fetch the build backend."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
USE = """
import sys
sys.path.insert(0, sys.argv[1])
from importlib.metadata import distribution
import stepwatch, stepwatch.cuda
installed = distribution("stepwatch")
for plugin in installed.entry_points:
    plugin.load()()
groups = sorted(installed.entry_points.groups)
print(stepwatch.__file__.startswith(sys.argv[1]), installed.requires, *groups, stepwatch.Rank().enabled)
"""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, check=True, cwd=cwd, stdout=subprocess.PIPE, text=True).stdout


def build_wheel(folder: Path) -> str:
    run(*PIP, "wheel", "--wheel-dir", folder, PACKAGE)
    (wheel,) = folder.glob("stepwatch-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"py.typed", "LICENSE"} <= {Path(name).name for name in archive.namelist()}
    return str(wheel)


def make_repository(folder: Path) -> str:
    shutil.copytree(PACKAGE, folder / "python", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "core.hooksPath=/dev/null"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "test"]):
        run(*git, *command, cwd=folder)
    return f"git+{folder.as_uri()}#subdirectory=python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_needs_nothing_else(source: str, tmp_path: Path) -> None:
    requirement = (build_wheel if source == "wheel" else make_repository)(tmp_path / "source")
    run(*PIP, "install", "--target", tmp_path / "installed", requirement)
    output = run(sys.executable, "-I", "-S", "-c", USE, tmp_path / "installed")
    assert output.split() == ["True", "None", "sglang.srt.plugins", "vllm.general_plugins", "False"]
