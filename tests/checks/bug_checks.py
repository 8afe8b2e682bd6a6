"""Each bug that an exercise can plant shows in that exercise's run. `make test-bugs` runs these."""

import csv
from statistics import fmean

import pytest
from helpers import SCRIPTS
from students import files_of

from tools.exercises import bugs


def late_return(script, files):
    """The mean of the training episodes that end in the run's second half."""
    lines = bugs.logs_of_a_run(script, files)["monitor.csv"].splitlines()
    episodes = list(csv.DictReader(lines[1:]))
    return fmean(float(x["r"]) for x in episodes if 2 * int(x["step"]) > int(episodes[-1]["step"]))


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_bug_halves_the_reward_or_doubles_the_cost(script):
    files, returns = files_of(script, True), []
    print(f"\n{script}, healthy: {(healthy := late_return(script, files)):.0f}")
    for bug in bugs.BUGS[script]:
        code, _ = bugs.planted(script, files[f"{script}.py"], bug)
        returns.append(late_return(script, files | {f"{script}.py": code}))
        print(f"    {bug.trap}: {returns[-1]:.0f}")
    assert max(returns) < min(healthy / 2, healthy * 2)
