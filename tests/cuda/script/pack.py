"""The pack: the compressed binaries that travel to a GPU's machine with the checkout, and the results so far."""

import hashlib
import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

PACK = Path("target/on_gpu")
ARCHIVE = PACK / "binaries.tar.xz"
SUMMARY = PACK / "summary.json"
# Apart from the pack, so that they do not travel with it.
BINARIES = Path("target/on_gpu_binaries")
# For the checkout and the pack together.
MAX_BYTES = 64 << 20


def checkout_files() -> list[Path]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, stdout=subprocess.PIPE, text=True, check=True).stdout.split("\0")
    return [path for path in map(Path, names) if path.is_file()]


def build(profile: str) -> None:
    """Raises ValueError if the pack is too large to travel."""
    cargo = ["cargo", "build", "--locked", "--profile", profile, "--bin", "stepwatch", "--test", "cuda"]
    built = subprocess.run([*cargo, "--message-format", "json-render-diagnostics"], stdout=subprocess.PIPE, check=True)
    shutil.rmtree(PACK, ignore_errors=True)
    PACK.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(ARCHIVE, "w:xz", preset=1) as archive:
        for message in map(json.loads, built.stdout.splitlines()):
            if message.get("executable"):
                stripped = Path(folder, message["target"]["name"])
                subprocess.run(["strip", message["executable"], "-o", stripped], check=True)
                archive.add(stripped, stripped.name)

    packed = ARCHIVE.stat().st_size
    total = packed + sum(path.stat().st_size for path in checkout_files())
    print(f"{PACK} takes {packed / 2**20:.1f} MiB, and {total / 2**20:.1f} MiB with the checkout")
    if total > MAX_BYTES:
        raise ValueError(f"the pack and the checkout are over {MAX_BYTES >> 20} MiB")


def unpack() -> str:
    """Returns a digest that tells these binaries from others."""
    shutil.rmtree(BINARIES, ignore_errors=True)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(BINARIES, filter="data")
    return hashlib.sha256(ARCHIVE.read_bytes()).hexdigest()[:16]


def copy_to(folder: Path) -> None:
    """Copies all that would travel, and nothing else."""
    for path in [*checkout_files(), *PACK.iterdir()]:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path)
