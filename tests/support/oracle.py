"""Runs one program on wrapped models and on unwrapped copies, and compares their gradients."""

import contextlib
import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradbuf
from gradbuf._buffers.sharded_grad import ShardedGrad
from gradbuf._engine.registry import main_grad_owner, owner_of
from gradbuf.kernels import grad_kernel
from support.late_group import late_group

WIDTH = 8
# Room for one layer of a Stack.
ONE_LAYER_MB = 512 / 2**20
# "triton" is the interpreter on a CPU. "late" is the default kernel on the late-acting group.
SETUPS = ("plain", "triton", "late")
# "sharded" is on the late-acting group too, where the rest of a bucket does not hold the mean.
# "staged" is shard_grads=True, which refuses much of what those four are tried with.
ALL_SETUPS = (*SETUPS, "sharded")


class Stack(nn.Module):
    """Applies the layers that `route` names, in that order."""

    def __init__(self, depth=6, dtype=torch.float32):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(depth))

    def apply_layer(self, index, x):
        layer = self.layers[index]
        return torch.tanh(layer(x.to(layer.weight.dtype))).float()

    def forward(self, x, route=None, reentrant=False):
        for index in range(len(self.layers)) if route is None else route:
            if reentrant:
                x = checkpoint(self.apply_layer, index, x, use_reentrant=True)
            else:
                x = self.apply_layer(index, x)
        return x


def batch(rank, seed=0):
    return rank.randn(4, WIDTH, seed=seed).requires_grad_()


def loss_of(output):
    return output.square().mean()


def normal_step(rank):
    return lambda model, step: loss_of(model(batch(rank, step))).backward()


def kernel_of(setup):
    """Wrappers that are made in this context get the set-up's kernel."""
    chosen = {"triton": grad_kernel.triton, "reference": grad_kernel.plain}.get(setup)
    patch = mock.patch.object(grad_kernel, "select", lambda device: chosen())
    return patch if chosen else contextlib.nullcontext()


def group_of(setup):
    return late_group() if setup in ("late", "sharded") else dist.group.WORLD


def assert_reduced(name, param, mean):
    """`mean` is one result of Unwrapped.means()."""
    # Both sides add the same gradients. One fp32 operation errs by at most 2^-24 of their total
    # magnitude, and this allows for 32.
    found, wanted = reduced(param), owned(param, mean[0])
    close = (found - wanted).abs() <= 2**-19 * owned(param, mean[1])
    assert close.all(), f"{name}: {found} != {wanted}"


def wrap(module, setup="plain", **options):
    options.setdefault("bucket_cap_mb", ONE_LAYER_MB)
    if setup in ("late", "sharded"):
        options["process_group"] = late_group()
    if setup == "staged":
        options["shard_grads"] = True
    with kernel_of(setup):
        model = gradbuf.DistributedDataParallel(module, **options)
    if setup == "sharded":
        # The wrapper stays sharded when the optimizer is gone.
        gradbuf.optim.AdamW(model.parameters(), shard=True)
    return model


def owned(param, whole):
    """The elements of `whole` for which this rank's main_grad is valid after a sync."""
    engine = owner_of(param)
    part = engine.buffer.shards.get(engine.slots[id(param)])
    return whole if part is None else part.cut(whole)


def stored(param):
    """`main_grad`, or under shard_grads this rank's shard of it."""
    engine = owner_of(param)
    staged = engine is not None and engine.settings.shard_grads
    return engine.buffer.owned[engine.slots[id(param)]] if staged else param.main_grad


def reduced(param):
    """The part of that which a sync leaves valid."""
    staged = owner_of(param).settings.shard_grads
    return stored(param) if staged else owned(param, param.main_grad)


class Unwrapped(nn.Module):
    """Plain autograd behind the wrapper's interface. Each gradient goes into a float64 total."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.totals = {}
        for param in filter(torch.is_floating_point, module.parameters()):
            trainable = param.requires_grad
            param.requires_grad_().register_post_accumulate_grad_hook(self._collect)
            param.requires_grad_(trainable)

    def _collect(self, param):
        if param.grad is not None:
            grad, param.grad = param.grad.detach().double().to_dense(), None
            self.totals[param] = self.totals.get(param, 0) + torch.stack([grad, grad.abs()])

    def forward(self, *inputs, **options):
        return self.module(*inputs, **options)

    def no_sync(self):
        return contextlib.nullcontext()

    def finish_grad_sync(self):
        pass

    def means(self, group=None):
        """Per parameter: the mean over the ranks and the mean magnitude, or None if unused."""
        params = list(self.parameters())
        parts = []
        for param in params:
            zeros = param.new_zeros((2, *param.shape), dtype=torch.float64)
            used = zeros.new_full((1,), param in self.totals)
            parts += [used, self.totals.get(param, zeros).flatten()]
        flat = torch.cat(parts)
        if dist.is_initialized():
            dist.all_reduce(flat, group=group)
            flat /= dist.get_world_size(group)
        parts = flat.split([part.numel() for part in parts])
        return [
            values.view(2, *param.shape) if used else None
            for param, used, values in zip(params, parts[::2], parts[1::2], strict=True)
        ]


class Twins:
    def __init__(self, rank, module, setup="plain", **options):
        module = module.to(rank.device)
        self.plain = Unwrapped(copy.deepcopy(module))
        self.wrapped = wrap(module, setup, **options)
        self._group = options.get("process_group")
        self._fp32_grads = options.get("fp32_grads", False)
        self._staged = setup == "staged"
        self._sharded = setup in ("sharded", "staged")

    def run(self, program):
        program(self.wrapped)
        program(self.plain)

    def check(self, synced=True):
        """A parameter that was unfrozen has no main_grad until the ranks have `synced`."""
        named = self.wrapped.module.named_parameters()
        for (name, param), mean in zip(named, self.plain.means(self._group), strict=True):
            if mean is None:
                assert param.grad is None, name
                if main_grad_owner(param) if self._staged else hasattr(param, "main_grad"):
                    assert not stored(param).any(), name
                else:
                    assert not (synced and param.requires_grad), name
                continue
            assert_reduced(name, param, mean)
            if self._sharded:
                assert isinstance(param.grad, ShardedGrad), name
                continue
            assert param.grad.dtype == (torch.float32 if self._fp32_grads else param.dtype), name
            assert torch.equal(param.grad, param.main_grad.to(param.grad.dtype)), name

    @torch.no_grad()
    def update(self):
        params = list(self.wrapped.parameters())
        grads = [param.grad for param in params]
        if self._sharded:
            grads = [None if mean is None else mean[0] for mean in self.plain.means(self._group)]
        for param, twin, grad in zip(params, self.plain.parameters(), grads, strict=True):
            if grad is not None:
                twin.copy_(param.sub_(grad, alpha=0.1))

    def zero(self, style="none"):
        had_grads = [param.grad is not None for param in self.wrapped.parameters()]
        self.plain.totals.clear()
        if style == "buffer":
            self.wrapped.zero_grad_buffer()
        elif style == "none":
            self.wrapped.module.zero_grad()
        else:
            if style == "in place":
                self.wrapped.module.zero_grad(set_to_none=False)
            for param in self.wrapped.parameters():
                if style == "data" and param.grad is not None:
                    param.grad.data.zero_()
            for twin, had_grad in zip(self.plain.parameters(), had_grads, strict=True):
                if had_grad:
                    self.plain.totals[twin] = twin.new_zeros((2, *twin.shape), dtype=torch.float64)

    def train(self, program, steps=4, zeroing="none"):
        """Runs program(model, step) for each step, and returns the steps' reports."""
        reports = []
        for step in range(steps):
            self.run(lambda model, step=step: program(model, step))
            self.check()
            reports.append(self.wrapped.report())
            self.update()
            self.zero(zeroing)
        return reports


ZEROING_STYLES = ("none", "in place", "data", "buffer")


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.action()
        return grad, None


def in_backward(x, action):
    """Returns x, and calls action() when backward gets there."""
    return _Call.apply(x, action)


def after_opening_message(model, x):
    """Backward passes x only once the ranks know which wrappers take part, so buckets may leave."""
    agreements = model._engine_group.dense.comm._owned[0]
    # A barrier waits for all earlier work of its communicator.
    return model(in_backward(x, lambda: agreements.barrier().wait()), [])


def collectives_of(model):
    """How many all-reduces the late-acting group has seen, or collectives an accelerator's has."""
    buckets = model._engine_group.dense.comm.buckets
    return (
        buckets.all_reduces
        if model.device.type == "cpu"
        else buckets._get_backend(model.device)._get_sequence_number_for_group()
    )


def assert_no_gradients(model):
    for param in model.parameters():
        assert param.grad is None
        assert not param.main_grad.any()
