"""Random programs give the gradients of unwrapped autograd. `make fuzz` runs many more."""

import collections

from hypothesis import HealthCheck, given, seed, settings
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
