"""Words the outcome of a run."""

from __future__ import annotations

import time

from checkup.plan import BACKENDS, BENCHMARKS, Plan
from checkup.stages import FAILED, OK, OUT_OF_TIME
from checkup.tally import Tally

_REHEARSALS = {
    "sim": "A rehearsal on the SIMULATED device. No figure here says anything about a GPU.",
    "cpu": "A rehearsal on the CPU. No figure here says anything about a GPU.",
}


def _backend(plan: Plan) -> str:
    own, probe = BACKENDS[plan.options.device], plan.stages.get("probe")
    if probe is None:
        return f"Back end: {own}, which was not probed."
    if not plan.falls_back:
        return f"Back end: {own}, since two ranks that share the device passed the probe."
    tests = "keep simccl, as Gloo cannot serve the simulator" if own == "simccl" else "use Gloo"
    how = "ran out of time" if probe.verdict == OUT_OF_TIME else "did not pass"
    return (
        f"Back end: Gloo, as a FALL-BACK, since the probe of {own} between two ranks that share "
        f"the device {how}. The demo has one rank, and the tests {tests}."
    )


def _stages(plan: Plan) -> list[str]:
    lines = []
    for name, stage in plan.stages.items():
        lines.append(f"{name:<8} {stage.seconds:4.0f} s  {stage.verdict}")
        explained = name == "tests" and Tally(plan.logs).failures
        if stage.verdict in (FAILED, OUT_OF_TIME) and not explained:
            lines += [f"    {line[:160]}" for line in stage.output().strip().splitlines()[-5:]]
    return lines + [f"{name:<8} left out by --skip" for name in plan.options.skip]


def summarize(plan: Plan) -> list[str]:
    """The failures come last, since there can be many."""
    seconds, stages = time.monotonic() - plan.started, plan.stages
    lines = [f"gpu-check: {OK if plan.passed() else FAILED} after {seconds:.0f} s"]
    lines += filter(None, [_REHEARSALS.get(plan.options.device)])
    facts = stages["machine"].output().splitlines() if "machine" in stages else []
    lines += [line for line in facts if line.startswith(("Device:", "Versions:"))]
    if stages.keys() & {"demo", "tests"}:
        lines.append(_backend(plan))
    lines += [*plan.notes, "", *_stages(plan)]
    tally = Tally(plan.logs)
    if "tests" in stages:
        lines += ["", tally.counts()]
    for name in filter(stages.__contains__, BENCHMARKS):
        for paragraph in stages[name].output().split("\n\n"):
            if paragraph.startswith("== "):
                lines += ["", *paragraph.splitlines()]
    details = tally.details()
    return [*lines, "", *details] if details else lines
