"""What a release stored still opens, and what it offered is still there."""

import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import released
from support.ranks import on_ranks

pytestmark = [pytest.mark.cpu_only, pytest.mark.parametrize("release", ["fec1b6c"])]
POOL = "promises"
STORED = Path(__file__).parents[1] / "checkpoints"


@on_ranks(2)
@pytest.mark.parametrize("case", released.CASES)
@pytest.mark.parametrize("form", ["objects", "state_dict", "full_state_dict"])
def test_training_goes_on_from_what_was_stored(rank, release, case, form):
    stored = torch.load(STORED / release / f"rank{rank.index}.pt", weights_only=False)[case]
    if form == "objects":
        model, optimizer = stored[form]
        # An unpickled wrapper starts at its first use.
        model.zero_grad_buffer()
    else:
        model, optimizer = released.build(*released.CASES[case])
        model.load_state_dict(stored["weights"])
        optimizer.load_state_dict(stored[form])
    released.train(model, optimizer, range(2, 4))
    unbroken, its_optimizer = released.build(*released.CASES[case])
    released.train(unbroken, its_optimizer, range(4))
    torch.testing.assert_close(model.state_dict(), unbroken.state_dict())
    torch.testing.assert_close(*(o.full_state_dict()["state"] for o in (optimizer, its_optimizer)))
    assert optimizer.scaler.get_scale() == 8


# Every class that the release could put into a pickle, and that has moved since.
MOVED = {
    "gradbuf._ddp.DistributedDataParallel": "DistributedDataParallel",
    "gradbuf._engine.Settings": "Settings",
    "gradbuf._layout.BucketCaps": "BucketCaps",
    "gradbuf._parallel.Place": "ModelPosition",
    "gradbuf._report.BucketReport": "BucketReport",
    "gradbuf._report.Report": "Report",
    "gradbuf._slices.Slice": "Shard",
    "gradbuf.integrations._lightning_shared._Scaler": "FrameworkScaler",
    "gradbuf.integrations._routing.HostScaler": "FrameworkScaler",
    "gradbuf.optim._base.Options": "Options",
    "gradbuf.optim._scaler.DynamicLossScale": "DynamicLossScale",
}


def test_the_first_import_of_a_process_may_be_of_an_old_path(release):
    load = "import pickle; print(pickle.loads(b'cgradbuf._slices\\nSlice\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", load], text=True) == "Shard\n"


@pytest.mark.parametrize("path", MOVED)
def test_a_class_is_found_under_its_old_path(release, path):
    module, name = path.rsplit(".", 1)
    found = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert MOVED[path] in [cls.__name__ for cls in found.__mro__]


def positional(parameters):
    return [name for name, form in parameters.items() if form.startswith("POSITIONAL")]


def surface_of(rank):
    return released.public_surface()


def test_every_call_that_was_possible_still_is(pools, release):
    then = json.loads((STORED / release / "surface.json").read_text())
    # In a rank, since the frameworks change the process that imports them.
    (now,) = pools.run(1, surface_of)
    assert then.keys() <= now.keys()
    for name, old in then.items():
        new = now[name]
        assert positional(new)[: len(positional(old))] == positional(old), name
        for parameter, form in old.items():
            was_required = form.endswith("required")
            assert new[parameter] == form or (was_required and new[parameter].split()[0] in form), (
                name
            )
        added = (form for parameter, form in new.items() if parameter not in old)
        assert not any(f.endswith("required") and not f.startswith("VAR") for f in added), name


@pytest.mark.parametrize("name", ["DynamicLossScale", "Report", "BucketReport"])
def test_a_public_record_loads_under_weights_only(release, name):
    path = next(path for path in MOVED if path.endswith(f".{name}"))
    pickled = io.BytesIO(f"c{path.removesuffix(f'.{name}')}\n{name}\n.".encode())
    assert torch._weights_only_unpickler.load(pickled).__name__ == name
