import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradbuf._buffers.layout import SHARD_ALIGNMENT, SLOT_ALIGNMENT, BucketCaps, plan

pytestmark = pytest.mark.cpu_only
MIB = 2**20 // 4


@settings(deadline=None, derandomize=True, database=None)
@given(
    numels=st.lists(st.integers(0, 5000) | st.integers(0, 2**33), max_size=30),
    caps=st.lists(st.integers(1, 2**24), min_size=1, max_size=3),
    taper=st.booleans(),
    world=st.integers(1, 9),
)
def test_slots_are_aligned_disjoint_and_in_reverse_order(numels, caps, taper, world):
    buckets = plan(dict(enumerate(numels)), BucketCaps(tuple(caps), taper), world)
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
        assert len(sizes) <= 1 or sum(sizes) <= max(caps)


def sizes_in_mib(caps):
    return [bucket.numel // MIB for bucket in plan(dict.fromkeys(range(80), MIB), caps, 2)]


def test_default_buckets_shrink_toward_both_ends_of_backward():
    assert sizes_in_mib(BucketCaps.from_mb(None, None)) == [1, 1, 4, 17, 25, 16, 8, 4, 2, 1, 1]


def test_a_list_of_caps_applies_from_the_start_and_its_last_repeats():
    assert sizes_in_mib(BucketCaps.from_mb(None, [2, 30])) == [2, 30, 30, 18]
