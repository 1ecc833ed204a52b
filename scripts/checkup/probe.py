"""One rank of the test of whether ranks can share a device. It uses nothing of gradbuf's."""

import sys

import torch
import torch.distributed as dist


def main(kind: str) -> None:
    device = torch.device(kind, None if kind == "cpu" else 0)
    if kind != "cpu":
        torch.accelerator.set_device_index(0)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    world = dist.get_world_size()
    # gradbuf makes communicators of its own, so one is not enough.
    for group in (dist.group.WORLD, dist.new_group()):
        values = torch.full((2**18,), dist.get_rank() + 1.0, device=device)
        dist.all_reduce(values, group=group)
        if not values.eq(world * (world + 1) / 2).all():
            sys.exit("The all-reduce gave a wrong sum.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
