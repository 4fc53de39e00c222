"""Installs npm packages beside the build."""

import os
import subprocess
from pathlib import Path


def npm_install(name: str, *packages: str) -> Path:
    folder = Path(os.environ["STEPWATCH_BIN"]).parent.parent / name
    folder.mkdir(exist_ok=True)
    flags = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(["npm", "install", "--prefix", folder, *flags, *packages], check=True)
    return folder
