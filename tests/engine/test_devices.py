"""What gradbuf does with a device that lacks Triton, is being captured, or shares its memory."""

import re
import subprocess
import sys
import warnings
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
from support.fused import FusedStack
from support.oracle import Stack, Twins, batch, loss_of, normal_step, wrap
from support.ranks import on_ranks
from support.scripts import ROOT, environment
from support.stepping import Lockstep, fused, loss_at

from gradbuf import _devices
from gradbuf._engine import creation
from gradbuf._torch import patches
from gradbuf.kernels import grad_kernel, step_kernels


@pytest.mark.accelerator
def test_triton_is_chosen_only_for_a_device_that_it_serves(device):
    assert _devices.triton_serves(device) and not _devices.triton_serves(torch.device("xla", 0))
    assert (grad_kernel.native(device).name, step_kernels.native(device).name) == (
        "triton",
        "triton",
    )
    with mock.patch.object(_devices, "triton_serves", lambda device: False):
        assert (
            grad_kernel.native(device).name
            == step_kernels.native(device).name
            == "pytorch reference"
        )


@pytest.mark.accelerator
@on_ranks(2)
@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_training_through_other_kernels_than_the_tests_usual_ones(rank, kernels):
    chosen = step_kernels.StepKernels() if kernels == "reference" else step_kernels.triton()
    with mock.patch.object(step_kernels, "select", lambda device: chosen):
        pair = Lockstep(rank, Stack(2, torch.bfloat16), fused, setup=kernels, shard=True)
        for step in range(2):
            pair.step(loss_at(rank, step))
    pair.check()


@pytest.mark.accelerator
@on_ranks(1)
@pytest.mark.parametrize("call", ["forward", "bypass", "zero", "step"])
def test_capture_is_refused(rank, call):
    twins = Twins(rank, Stack())
    model, x = twins.wrapped, batch(rank)
    calls = {
        "forward": lambda: model(x),
        "bypass": lambda: loss_of(model.module(x)).backward(),
        "zero": model.zero_grad_buffer,
        "step": model.finish_grad_sync,
    }
    with mock.patch.object(torch.get_device_module(), "is_current_stream_capturing", lambda: True):
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            calls[call]()
        with torch.no_grad():
            model(x)
    twins.train(normal_step(rank), steps=1)


@pytest.mark.cuda
@on_ranks(1)
def test_a_real_capture_is_refused(rank):
    model, x = wrap(Stack().to(rank.device)), batch(rank)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        y = x + 1
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            model(y)


def sharded_weight_and_plain_grad(rank):
    sharded, plain = (wrap(Stack().to(rank.device), bucket_cap_mb=1) for _ in range(2))
    fused(sharded.parameters(), shard=True)
    normal_step(rank)(plain, 0)
    return (sharded, plain), [sharded.layers[2].weight.detach(), plain.layers[2].weight.grad]


@pytest.mark.sim
@on_ranks(1)
def test_a_storage_inside_an_allocation_is_shared_through_the_whole(rank):
    def share(storage):
        """As CUDA's, with an address for a handle."""
        assert any(storage is whole for whole in patches._wholes), "invalid device pointer"
        return 0, storage.data_ptr() - 512, storage.nbytes(), 512, "counter"

    patches._narrow_handles.cache_clear()
    with mock.patch.object(torch.UntypedStorage, "_share_cuda_", share):
        _models, tensors = sharded_weight_and_plain_grad(rank)
        for tensor in tensors:
            _, base, size, offset, rest = tensor.untyped_storage()._share_cuda_()
            assert (base + offset, size, rest) == (tensor.data_ptr(), tensor.nbytes, "counter")


@pytest.mark.cuda
@on_ranks(1)
def test_another_process_opens_a_sharded_weight_and_a_grad(rank):
    _models, tensors = sharded_weight_and_plain_grad(rank)
    reader = "import pickle, sys; print([t.tolist() for t in pickle.load(sys.stdin.buffer)])"
    handles = bytes(ForkingPickler.dumps(tensors))
    done = subprocess.run([sys.executable, "-c", reader], input=handles, capture_output=True)
    assert done.stdout.decode().strip() == str([t.tolist() for t in tensors]), done.stderr


@on_ranks(1)
def test_a_writer_that_delays_its_gradient_is_refused(rank):
    module = FusedStack().to(rank.device)
    module.layers[1].weight.skip_backward_post_hook = True
    with pytest.raises(ValueError, match=r"'layers\.1\.weight' has skip_backward_post_hook"):
        wrap(module, direct_grad_params=["layers.1.weight"])


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("version", "count"), [("2.16.3+cu132", 0), ("2.17.0a0+git1", 1), ("3.0.0", 1)]
)
def test_a_torch_newer_than_any_tested_warns_once(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", version)
    creation._warn_of_an_untested_torch.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrap(Stack()), wrap(Stack())
    assert sum("newer than any" in str(warning.message) for warning in caught) == count


@pytest.mark.sim
@pytest.mark.heavy
def test_the_demo_trains_through_the_triton_kernels():
    demo = ["examples/two_decoders.py", "--ranks", "2", "--steps", "2"]
    done = subprocess.run(
        [sys.executable, "-m", "simulator", *demo],
        cwd=ROOT,
        env=environment(PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert last < first and "2 sim rank(s)" in done.stdout
    assert "kernel back end: triton" in done.stdout and "identical weights" in done.stdout
