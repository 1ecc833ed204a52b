"""gradbuf.install() and `python -m gradbuf run`, under programs written for torch's wrapper."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from support.installed import installed
from support.oracle import Stack, Unwrapped, assert_reduced, batch, loss_of
from support.ranks import on_ranks
from support.scripts import ROOT, environment
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import gradbuf
from gradbuf import __main__ as command_line

pytestmark = pytest.mark.cpu_only


class WithSuper(TorchDDP):
    def __init__(self, factor, module):
        super().__init__(module, None, None, 0, True, True, None, 100)
        self.factor = factor

    def forward(self, x, route):
        return super().forward(x * self.factor, route)


class WithTheBasesName(TorchDDP):
    def __init__(self, module):
        TorchDDP.__init__(self, module)


class WithItsOwnStep(TorchDDP):
    def _run_ddp_forward(self, x, route):
        return super()._run_ddp_forward(x / 2, route)

    def _pre_forward(self, x, route):
        return super()._pre_forward(x * 4, route)

    def _post_forward(self, output):
        return super()._post_forward(output) * 3


class WithTheBasesForward(TorchDDP):
    def forward(self, x, route):
        return TorchDDP.forward(self, x * 2, route) * 3


def assert_trains_with_unused_layers(rank, model, module):
    plain = Unwrapped(Stack())
    plain.module.load_state_dict(module.state_dict())
    for each in (model, plain):
        loss_of(each(batch(rank), [0, 1 + rank.index])).backward()
    for (name, param), mean in zip(module.named_parameters(), plain.means(), strict=True):
        assert (param.grad is None) == (mean is None)
        if mean is not None:
            assert_reduced(name, param, mean)


@on_ranks(2)
@pytest.mark.parametrize("way", ["plain", "super", "by name", "replicate"])
def test_every_way_to_construct_torchs_class_gives_gradbufs(rank, way):
    make = {"plain": TorchDDP, "by name": WithTheBasesName, "replicate": replicate}
    module = Stack()
    with installed():
        model = make.get(way, lambda module: WithSuper(1.0, module))(module)
        assert_trains_with_unused_layers(rank, model, module)
    assert way == "replicate" or isinstance(model, gradbuf.DistributedDataParallel)
    assert type(TorchDDP(Stack())) is TorchDDP


@on_ranks(2)
@pytest.mark.parametrize("kind", [WithItsOwnStep, WithTheBasesForward])
def test_a_subclass_may_build_on_the_steps_of_torchs_forward(rank, kind):
    with installed():
        model = kind(Stack())
    plain = Unwrapped(Stack())
    plain.module.load_state_dict(model.module.state_dict())
    loss_of(model(batch(rank), range(6))).backward()
    loss_of(plain(batch(rank) * 2, range(6)) * 3).backward()
    for (name, param), mean in zip(model.named_parameters(), plain.means(), strict=True):
        assert_reduced(name, param, mean)


@on_ranks(2)
def test_a_subclass_can_be_copied_and_pickled(rank):
    with installed():
        model = WithSuper(1.0, Stack())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin) is type(model) and isinstance(twin, WithSuper)
        assert_trains_with_unused_layers(rank, twin, twin.module)


@on_ranks(2)
def test_options_replace_the_programs(rank):
    ignored = ["layers.5.bias"]
    with installed(bucket_cap_mb=2**-11, wire_dtype=torch.bfloat16, ignored_params=ignored):
        models = [WithSuper(1.0, Stack()), TorchDDP(Stack(), bucket_cap_mb_list=[100])]
        own = gradbuf.DistributedDataParallel(Stack())
    for model in models:
        loss_of(model(batch(rank), range(6))).backward()
        assert len(model.report().buckets) == 6
        grad = model.module.layers[0].weight.grad
        assert torch.equal(grad, grad.bfloat16().float())
        assert not hasattr(model.module.layers[5].bias, "main_grad")
    assert len(own.report().buckets) == 1


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"bucket_cap_mb": 0}, "bucket_cap_mb must be a positive"),
        ({"wire_dtype": "bfloat16"}, "wire_dtype must be"),
        ({"fp32_grads": "false"}, "fp32_grads must be True or False"),
        ({"ignored_params": "head"}, "ignored_params as a list of names"),
    ],
    ids=str,
)
def test_a_bad_option_installs_nothing(options, match):
    before = TorchDDP.__init__, environment()
    with pytest.raises((TypeError, ValueError), match=match):
        gradbuf.install(**options)
    assert (TorchDDP.__init__, environment()) == before


@pytest.mark.parametrize("before", ["", "a", "a:", ":a"])
def test_the_programs_own_path_is_kept(monkeypatch, before):
    """An empty entry, which `PYTHONPATH=a:$PYTHONPATH` often leaves, is the current folder."""
    monkeypatch.setenv("PYTHONPATH", before)
    with installed(), installed():
        _, *after = environment()["PYTHONPATH"].split(":")
    assert after == (before.split(":") if before else [])


@pytest.mark.parametrize(
    ("words", "match"), [([], "name a script"), (["--bucket-cap-mb=-1", "a.py"], "positive")]
)
def test_a_bad_command_line_says_why(monkeypatch, words, match):
    monkeypatch.setattr(sys, "argv", ["gradbuf", "run", *words])
    with pytest.raises(SystemExit, match=match):
        command_line.main()


TRAIN = """
import builtins, sys, torch
from torch.nn.parallel import DistributedDataParallel as DDP
import beside

def train(rank=None):
    meeting = {} if rank is None else {"init_method": sys.argv[1], "rank": rank, "world_size": 2}
    torch.distributed.init_process_group("gloo", **meeting)
    model = DDP(torch.nn.Linear(2, 2))
    model(torch.full([2], float(torch.distributed.get_rank()))).sum().backward()
    assert model.module.weight.main_grad.eq(0.5).all() and builtins.customized
    torch.distributed.destroy_process_group()
    return model
"""


def run_in(folder, ending, *command):
    (folder / "train.py").write_text(TRAIN + ending)
    (folder / "beside.py").touch()
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("import builtins; builtins.customized = True")
    env = environment(PYTHONPATH=f"{ROOT}:{folder / 'site'}")
    done = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("gradbuf: running in place of torch's") == 1
    assert done.stderr.count("gradbuf: 2 rank(s), kernel c++") == 1 and "1 sync(s)" in done.stderr
    return done.stderr


@pytest.mark.heavy
def test_torchrun_runs_a_script_with_its_own_arguments(tmp_path):
    own = ["--", "--report", "-m", "a b"]
    ending = f"assert __name__ == '__main__' and sys.argv[1:] == {own}\nkept = train()"
    torchrun = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    ours = ["-m", "gradbuf", "run", "--report", "--wire-dtype", "float16"]
    said = run_in(tmp_path, ending, "-m", *torchrun, *ours, tmp_path / "train.py", *own)
    assert "DistributedDataParallel, wire_dtype=float16\n" in said


@pytest.mark.heavy
def test_ranks_that_a_program_starts_itself_get_gradbuf_too(tmp_path):
    ending = """
if __name__ == "__main__":
    import gradbuf
    gradbuf.install(report=True)
    other = torch.multiprocessing.get_context("spawn").Process(target=train, args=(0,))
    other.start()
    train(1)
    other.join()
    sys.exit(other.exitcode)
"""
    run_in(tmp_path, ending, tmp_path / "train.py", (tmp_path / "store").as_uri())
