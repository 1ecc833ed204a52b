"""A model that is split by tensor, pipeline stage or expert, with losses that need no messages."""

import torch
from torch import nn

import gradbuf
from support.oracle import wrap

_groups = {}


def groups_for(**sizes):
    """Collective the first time."""
    key = tuple(sorted(sizes.items()))
    if key not in _groups:
        _groups[key] = gradbuf.parallel_groups(**sizes)
    return _groups[key]


def values(*identity):
    generator = torch.Generator().manual_seed(hash(identity) % 2**31)
    return torch.randn(300, generator=generator)


class Split(nn.Module):
    """Each tensor is drawn from its identity, so ranks that share one start alike."""

    KINDS = ("replicated", "column", "tied", "expert")

    def __init__(self, groups):
        super().__init__()
        self.identities = self.identities_at(
            *(g.rank() for g in (groups.pipeline, groups.tensor, groups.expert))
        )
        for name, identity in self.identities.items():
            self.register_parameter(name, nn.Parameter(values(*identity)))
        self.column.tensor_model_parallel = True
        self.tied.shared = groups.pipeline.rank() > 0

    @staticmethod
    def identities_at(stage, tensor, expert):
        return {
            "replicated": (0, stage),
            "column": (1, stage, tensor),
            "tied": (2,),
            "expert": (3, stage, expert),
        }

    def forward(self, data_rank, step, kinds=KINDS):
        slopes = {kind: values(*self.identities[kind], data_rank, step) for kind in kinds}
        return sum(
            (getattr(self, kind) * slope.to(self.tied.device)).sum()
            for kind, slope in slopes.items()
        )


def true_gradients(groups, steps, absent=()):
    """Of the whole model, by identity. A data rank in `absent` contributes nothing."""
    grads = {}
    data, experts = groups.data.size(), groups.expert.size()
    for stage in range(groups.pipeline.size()):
        for tensor in range(groups.tensor.size()):
            for expert in range(experts):
                for kind, identity in Split.identities_at(stage, tensor, expert).items():
                    holders = range(expert, data, experts) if kind == "expert" else range(data)
                    parts = [
                        values(*identity, r, s) for r in holders if r not in absent for s in steps
                    ]
                    grads[identity] = sum(parts, torch.zeros(300)) / data
    return grads


def split_model(rank, groups, **options):
    module = Split(groups).to(rank.device)
    return wrap(module, parallel_groups=groups, expert_params=["expert"], **options)
