"""The benchmark script runs, checks its contenders and reports. No test looks at a time."""

import json
import subprocess
import sys

import pytest
import torch
from support.ranks import on_ranks
from support.scripts import ROOT, environment

pytestmark = [pytest.mark.cpu_only, pytest.mark.heavy]

USERS_MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, batch):
        return torch.nn.functional.dropout(self.used(batch)).square().mean()

def build(device):
    return Model().to(device), lambda: torch.randn(3, 4, device=device)
"""


def bench(out, *arguments, launcher=()):
    command = [*launcher, "benchmarks/run.py", *arguments, "--small", "--repeats=2", f"--out={out}"]
    env = environment(PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="")
    return subprocess.run(
        [sys.executable, *command], cwd=ROOT, env=env, capture_output=True, text=True
    )


def tables_of(done, out):
    assert done.returncode == 0, done.stderr
    tables = json.loads((out / "results.json").read_text())["tables"]
    assert all(row["name"] in done.stdout for table in tables for row in table["rows"])
    return tables


def outcomes(table):
    return {row["name"]: row["skipped"] for row in table["rows"]}


def test_the_cases_run_under_torchrun(tmp_path):
    cases = "tiny accumulate skipped timeline optimizer gpt2 slow-link kernels counts growth"
    cases += " tiny-steps microbatches agreement step-costs cluster checkpoint checkpoint-memory"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = bench(tmp_path, *cases.split(), "memory", launcher=torchrun)
    tables = {}
    for table in tables_of(done, tmp_path):
        tables.setdefault(table["case"], table)
    assert list(tables) == [*cases.split(), "memory"]
    assert not any(outcomes(tables["accumulate"]).values())
    assert outcomes(tables["gpt2"])["torch DDP, bucket views"] is None
    assert outcomes(tables["skipped"])["torch DDP, static graph"] == "the graph changes"
    assert "link is your own" in outcomes(tables["slow-link"])["all contenders"]
    lanes = [span["lane"] for span in tables["timeline"]["timelines"]["gradbuf"]]
    assert (lanes.count("backward"), lanes.count("collective")) == (24, 3)
    assert tables["counts"]["rows"][0]["figures"] == {"launches": 1, "collectives": 3}
    waits = [row["figures"]["agreements waited for"] for row in tables["step-costs"]["rows"]]
    assert waits == [2, 2, 2, 2, 3]
    assert {plot.name for plot in tmp_path.glob("*.png")} == {"ratios.png", "timeline.png"}


def test_a_users_model_with_an_unused_layer(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_MODEL)
    plain, sharded, *_ = tables_of(bench(tmp_path, f"--model={tmp_path}/mine.py:build"), tmp_path)
    assert outcomes(plain)["gradbuf"] is outcomes(sharded)["gradbuf, sharded"] is None
    assert outcomes(plain)["torch DDP, finding unused, bucket views"] is None
    assert "needs every parameter" in outcomes(plain)["Megatron Core, overlap"]
    assert outcomes(sharded)["fairscale"] == "fairscale is not installed"


def test_a_model_that_is_not_there_is_named(tmp_path):
    done = bench(tmp_path, "--model=missing.py:build")
    assert done.returncode == 2 and "a file that exists, not missing.py:build" in done.stderr


@on_ranks(2)
@pytest.mark.parametrize("updates", [False, True])
def test_wrong_gradients_are_never_timed(rank, updates):
    sys.path.append(str(ROOT / "benchmarks"))
    import admission
    import contenders
    import models
    import peers

    class SlightlyOff(peers.TorchDDP):
        def finish(self):
            self.params[-1].grad.mul_(1.01)

    cpu = torch.device("cpu")
    for kind in models.KINDS:
        task = contenders.Task(models.transformer(cpu, kind, 8, 4), cpu, 2, updates)
        entrants = {"right": peers.TorchDDP, "unreduced": contenders.Contender, "off": SlightlyOff}
        with admission.assemble(task, entrants | {"gradbuf": contenders.Gradbuf}) as field:
            assert list(field.admitted) == ["right", "gradbuf"]
            assert set(field.skipped.values()) == {"its gradients are wrong"}
    with admission.assemble(
        contenders.Task(task.workload, cpu), {"a": peers.PerTensorAdd}
    ) as field:
        assert not field.skipped
    with pytest.raises(SystemExit, match="gradbuf gives wrong gradients"):
        admission.assemble(task, {"gradbuf": SlightlyOff}).__enter__()


def test_the_model_of_a_cluster_meets_its_targets(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import cluster

    for ranks in cluster.RANKS:
        assert all(cluster.wire_ratio(ranks, sharded) <= 0.55 for sharded in (False, True))
        for model in ("GPT-2 XL", "Llama 8B"):
            layouts = cluster.layouts(ranks).values()
            ours, cores, _ = (cluster.step(one, cluster.MODELS[model], ranks) for one in layouts)
            assert 1 < ours.buckets <= cores.buckets
