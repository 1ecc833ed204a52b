"""Buckets leave while backward is still running."""

import pytest
import torch
from support.oracle import (
    Stack,
    Twins,
    after_opening_message,
    batch,
    collectives_of,
    in_backward,
    loss_of,
    wrap,
)
from support.ranks import on_ranks


def collectives_before_layer_0(rank, route_of, reentrant=False, steps=4):
    """Counts at the process group itself, from a node that runs before layer 0's backward."""
    twins = Twins(rank, Stack(), "late")
    counts = []

    def program(model, step):
        before = collectives_of(twins.wrapped)
        count = lambda: counts.append(collectives_of(twins.wrapped) - before)  # noqa: E731
        x = model(batch(rank, step), [0], reentrant)
        x = in_backward(x, count) if model is twins.wrapped else x
        loss_of(model(x, route_of(step), reentrant)).backward()

    return twins.train(program, steps), counts


@on_ranks(2, 3)
def test_buckets_leave_while_parameters_are_unused(rank):
    reports, counts = collectives_before_layer_0(rank, lambda step: [1 + (step + rank.index) % 4])
    # The probe is a custom Function, which could hide parameters, so the first step is cautious.
    assert counts[1:] == [5, 5, 5]
    assert not any(report.late for report in reports)


@on_ranks(2)
def test_the_first_step_overlaps_when_nothing_can_be_hidden(rank):
    model = wrap(Stack().to(rank.device))
    loss_of(model(batch(rank), [0, 1 + rank.index])).backward()
    assert all(bucket.left_early for bucket in model.report().buckets)


@on_ranks(2, 3)
def test_reentrant_checkpointing_overlaps_from_the_second_step(rank):
    reports, counts = collectives_before_layer_0(rank, lambda step: [1, 2, 2, 3, 4, 5], True)
    assert counts == [0, 5, 5, 5]
    assert not any(report.late for report in reports)


@on_ranks(2)
def test_a_dropped_checkpointed_layer_does_not_hold_up_the_rest(rank):
    def route_of(step):
        return [layer for layer in range(1, 6) if step == 0 or layer != 2 + (step + rank.index) % 4]

    reports, counts = collectives_before_layer_0(rank, route_of, True)
    assert counts == [0, 5, 5, 5]
    assert not any(report.late for report in reports)


@on_ranks(2)
def test_the_order_of_backward_is_learned(rank):
    model = wrap(Stack().to(rank.device))
    orders = []
    for step in range(2):
        loss_of(model(batch(rank, step), [3, 5, 0, 4, 1, 2])).backward()
        orders.append([int(b.parameters[0].split(".")[1]) for b in model.report().buckets])
    assert orders == [[5, 4, 3, 2, 1, 0], [2, 1, 4, 0, 5, 3]]


@on_ranks(2)
def test_two_wrappers_both_overlap(rank):
    first, second = (wrap(Stack().to(rank.device)) for _ in range(2))
    for step in range(2):
        loss_of(after_opening_message(first, first(second(batch(rank, step))))).backward()
    assert all(bucket.left_early for model in (first, second) for bucket in model.report().buckets)


@on_ranks(2)
def test_the_report_names_what_held_a_bucket_back(rank):
    model = wrap(Stack(dtype=torch.bfloat16).to(rank.device))
    assert model.report().syncs == 0
    loss_of(model(batch(rank), [0, 1, 2, 3, 4], reentrant=True)).backward()
    report = model.report()
    assert (report.syncs, report.world_size, report.collectives) == (1, 2, 8)
    assert report.unused == ("layers.5.weight", "layers.5.bias")
    assert report.buckets[0].parameters == ("layers.5.bias", "layers.5.weight")
    assert report.buckets[0].held_back_by == "layers.5.weight"
    assert not report.buckets[0].left_early
    assert report.buffer_bytes == sum(bucket.nbytes for bucket in report.buckets) == 6 * 256 * 4
    assert report.cast_bytes == 5 * 72 * 2
    assert report.exposed_ms > 0
    assert "0 of 6 buckets left before backward ended" in str(report)
    assert "unused: layers.5.weight, layers.5.bias\nlate: none" in str(report)


@pytest.mark.cpu_only
@on_ranks(2)
def test_buckets_appear_by_name_in_the_profiler(rank):
    model = wrap(Stack())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss_of(model(batch(rank))).backward()
    names = {event.name for event in profile.events()}
    assert "gradbuf::bucket 0 (layers.5.bias .. layers.5.weight)" in names
    assert sum(name.startswith("gradbuf::bucket") for name in names) == 6
