"""Writes what a release stores, for test_promises.py. Run it with that release on the path:

torchrun --standalone --nproc-per-node 2 tests/support/released.py tests/checkpoints/<release>

It uses only gradbuf's public names, and nothing of the tests'.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradbuf

_ADAPTERS = ("megatron", "lightning", "accelerate", "transformers")
MODULES = ("gradbuf", "gradbuf.optim", *(f"gradbuf.integrations.{name}" for name in _ADAPTERS))
CASES = {
    f"{kind}-{'sharded' if shard else 'whole'}": (kind, shard)
    for kind in ("adamw", "mixed")
    for shard in (False, True)
}
# So large an eps makes the update follow the gradient's scale.
SETTINGS = {"lr": 0.125, "eps": 0.5}


def build(kind, shard):
    module = nn.ParameterList([torch.ones(10, 9, dtype=torch.bfloat16), torch.ones(70)])
    model = gradbuf.DistributedDataParallel(module)
    scale = gradbuf.optim.DynamicLossScale(initial=4, growth_interval=3)
    options = {"shard": shard, "loss_scale": scale, "max_grad_norm": 5}
    if kind == "adamw":
        return model, gradbuf.optim.AdamW(model.parameters(), **SETTINGS, **options)
    inner = torch.optim.AdamW(model.parameters(), **SETTINGS)
    return model, gradbuf.optim.MixedPrecisionOptimizer(inner, **options)


def train(model, optimizer, steps):
    for step in steps:
        terms = (
            p.float().flatten() @ ((torch.arange(p.numel()) + step + dist.get_rank()) % 4.0)
            for p in model.parameters()
        )
        optimizer.scale_loss(sum(terms)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _parameters(function):
    def default(parameter):
        value = parameter.default
        plain = value is None or isinstance(value, (bool, int, float, str, tuple, torch.dtype))
        return "required" if value is parameter.empty else repr(value) if plain else "optional"

    parameters = inspect.signature(function).parameters.values()
    return {p.name: f"{p.kind.name} {default(p)}" for p in parameters}


def _is_ours(cls):
    return cls.__module__.startswith("gradbuf")


def public_surface():
    """Each name, with its parameters if it is a function."""
    surface = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found, path = getattr(module, name), f"{module.__name__}.{name}"
            surface[path] = _parameters(found) if inspect.isfunction(found) else {}
            for cls in filter(_is_ours, reversed(found.__mro__)) if inspect.isclass(found) else ():
                for key, member in (vars(cls).get("__annotations__", {}) | vars(cls)).items():
                    if key == "__init__" or not key.startswith("_"):
                        is_method = inspect.isfunction(member)
                        surface[f"{path}.{key}"] = _parameters(member) if is_method else {}
    return surface


def main(folder):
    dist.init_process_group("gloo")
    folder.mkdir(exist_ok=True)
    stored = {}
    for case, options in CASES.items():
        model, optimizer = build(*options)
        train(model, optimizer, range(2))
        stored[case] = {
            "objects": (model, optimizer),
            "weights": model.state_dict(),
            "state_dict": optimizer.state_dict(),
            "full_state_dict": optimizer.full_state_dict(),
        }
    torch.save(stored, folder / f"rank{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in public_surface().items())
        (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
