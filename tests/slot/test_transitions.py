"""A slot's states and a forecast's answers, with no ranks and no backward."""

import zlib
from pathlib import Path

import pytest
import torch

from gradbuf import _build

pytestmark = [pytest.mark.cpu_only, pytest.mark.heavy]

GRAD = torch.tensor([4.0, -8.0, 12.0])


@pytest.fixture(scope="module")
def probe():
    source = Path(__file__).with_name("probe.cpp")
    folder = _build.cached_build() / f"probe-{zlib.crc32(source.read_bytes()):08x}"
    return _build.Extension("probe_C", [source], ["-O0", "-fvisibility=hidden"], "a probe").load(
        folder
    )


def slot_after_a_local_pass(probe, dtype=torch.float32, grad=GRAD):
    param = torch.zeros(3, dtype=dtype, requires_grad=True)
    slot = probe.Slot(param, ranks=4)
    slot.open()
    slot.accumulate(grad, syncing=False)
    slot.publish(reduced=False)
    return param, slot


def test_a_local_pass_leaves_a_sum_that_grad_shows(probe):
    param, slot = slot_after_a_local_pass(probe)
    assert slot.state == "sum"
    assert torch.equal(param.grad, GRAD)
    assert param.grad.data_ptr() == slot.main_grad.data_ptr()


def test_dropping_grad_makes_the_slot_stale_and_the_first_write_overwrites(probe):
    param, slot = slot_after_a_local_pass(probe, grad=torch.full((3,), torch.nan))
    param.grad = None
    slot.open()
    assert slot.state == "stale"
    slot.accumulate(GRAD, syncing=False)
    assert slot.state == "sum"
    assert torch.equal(slot.main_grad, GRAD)


def test_a_stale_slot_that_gets_no_gradient_is_zero_filled(probe):
    param, slot = slot_after_a_local_pass(probe)
    param.grad = None
    slot.open()
    slot.prepare()
    assert slot.state == "divided"
    slot.publish(reduced=True)
    assert slot.state == "zero"
    assert param.grad is None
    assert not slot.main_grad.any()


@pytest.mark.parametrize("gradients", [0, 1, 2])
def test_a_sync_divides_the_whole_sum_once(probe, gradients):
    _, slot = slot_after_a_local_pass(probe)
    slot.open()
    for _ in range(gradients):
        slot.accumulate(GRAD, syncing=True)
        assert slot.state == "divided"
    slot.prepare()
    assert slot.state == "divided"
    assert torch.equal(slot.main_grad, GRAD * (1 + gradients) / 4)


def test_a_grad_that_was_kept_survives_the_next_pass(probe):
    param, slot = slot_after_a_local_pass(probe)
    kept, param.grad = param.grad, None
    slot.open()
    slot.accumulate(-GRAD, syncing=False)
    assert torch.equal(kept, GRAD)
    assert torch.equal(slot.main_grad, -GRAD)


def test_an_assigned_grad_replaces_the_sum(probe):
    param, slot = slot_after_a_local_pass(probe)
    param.grad = torch.ones(3)
    slot.open()
    assert slot.state == "sum"
    assert torch.equal(slot.main_grad, torch.ones(3))


def test_a_cast_gives_back_only_the_elements_that_were_edited(probe):
    fine = torch.tensor([1 + 2**-12, 2 + 2**-12, 3 + 2**-12])
    param, slot = slot_after_a_local_pass(probe, torch.bfloat16, fine)
    assert param.grad.tolist() == [1, 2, 3]
    param.grad[1] = 5
    slot.open()
    assert slot.main_grad.tolist() == [fine[0], 5, fine[2]]


def forecast_after(probe, hidden_gradients):
    forecast = probe.Forecast()
    for count in hidden_gradients:
        forecast.open(announced=False, cautious=False, direct=False)
        for _ in range(count):
            forecast.fire(in_opening_graph=False)
        forecast.close()
    forecast.open(announced=False, cautious=False, direct=False)
    return forecast


def test_an_announced_gradient_is_waited_for_until_its_own_graph_brings_it(probe):
    forecast = probe.Forecast()
    forecast.open(announced=True, cautious=False, direct=False)
    forecast.fire(in_opening_graph=False)
    assert forecast.wait == "firm"
    forecast.fire(in_opening_graph=True)
    assert forecast.wait == "no"


@pytest.mark.parametrize(
    ("cautious", "direct", "wait"),
    [(False, False, "no"), (True, False, "firm"), (False, True, "firm")],
)
def test_without_history_an_unannounced_parameter_waits_only_on_suspicion(
    probe, cautious, direct, wait
):
    forecast = probe.Forecast()
    forecast.open(announced=False, cautious=cautious, direct=direct)
    assert forecast.wait == wait


def test_as_many_hidden_gradients_are_expected_as_came_before(probe):
    forecast = forecast_after(probe, [2])
    waits = []
    for _ in range(2):
        forecast.fire(in_opening_graph=False)
        waits.append(forecast.wait)
    assert waits == ["guess", "no"]


def test_hidden_gradients_are_forgotten_after_sixteen_passes(probe):
    assert forecast_after(probe, [1] + [0] * 16).wait == "guess"
    assert forecast_after(probe, [1] + [0] * 17).wait == "no"


def test_a_guess_that_was_overtaken_wrongly_becomes_firm(probe):
    forecast = forecast_after(probe, [1])
    forecast.was_late()
    forecast.fire(in_opening_graph=False)
    forecast.close()
    forecast.open(announced=False, cautious=False, direct=False)
    assert forecast.wait == "firm"
