"""The memory of gradients and of sharded weights, and its layout."""

from gradbuf._buffers.aliasing import check_unshared_memory, is_dense
from gradbuf._buffers.grads import GradBuffer
from gradbuf._buffers.inventory import (
    Entry,
    Inventory,
    Selection,
    all_names,
    expert_names,
    names_of,
)
from gradbuf._buffers.layout import BucketCaps, BucketLayout, DefaultLayout, Layout, round_up
from gradbuf._buffers.region import Region
from gradbuf._buffers.shard import LocalTensor, Shard
from gradbuf._buffers.sharded_grad import ShardedGrad
from gradbuf._buffers.staged import StagedBuffer
from gradbuf._buffers.weights import WeightBuffer
