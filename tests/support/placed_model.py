"""A model that torch's tensor parallelism splits in every way, and its unsplit twin under torch."""

import copy
import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.placement_types import _StridedShard

import gradbuf

WIDTH, HIDDEN, TOKENS = 6, 40, 4
# So large an eps makes the update follow the gradient's scale.
SETTINGS = {"lr": 0.05, "eps": 0.05}
MAX_NORM = 0.2


@functools.cache
def mesh_of(device_type="cpu", **sizes):
    """Collective the first time."""
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(tensor):
    return gathered(tensor.detach())


def gathered(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if not isinstance(tensor.placements[0], _StridedShard):
        return tensor.full_tensor()
    # torch 2.11 cannot gather it. Each rank has its part of the first half, and then of the second.
    mesh = tensor.device_mesh
    by_rank = DTensor.from_local(tensor.to_local(), mesh, [Shard(0)]).full_tensor()
    return by_rank.unflatten(0, (mesh.size(), 2, -1)).transpose(0, 1).flatten(0, 2)


class Gathered(nn.Module):
    """It takes any placement, since it gathers its weight."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) / 6)

    def forward(self, x):
        weight = gathered(self.weight)
        return x + (x @ weight.T).tanh() @ weight


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.uneven, self.empty = Gathered(45, WIDTH), Gathered(1, WIDTH)
        self.strided = Gathered(24, WIDTH)

    def forward(self, x, skip=False):
        x = self.empty(self.strided(self.plain(x)))
        x = x + self.down(self.up(self.norm(x)).tanh())
        return x if skip else self.uneven(x)


def split(net, mesh):
    """`norm` is sequence-parallel, so its gradients are Partial."""
    plan = {
        "norm": parallel.SequenceParallel(),
        "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "down": parallel.RowwiseParallel(),
    }
    scatter = parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
    net = parallel.parallelize_module(copy.deepcopy(net), mesh, {"norm": scatter})
    parallel.parallelize_module(net, mesh, plan)
    placements = {
        "uneven": Shard(0),
        "empty": Shard(0),
        "strided": _StridedShard(0, split_factor=2),
    }
    for name, placement in placements.items():
        layer = getattr(net, name)
        placed = distribute_tensor(layer.weight.detach(), mesh, [placement], src_data_rank=None)
        layer.weight = nn.Parameter(placed)
    return net


def _adamw(**options):
    return functools.partial(gradbuf.optim.AdamW, **SETTINGS, max_grad_norm=MAX_NORM, **options)


def _mixed(**options):
    return lambda params: gradbuf.optim.MixedPrecisionOptimizer(
        torch.optim.AdamW(params, **SETTINGS), max_grad_norm=MAX_NORM, **options
    )


# The wrapper's options, and the optimizer.
MODES = {
    "stock": ({}, functools.partial(torch.optim.AdamW, **SETTINGS, foreach=False)),
    "ours": ({}, _adamw()),
    "mixed": ({}, _mixed()),
    "sharded": ({}, _adamw(shard=True, overlap_gather=True)),
    "mixed sharded": ({}, _mixed(shard=True)),
    "shard_grads": ({"shard_grads": True}, _adamw(shard=True)),
}


class Twins:
    """`model` is split over the mesh's "tp", if it has one. `twin` is plain, and sees all data."""

    def __init__(self, mesh, mode, twin=None, **options):
        self.mesh, self.data, self.clips = mesh, mesh["dp"], mode != "stock"
        self.twin = Net().to(mesh.device_type) if twin is None else twin
        placed = "tp" in mesh.mesh_dim_names
        net = split(self.twin, mesh["tp"]) if placed else copy.deepcopy(self.twin)
        own, make_optimizer = MODES[mode]
        self.model = gradbuf.DistributedDataParallel(
            net, device_mesh=self.data, bucket_cap_mb=0.002, **own, **options
        )
        self.optimizer = make_optimizer(self.model.parameters())
        self.twins_optimizer = MODES["stock"][1](self.twin.parameters())

    def pairs(self):
        return list(zip(self.model.parameters(), self.twin.parameters(), strict=True))

    def backward(self, skipping=()):
        """`skipping`: the replicas that leave a layer out."""
        batches = torch.randn(self.data.size(), 2, TOKENS, WIDTH).to(self.twin.up.weight)
        for replica, batch in enumerate(batches):
            self.twin(batch, replica in skipping).square().mean().div(len(batches)).backward()
        own = self.data.get_local_rank()
        self.model(batches[own], own in skipping).square().mean().backward()

    def step(self, set_to_none=True):
        self.optimizer.step()
        if self.clips:
            norm = nn.utils.clip_grad_norm_(self.twin.parameters(), MAX_NORM)
            assert norm > MAX_NORM
            torch.testing.assert_close(self.optimizer.grad_norm, norm)
        self.twins_optimizer.step()
        self.optimizer.zero_grad(set_to_none)
        self.twins_optimizer.zero_grad(set_to_none)
        self.assert_same_weights()

    def train(self, steps=2):
        for _ in range(steps):
            self.backward()
            self.step()

    def assert_same_weights(self):
        for param, twin in self.pairs():
            torch.testing.assert_close(whole(param), twin.detach())

    def assert_same_gradients(self):
        for param, twin in self.pairs():
            assert type(param.grad) is (DTensor if isinstance(param, DTensor) else torch.Tensor)
            assert getattr(param.grad, "placements", None) == getattr(param, "placements", None)
            torch.testing.assert_close(whole(param.grad), twin.grad)
