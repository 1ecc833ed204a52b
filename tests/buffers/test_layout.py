import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradbuf._buffers.layout import SHARD_ALIGNMENT, SLOT_ALIGNMENT, BucketCaps, DefaultLayout

pytestmark = pytest.mark.cpu_only
MIB = 2**20 // 4


def planned(layout, numels, world):
    return layout.plan(
        {slot: torch.empty(n, device="meta") for slot, n in enumerate(numels)}, world
    )


@settings(deadline=None, derandomize=True, database=None)
@given(
    numels=st.lists(st.integers(0, 5000) | st.integers(0, 2**33), max_size=30),
    caps=st.lists(st.integers(1, 2**24), min_size=1, max_size=3),
    taper=st.booleans(),
    world=st.integers(1, 9),
    default=st.sampled_from([None, None, DefaultLayout(), DefaultLayout(on_device=True)]),
)
def test_slots_are_aligned_disjoint_and_in_reverse_order(numels, caps, taper, world, default):
    buckets = planned(default or BucketCaps(tuple(caps), taper), numels, world)
    assert [slot for bucket in buckets for slot in bucket.slots] == list(range(len(numels)))[::-1]
    starts = itertools.accumulate((bucket.numel for bucket in buckets), initial=0)
    for bucket, start in zip(buckets, starts, strict=False):
        assert bucket.start == start
        assert bucket.numel % (SHARD_ALIGNMENT * world) == 0
        ends = [*bucket.offsets[1:], bucket.numel]
        for slot, offset, end in zip(bucket.slots, bucket.offsets, ends, strict=True):
            assert offset % SLOT_ALIGNMENT == 0
            assert offset + numels[slot] <= end
        sizes = [numels[slot] for slot in bucket.slots if numels[slot]]
        assert default or len(sizes) <= 1 or sum(sizes) <= max(caps)


def sizes_in_mib(layout, numels=80 * [MIB], world=2):
    return [bucket.numel // MIB for bucket in planned(layout, numels, world)]


def test_buckets_shrink_toward_both_ends_of_backward():
    for layout in (DefaultLayout(), BucketCaps.from_mb(25, None)):
        assert sizes_in_mib(layout) == [1, 1, 4, 17, 25, 16, 8, 4, 2, 1, 1]
    layers = 24 * [4 * MIB]
    assert planned(DefaultLayout(), layers, 2) == planned(BucketCaps.from_mb(25, None), layers, 2)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_bias_between_large_weights_joins_its_own(on_device):
    buckets = planned(DefaultLayout(on_device), 3 * [30 * MIB, 4096], 2)
    assert [bucket.slots for bucket in buckets] == [(5, 4), (3, 2), (1, 0)]


def test_on_a_device_the_default_grows_with_the_ranks():
    layout = DefaultLayout(on_device=True)
    assert sizes_in_mib(layout, 256 * [MIB], 8) == [48, 80, 80, 36, 12]
    assert sizes_in_mib(layout, 2048 * [MIB], 64) == [384, 640, 640, 288, 96]
    assert sizes_in_mib(layout, [200 * MIB, *100 * [MIB]], 8) == [52, 36, 12, 200]
    assert sizes_in_mib(layout, 96 * [MIB], 1024) == [64, 32]
    assert max(sizes_in_mib(DefaultLayout(True, copied=True), 300 * [64 * MIB], 1024)) == 1024
    assert max(sizes_in_mib(DefaultLayout(), 256 * [MIB], 64)) == 25


def test_a_list_of_caps_applies_from_the_start_and_its_last_repeats():
    assert sizes_in_mib(BucketCaps.from_mb(None, [2, 30])) == [2, 30, 30, 18]
