"""The Codex CLI through a loop of several calls. The model recites its turns."""

import os
import subprocess

import pytest
from npm import npm_install
from reciter import call

CODEX_CONFIG = """
model_provider = "local"
check_for_update_on_startup = false
model_providers.local = {{name = "local", base_url = "{url}"}}
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {{plugins = false, apps = false}}
"""


@pytest.mark.parametrize("name", ["reciter", "gpt-5.5"])
def test_the_codex_cli(reciting, tmp_path, name):
    """Codex offers a namespace to a model that it does not know, and a custom tool to one that it does."""
    patch = "*** Begin Patch\n*** Add File: b.txt\n+3 < 4\n*** End Patch\n"
    edit = call("apply_patch", input=patch) if name != "reciter" else call("exec_command", cmd="echo '3 < 4' >b.txt")
    second = call("get_goal") if name == "reciter" else call("exec_command", cmd="true")
    turns = {0: "First.\n" + call("exec_command", cmd="echo one >a.txt"), 1: "Second.\n" + second, 2: "Third.\n" + edit}
    url = reciting(turns | {3: "Both are written."}, name)
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    (home / "config.toml").write_text(CODEX_CONFIG.format(url=url))
    codex = npm_install("codex", "@openai/codex@0.177.4") / "node_modules/.bin/codex"
    command = [codex, "exec", "--skip-git-repo-check", "--sandbox=workspace-write", f"--model={name}", "Write both."]
    environment = os.environ | {"CODEX_HOME": str(home)}
    ran = subprocess.run(
        command,
        cwd=work,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert ran.stdout.strip() == "Both are written." and "unsupported call" not in ran.stderr, ran.stderr
    assert [(work / file).read_text() for file in ("a.txt", "b.txt")] == ["one\n", "3 < 4\n"], ran.stderr
