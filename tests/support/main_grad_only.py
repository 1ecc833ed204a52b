"""Megatron's contract against plain autograd, on any device and with no Megatron installed."""

import contextlib
import copy

import torch
import torch.distributed as dist

from gradbuf._buffers.inventory import Inventory
from gradbuf._buffers.layout import BucketCaps
from gradbuf._engine import creation
from gradbuf.integrations._megatron.wrapper import MegatronWrapper, direct_names, settings_for
from support.oracle import ONE_LAYER_MB, Twins, Unwrapped, assert_reduced, group_of, kernel_of


class Overlapped(MegatronWrapper):
    """The engine as the wrapper for Megatron Core sets it up under overlap_grad_reduce."""

    def __init__(self, module, setup, divisor, bucket_cap_mb=ONE_LAYER_MB):
        super().__init__()
        self.module = module
        settings = settings_for(BucketCaps.from_mb(bucket_cap_mb, None), divisor=divisor)
        inventory = Inventory(module, set(), direct_names(module))
        with kernel_of(setup):
            self._engine_group = creation.create(
                self, lambda: (inventory, settings), group_of(setup)
            )
        if setup == "sharded":
            self._engine_group.dense.shard_gradients()

    @contextlib.contextmanager
    def no_sync(self):
        self._engine_group.require_sync(False)
        yield
        self._engine_group.require_sync(True)

    def finish_grad_sync(self):
        self._finish_sync()


class MainGradTwins(Twins):
    def __init__(self, rank, module, setup="plain", *, divisor=None, wrapper=None, **options):
        """`wrapper(module)` takes the place of Overlapped."""
        module = module.to(rank.device)
        divisor = divisor or rank.world
        self.plain = Unwrapped(copy.deepcopy(module))
        self.wrapped = wrapper(module) if wrapper else Overlapped(module, setup, divisor, **options)
        self._factor = dist.get_world_size() / divisor

    def check(self, synced=True):
        named = self.wrapped.module.named_parameters()
        for (name, param), mean in zip(named, self.plain.means(), strict=True):
            if not getattr(self.wrapped, "use_contiguous_buffers", True):
                assert (param.grad is None) == (mean is None), name
            else:
                assert param.grad is None, name
            if mean is not None:
                assert_reduced(name, param, mean * self._factor)
            elif param.requires_grad and synced:
                assert not param.main_grad.any(), name

    @torch.no_grad()
    def update(self):
        params = (self.wrapped.parameters(), self.plain.parameters(), self.plain.means())
        for param, twin, mean in zip(*params, strict=True):
            if mean is not None:
                twin.copy_(param.sub_(mean[0], alpha=0.1))

    def train(self, program, steps=4):
        def finished(model, step):
            program(model, step)
            model.finish_grad_sync()

        return super().train(finished, steps, "buffer")
