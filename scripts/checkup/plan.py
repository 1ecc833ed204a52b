"""Which stage runs when, and for how long."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from checkup.stages import FAILED, OK, OUT_OF_TIME, ROOT, SWEEP_SECONDS, Stage, sweep
from checkup.tally import Tally

# With each benchmark's share of the time that is reserved for them.
BENCHMARKS = {"kernels": 0.4, "gpt2": 0.6}
OPTIONAL = ("probe", "check", "demo", "tests", *BENCHMARKS)
BACKENDS = {"cuda": "NCCL", "sim": "simccl", "cpu": "Gloo"}
BUDGET_ENDED = "no failure before its time ended"


class Plan:
    def __init__(self, options: argparse.Namespace, logs: Path) -> None:
        self.options, self.logs = options, logs
        self.started = time.monotonic()
        self.stages: dict[str, Stage] = {}
        self.notes: list[str] = []
        # The rest is for the last sweep and the archive.
        self._end = self.started + options.seconds - SWEEP_SECONDS - 4

    @property
    def falls_back(self) -> bool:
        return "probe" in self.stages and self.stages["probe"].verdict != OK

    def passed(self) -> bool:
        verdicts = {stage.verdict for name, stage in self.stages.items() if name != "probe"}
        return not self.notes and verdicts <= {OK, BUDGET_ENDED}

    def _environment(self, name: str) -> dict[str, str]:
        paths = [ROOT, ROOT / "scripts", ROOT / "tests", os.environ.get("PYTHONPATH")]
        changes = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "PYTHONUNBUFFERED": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_DEBUG": "INFO" if name == "probe" else "WARN",
        }
        if name not in BENCHMARKS:
            changes["OMP_NUM_THREADS"] = "1"
        if self.options.device != "cuda":
            changes["CUDA_VISIBLE_DEVICES"] = ""
        return os.environ | changes

    def _start(self, name: str, arguments: Sequence[str], deadline: float, ranks: int = 0) -> None:
        if name in self.options.skip:
            return
        # pytest installs the simulator itself.
        simulated = ["-m", "simulator"] * (self.options.device == "sim" and name != "tests")
        command = [sys.executable, *simulated, *arguments]
        log, environment = self.logs / f"{name}.log", self._environment(name)
        self.stages[name] = Stage(log, command, environment, min(deadline, self._end), ranks)

    def _wait(self, *names: str) -> None:
        """For these stages, or for all."""
        while any(not self.stages[name].verdict for name in names or self.stages):
            time.sleep(0.1)
            for name, stage in self.stages.items():
                if not stage.verdict:
                    stage.poll()
                    if stage.verdict:
                        print(
                            f"[{time.monotonic() - self.started:3.0f} s] {name} ended", flush=True
                        )

    def _pytest(self) -> list[str]:
        options = self.options
        return [
            *("-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"),
            *(f"-pcheckup.{plugin}" for plugin in ("journal", "order", "watchdog")),
            *(f"--journal={self.logs}", "-pno:cacheprovider"),
            *(f"--numprocesses={options.workers}", "--maxschedchunk=1", "--max-worker-restart=999"),
            *(f"--timeout={options.test_limit}", "--timeout-method=signal"),
            *(
                f"--device={options.device}",
                "--programs=60",
                "--histories=30",
                "-m",
                "not cpu_only",
            ),
            *["--backend=gloo"] * (self.falls_back and options.device != "sim"),
            *shlex.split(options.tests),
        ]

    def _prepare(self) -> bool:
        device = self.options.device
        self._start("build", ["-c", "from gradbuf import _build; _build.load()"], self._end)
        self._start("machine", ["-m", "checkup.machine", device], self._end)
        # On the simulator the probe could not start before the simulator is compiled.
        if device == "sim":
            self._wait("machine")
        limit = time.monotonic() + self.options.probe_seconds
        self._start("probe", ["-m", "checkup.probe", device], limit, ranks=2)
        for name in ("machine", "build"):
            self._wait(name)
            if self.stages[name].verdict != OK:
                self.notes.append(f"Nothing else ran, since the stage '{name}' did not pass.")
                return False
        self._wait()
        return True

    def _test(self, deadline: float) -> None:
        options = self.options
        steps = "--steps=40" if options.device == "cuda" else "--steps=2"
        self._start("check", ["-m", "gradbuf", "check"], deadline)
        # The demo always takes the device's own back end.
        ranks = 1 if self.falls_back else 2
        self._start("demo", ["examples/two_decoders.py", steps], deadline, ranks)
        self._start("tests", self._pytest(), min(deadline, time.monotonic() + options.test_seconds))
        self._wait()
        if (tests := self.stages.get("tests")) and tests.verdict == OUT_OF_TIME:
            tally = Tally(self.logs)
            if tally.failures or tally.named("passed"):
                tests.verdict = FAILED if tally.failures else BUDGET_ENDED

    def _sweep(self) -> None:
        if left := sweep():
            self.notes.append(f"Processes {left} outlived a kill, and may distort later timings.")

    def run(self) -> None:
        shares = {name: part for name, part in BENCHMARKS.items() if name not in self.options.skip}
        reserve = self.options.benchmark_seconds
        sizes = [] if self.options.device == "cuda" else ["--small", "--repeats=2"]
        try:
            if not self._prepare():
                return
            self._test(self._end - reserve * sum(shares.values()))
            for name in list(shares):
                self._sweep()
                now = time.monotonic()
                limit = now + (self._end - now) * shares[name] / sum(shares.values())
                del shares[name]
                self._start(
                    name, ["benchmarks/run.py", name, *sizes, f"--out={self.logs / name}"], limit
                )
                self._wait()
        except KeyboardInterrupt:
            self.notes.append("The run was interrupted.")
        finally:
            for stage in self.stages.values():
                stage.end("STOPPED")
            self._sweep()
