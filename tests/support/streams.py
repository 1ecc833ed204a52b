"""Puts a program's parts on streams that nothing but gradbuf orders."""

import contextlib

import simulator
import torch


def new_streams(rank, count):
    """All work so far is over, so they are ordered after it and after nothing later."""
    torch.accelerator.synchronize()
    return [torch.Stream(rank.device) for _ in range(count)]


def give_hooks_streams(module, streams):
    """A hook runs on the stream under which its accumulator was made. Keep the result."""
    keep = []
    for index, param in enumerate(module.parameters()):
        with streams[index % len(streams)]:
            trainable = param.requires_grad
            keep.append(param.requires_grad_().view_as(param))
            param.requires_grad_(trainable)
    return keep


def allocate_on_every_stream(rank):
    """Memory that was freed too early is handed out again. torch's pool has 64 streams at most."""
    for stream in [torch.Stream(rank.device) for _ in range(64)]:
        with stream:
            torch.full((1024,), torch.nan, device=rank.device)


def hold_up(rank):
    """A GPU is too quick to show a missing wait, unless the current stream has much to do first."""
    if rank.device.type == "cuda":
        torch.cuda._sleep(20_000_000)


def with_power_sgd(test):
    """torch's hook frees its copy of a bucket while a callback's stream may still subtract it."""
    return simulator.excusing("reuse", "by aten::sub on")(test)


@contextlib.contextmanager
def no_host_waits(rank):
    if rank.device.type == "sim":
        with simulator.no_host_waits():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
