"""The deterministic simulation. It replaces threads and sockets for good, so it runs in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SIMULATE = Path(__file__).parents[2] / "tools" / "simulate.py"
QUICKLY_FOUND = ["repeated_call", "no_catch_up", "forgotten_set_up", "lost_tasks"]
# Each with the first seed that shows it. If a change moves that seed, `--plant all --schedules 9000` finds the new one.
RARELY_FOUND = {"no_probe": 24, "early_piece": 305, "no_lease": 553, "masks_left": 907, "kept_points": 8162}


def simulate(*arguments):
    result = subprocess.run([sys.executable, SIMULATE, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("schedules", [100, pytest.param(400, marks=pytest.mark.slow)])
def test_random_schedules_hold_the_invariants(schedules):
    report = simulate(f"--schedules={schedules}")
    assert f"{schedules} schedules, 0 failed" in report
    for event in ("coordinators killed", "servers killed", "switches of the map", "with an undisturbed run"):
        assert event in report
    for event in ("resumes", "evaluations", "set-up calls left out", "lack of memory", "clusters closed", "clipped"):
        assert event in report


def test_a_server_that_spills_does_not_wait_for_a_snapshot_that_it_has_given_up():
    assert "1 schedules, 0 failed" in simulate("--replay=877")


@pytest.mark.slow
@pytest.mark.parametrize(("bug", "seed"), RARELY_FOUND.items())
def test_a_planted_bug_that_few_schedules_show_is_found(bug, seed):
    report = simulate(f"--plant={bug}", f"--first={seed}")
    assert f"{bug}: found by seed" in report
    assert "TypeError" not in report


def test_planted_bugs_are_found_and_a_seed_replays_one():
    report = simulate("--schedules=5000", "--plant", *QUICKLY_FOUND)
    found = re.findall(r"^(\w+): found by seed (\d+): (.*)", report, re.MULTILINE)
    assert len(found) >= len(QUICKLY_FOUND)
    assert "TypeError" not in report  # A bug that no longer fits the code would seem to be found.
    bug, seed, violation = found[-1]
    assert f"{bug}: found by seed {seed}: {violation}" in simulate(f"--plant={bug}", f"--replay={seed}")
