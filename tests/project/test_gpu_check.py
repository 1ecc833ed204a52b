"""scripts/gpu_check.py survives hangs, counts exactly and leaves two files."""

import os
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.scripts import ROOT, environment

pytestmark = [pytest.mark.cpu_only, pytest.mark.heavy]

FIRST = """
import os, signal, subprocess, time
from pathlib import Path

import pytest

@pytest.mark.timeout(0.5)
def test_hangs():
    time.sleep(600)

@pytest.mark.timeout(0.5)
def test_hangs_beyond_signals():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    time.sleep(600)

def test_passes_after_the_hangs():
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(__file__).with_name("stray").write_text(str(stray.pid))

def test_is_cut_off(request):
    journal = request.config.getoption("--journal") / "journal.jsonl"
    while request.node.name not in journal.read_text():
        time.sleep(0.05)
    Path(__file__).with_name("fifo").write_text("now")
    time.sleep(600)

def test_is_not_reached():
    pass
"""
SECOND = """
def test_fails():
    raise ValueError("a reason")

def test_goes_last_since_it_waited_for_the_worker_that_was_ended():
    pass
"""


def command(out, *arguments):
    return [sys.executable, str(ROOT / "scripts/gpu_check.py"), str(out), *arguments]


def summary_in(out):
    assert {file.name for file in out.iterdir()} == {"summary.txt", "logs.zip"}
    return (out / "summary.txt").read_text()


@pytest.mark.timeout(180)
def test_a_hang_costs_one_test_and_a_cut_loses_no_count(tmp_path):
    sources = {"first": FIRST, "second": SECOND, "unimportable": "import missing_module"}
    sources["some_kernels"] = "def test_goes_first(): pass"
    sources["third"] = "import pytest\ndef test_is_skipped(): pytest.skip()"
    for name, source in sources.items():
        (tmp_path / f"test_{name}.py").write_text(source)
    # In place of the suite's, so that no worker imports torch.
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser):\n"
        "    for name in ('--device', '--backend', '--programs', '--histories'):\n"
        "        parser.addoption(name)\n"
        "def pytest_configure(config):\n"
        "    assert config.getoption('--backend') == 'gloo'\n"
    )
    os.mkfifo(tmp_path / "fifo")
    out = tmp_path / "out"
    arguments = ["--device=cpu", "--workers=1", "--probe-seconds=0", f"--tests={tmp_path}"]
    arguments += ["--skip", "check", "demo", "kernels", "gpt2"]
    with subprocess.Popen(
        command(out, *arguments), env=environment(), stdout=subprocess.PIPE, text=True
    ) as script:
        try:
            (tmp_path / "fifo").read_text()
        finally:
            script.terminate()
        printed, _ = script.communicate()

    summary = summary_in(out)
    assert script.returncode == 1 and printed.endswith(summary)
    assert "2 passed, 4 failed, 1 skipped, 1 cut off, 2 not reached, of 10" in summary
    assert "Gloo, as a FALL-BACK" in summary and "ran out of time" in summary
    for ending in ("test_hangs: ", "test_hangs_beyond_signals: ", "ValueError: a reason"):
        assert ending in summary
    with zipfile.ZipFile(out / "logs.zip") as logs:
        order = [line.partition("::")[2] for line in logs.read("order.log").decode().split()]
        assert b"missing_module" in logs.read("failures.log")
    assert order[:3] == ["test_goes_first", "test_hangs", "test_fails"]
    assert not Path("/proc", (tmp_path / "stray").read_text()).exists()


def test_a_run_with_no_time_leaves_its_two_files(tmp_path):
    done = subprocess.run(command(tmp_path, "--device=cpu", "--seconds=1"), capture_output=True)
    assert done.returncode == 1
    assert "OUT OF TIME" in summary_in(tmp_path)


def test_the_archive_stays_small(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from checkup import archive

    logs = tmp_path / "logs"
    logs.mkdir()
    (logs / "small").write_bytes(b"whole")
    (logs / "large").write_bytes(b"head" + random.randbytes(17 * 2**20) + b"tail")
    archive.pack(logs, tmp_path / "logs.zip")
    assert (tmp_path / "logs.zip").stat().st_size < 16 * 2**20
    with zipfile.ZipFile(tmp_path / "logs.zip") as packed:
        large = packed.read("large")
        assert (packed.read("small"), large[:4], large[-4:]) == (b"whole", b"head", b"tail")
