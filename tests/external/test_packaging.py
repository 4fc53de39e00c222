"""The two Python packages agree, and the Kubernetes manifests are valid."""

import subprocess
from pathlib import Path

import pytest
import tomllib

ROOT = Path(__file__).parents[2]


def test_the_wheel_with_the_binary_has_all_that_the_client_alone_has() -> None:
    whole, client = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "python"))
    for key in ("name", "version", "requires-python", "dependencies", "entry-points"):
        assert whole["project"][key] == client["project"][key], key
    assert (
        whole["project"]["version"]
        == tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    )


@pytest.mark.parametrize("name", ["kubernetes.yaml", "vllm-sidecar.yaml"])
def test_a_manifest_s_built_in_kinds_match_their_schemas(name: str) -> None:
    subprocess.run(["kubernetes-validate", "--strict", ROOT / "deploy" / name], check=True)
