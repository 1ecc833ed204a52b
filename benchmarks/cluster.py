"""A MODEL of a cluster: gradbuf's real bucket layouts, priced with NCCL's own estimates.

    python benchmarks/cluster.py

Nothing here is measured, and it needs no GPU. A sharded step reduce-scatters each bucket in fp32
and all-gathers its bf16 weights, each as a ring.

The latencies, the limits on bandwidth and the formula are those of NCCL 2.30.7 for Hopper, from
ncclTunerConstantsDefaults, ncclTopoTuneModel() and ncclTopoGetAlgoTime() in src/graph/tuning.cc.
The network, and the speed of backward, are assumptions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from results import Row, Table

from gradbuf._buffers import BucketCaps, BucketLayout, DefaultLayout, Layout
from gradbuf._comm.nodes import Placement
from gradbuf.integrations._megatron.layout import CoreLayout

RANKS = (64, 512, 1024)

# Assumed: 8 GPUs to a node, each with a link of 400 Gbit/s that two channels share.
RANKS_PER_NODE = 8
NODE_GB_PER_S = 400.0
CHANNELS = 16
# Assumed: backward takes 4 operations for each weight and token, at 400 TFLOP/s.
TOKENS = 4096
BACKWARD_MS_PER_WEIGHT = 4 * TOKENS / 400e9


@dataclass(frozen=True)
class Protocol:
    """Latencies are in microseconds."""

    base: float
    nvlink_hop: float
    network_hop: float
    network_overhead: float
    gb_per_s: float


PROTOCOLS = {
    "LL": Protocol(6.6, 0.6, 2.7, 1.0, min(20.4, 0.5 * NODE_GB_PER_S)),
    "LL128": Protocol(14.0, 1.9, 4.0, 1.0, min(CHANNELS * 36.7, 0.92 * NODE_GB_PER_S)),
    "Simple": Protocol(8.4, 3.4, 14.0, 3.0, NODE_GB_PER_S),
}


def ring_ms(nbytes: int, ranks: int) -> float:
    """A reduce-scatter or an all-gather, by the protocol that NCCL would expect to be fastest."""
    nodes = ranks // RANKS_PER_NODE

    def microseconds(p: Protocol) -> float:
        hops = (ranks - nodes) * max(p.nvlink_hop, p.network_overhead) + (nodes - 1) * p.network_hop
        return p.base + hops + nbytes * (ranks - 1) / ranks / (1000 * p.gb_per_s)

    return min(map(microseconds, PROTOCOLS.values())) / 1000


def gpt2(width: int, depth: int) -> list[int]:
    norm = [width, width]
    attention = [3 * width**2, 3 * width, width**2, width]
    mlp = [4 * width**2, 4 * width, 4 * width**2, width]
    return [50257 * width, 1024 * width, *depth * (norm + attention + norm + mlp), *norm]


def llama(width: int, depth: int, key_width: int, mlp_width: int, words: int) -> list[int]:
    attention = [width**2, width * key_width, width * key_width, width**2]
    block = [*attention, *3 * [width * mlp_width], width, width]
    return [words * width, *depth * block, width, words * width]


# The parameters' sizes, in the order of their registration. The first is the embedding.
MODELS = {
    "GPT-2 medium": gpt2(1024, 24),
    "GPT-2 XL": gpt2(1600, 48),
    "Llama 8B": llama(4096, 32, 1024, 14336, 128256),
}


@dataclass(frozen=True)
class Step:
    buckets: int
    collectives_ms: float
    last_bucket_ms: float
    exposed_ms: float
    """From the end of backward until all buckets are reduced, one after another."""


def exposed_ms(buckets: Sequence[BucketLayout], numels: Sequence[int], ranks: int) -> float:
    backward = link = 0.0
    for bucket in buckets:
        # The embedding's backward multiplies nothing.
        backward += BACKWARD_MS_PER_WEIGHT * sum(numels[slot] for slot in bucket.slots if slot)
        link = max(link, backward) + ring_ms(4 * bucket.numel, ranks)
    return link - backward


def step(layout: Layout, numels: Sequence[int], ranks: int) -> Step:
    params = (torch.empty(numel, dtype=torch.bfloat16, device="meta") for numel in numels)
    buckets = layout.plan(dict(enumerate(params)), ranks)
    total = sum(ring_ms(size * bucket.numel, ranks) for bucket in buckets for size in (4, 2))
    last = ring_ms(4 * buckets[-1].numel, ranks)
    return Step(len(buckets), total, last, exposed_ms(buckets, numels, ranks))


def layouts(ranks: int) -> dict[str, Layout]:
    return {
        "gradbuf": DefaultLayout(on_device=True),
        "Core's sizes": CoreLayout(10**6 * max(40, ranks), sharded=True, pad_for_bus=False),
        "bucket_cap_mb=25": BucketCaps.from_mb(25, None),
    }


def wire_ratio(ranks: int, sharded: bool, node_first: bool = True) -> float:
    """The bytes that leave a node with a 16-bit wire, over those with the fp32 wire."""
    placement = Placement.of([str(rank // RANKS_PER_NODE) for rank in range(ranks)], node_first)
    return placement.bytes_leaving(True, sharded) / placement.bytes_leaving(False, sharded)


def _bucket_rows(numels: Sequence[int], ranks: int) -> Iterator[Row]:
    steps = {name: step(layout, numels, ranks) for name, layout in layouts(ranks).items()}
    for name, one in steps.items():
        figures = {
            "buckets": one.buckets,
            "ms": one.collectives_ms,
            "ratio": one.collectives_ms / steps["Core's sizes"].collectives_ms,
            "last bucket, ms": one.last_bucket_ms,
            "exposed, ms": one.exposed_ms,
        }
        yield Row(f"{ranks:,} ranks, {name}", figures=figures)


def _wire_row(ranks: int) -> Row:
    figures = {
        name + suffix: wire_ratio(ranks, sharded, node_first)
        for suffix, node_first in (("", True), (", flat", False))
        for name, sharded in (("unsharded", False), ("sharded", True))
    }
    return Row(f"{ranks:,} ranks", figures=figures)


def tables() -> Iterator[Table]:
    for model, numels in MODELS.items():
        rows = [row for ranks in RANKS for row in _bucket_rows(numels, ranks)]
        title = f"MODELLED time in the collectives of a sharded step of {model}"
        yield Table("cluster", title, rows, note="The ratio's target is 1.0.")
    title = f"MODELLED bytes that leave a node of {RANKS_PER_NODE}, 16 bits over fp32"
    note = "The target is 0.55. Flat is without the sum within the node."
    yield Table("cluster", title, list(map(_wire_row, RANKS)), note=note)


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
