"""Random programs and histories give the results of plain torch. `make fuzz` runs many more."""

import collections

import torch
from hypothesis import HealthCheck, given, seed, settings
from support import histories
from support.history_run import live_through
from support.programs import programs, run


def test_random_programs(pools, request):
    wanted = request.config.getoption("--programs")
    tally = collections.Counter()

    @seed(request.config.getoption("--fuzz-seed"))
    @settings(max_examples=wanted, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(programs())
    def check(program):
        try:
            seen = pools.run(program.world, run, program=program)[0]
        except AssertionError as error:
            # Shrinking restarts the ranks at each failure, which takes long.
            print(f"after {tally['programs']} programs: {program}\n{error}", flush=True)
            raise
        tally.update(["programs", f"{program.world} ranks", program.setup, program.contract, *seen])

    check()
    print(dict(sorted(tally.items())))
    assert tally["programs"] >= wanted and tally["with late"] and tally["with unused"]


def test_random_histories(pools, request, tmp_path):
    first = 100_000 * request.config.getoption("--fuzz-seed")
    seeds = range(first, first + request.config.getoption("--histories"))
    tally = collections.Counter()
    for number in seeds:
        history = histories.draw(number)
        try:
            pools.run(history.world, live_through, seed=number, folder=tmp_path)
        except AssertionError:
            print(f"history {number}:", history, *enumerate(history.events), sep="\n", flush=True)
            raise
        tally.update(["histories", *(type(event).__name__ for event in history.events)])
        for event in history.events:
            tally["bf16 moments"] += getattr(event, "moments", None) == torch.bfloat16
            for mode in ("shard_grads", "whole_tensors"):
                tally[mode] += getattr(event, mode, False)
            tally["grad_norms"] += getattr(event, "asks_norms", False)
    print(dict(sorted(tally.items())))
    assert tally["Step"] >= len(seeds) and tally["Join"] and tally["WrapAgain"]
    assert all(
        tally[mode] for mode in ("bf16 moments", "grad_norms", "shard_grads", "whole_tensors")
    )
