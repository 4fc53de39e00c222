"""The real pynvml, on a stand-in for NVIDIA's library."""

import shutil
import subprocess
from pathlib import Path

import pytest
from engine_process import running
from fake_watcher import FakeWatcher

pynvml = pytest.importorskip("pynvml")

KINDS = {"power_limit", "thermal_limit", "clock_limit"}
RANK = """
with stepwatch.Rank(gpu_uuid={uuid!r}) as rank:
    import pynvml
    rank.connect()
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.mark.parametrize(
    ("uuid", "reasons", "kind"),
    [
        ("GPU-1234", ["SwPowerCap"], "power_limit"),
        ("GPU-1234", ["HwSlowdown", "HwPowerBrakeSlowdown"], "power_limit"),
        ("GPU-1234", ["HwSlowdown"], "thermal_limit"),
        ("GPU-1234", ["SwPowerCap", "SwThermalSlowdown"], "thermal_limit"),
        ("GPU-1234", ["ApplicationsClocksSetting"], "clock_limit"),
        ("GPU-1234", ["ApplicationsClocksSetting", "GpuIdle"], None),
        ("GPU-1234", [], None),
        ("GPU-another", ["SwPowerCap"], None),
    ],
)
def test_a_lowered_clock_loses_its_share_of_each_window(
    watcher: FakeWatcher,
    monkeypatch: pytest.MonkeyPatch,
    library_folder: Path,
    uuid: str,
    reasons: list[str],
    kind: str | None,
) -> None:
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library_folder))
    monkeypatch.setenv("NVML_REASONS", str(sum(getattr(pynvml, f"nvmlClocksEventReason{name}") for name in reasons)))
    with running(RANK.format(uuid=uuid)):
        if kind is not None:
            watcher.wait_for_stalls(kind)
        watcher.wait_for_batches(6)
    stalls = [stall for stall in watcher.received("stall") if stall["kind"] in KINDS]
    assert {stall["kind"] for stall in stalls} == ({kind} if kind else set())
    assert all(stall["ns"] == pytest.approx(stall["window_ns"] / 4, abs=1) for stall in stalls)
