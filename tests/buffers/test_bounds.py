"""Where buckets are cut when some tensors must stay whole. No ranks are needed."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradbuf._buffers import BucketCaps, DefaultLayout
from gradbuf._buffers.bounds import cut_buckets, even_bounds, rank_at

pytestmark = pytest.mark.cpu_only


def plan_of(layout, numels, world):
    params = {slot: torch.empty(numel, device="meta") for slot, numel in numels.items()}
    return layout.plan(params, world)


@settings(deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 3000), st.booleans()), min_size=2, max_size=20),
    st.integers(1, 9),
    st.sampled_from([0.001, 0.02, 1]),
)
def test_no_whole_tensor_is_cut_and_a_later_segment_moves_nothing(tensors, world, cap):
    numels = {slot: numel for slot, (numel, _) in enumerate(tensors)}
    whole = {slot: numel for slot, (numel, kept) in enumerate(tensors) if kept}
    halves = [dict(list(numels.items())[half::2]) for half in range(2)]
    first, second = (plan_of(BucketCaps.from_mb(cap, None), half, world) for half in halves)
    cuts = cut_buckets([first, second], whole, world)
    assert cuts[: len(first)] == cut_buckets([first], whole, world)
    for bucket, bounds in zip(first + second, cuts, strict=True):
        assert (len(bounds), bounds[0], bounds[-1]) == (world + 1, 0, bucket.numel)
        assert list(bounds) == sorted(bounds)
        if whole.keys().isdisjoint(bucket.slots):
            assert bounds == even_bounds(bucket.numel, world)
        for slot, offset in zip(bucket.slots, bucket.offsets, strict=True):
            holder = rank_at(bounds, offset)
            assert bounds[holder] <= offset <= offset + whole.get(slot, 0) <= bounds[holder + 1]


def gpt2_block(width=1600):
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [tensor for shape in shapes for tensor in (shape, shape[:1])] + [(width,)] * 4


def llama_block(width=4096, hidden=14336):
    attention = [(width, width), (1024, width), (1024, width), (width, width)]
    return [*attention, *[(hidden, width)] * 3, (width,), (width,)]


MODELS = {
    "GPT-2 XL": [(50257, 1600), *48 * gpt2_block()],
    "Llama 8B": [(128256, 4096), *32 * llama_block(), (128256, 4096)],
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("world", [2, 3, 8, 16, 32])
@pytest.mark.parametrize("on_device", [False, True])
def test_the_busiest_rank_is_within_15_percent_of_the_mean(model, world, on_device):
    """Muon has the blocks' matrices, and the embeddings are sliced."""
    shapes = dict(enumerate(map(torch.Size, MODELS[model])))
    whole = {slot: s.numel() for slot, s in shapes.items() if len(s) == 2 and s[0] < 50000}
    plan = plan_of(DefaultLayout(on_device), {slot: s.numel() for slot, s in shapes.items()}, world)
    sizes = [
        [b - a for a, b in itertools.pairwise(cut)] for cut in cut_buckets([plan], whole, world)
    ]
    loads = torch.tensor(sizes).sum(0).double()
    assert loads.max() <= 1.15 * loads.mean()
