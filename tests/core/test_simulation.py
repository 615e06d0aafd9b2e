"""The deterministic simulation. It replaces threads and sockets for good, so it runs in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

SIMULATE = Path(__file__).parents[2] / "tools" / "simulate.py"


def simulate(*arguments):
    result = subprocess.run([sys.executable, SIMULATE, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_random_schedules_hold_the_invariants():
    report = simulate("--schedules=200")
    assert "200 schedules, 0 failed" in report
    for event in ("coordinators killed", "servers killed", "switches of the map", "with an undisturbed run"):
        assert event in report


def test_planted_bugs_are_found_and_a_seed_replays_one():
    found = re.findall(r"^(\w+): found by seed (\d+): (.*)", simulate("--plant=all"), re.MULTILINE)
    assert len(found) == 3
    bug, seed, violation = found[-1]
    assert f"{bug}: found by seed {seed}: {violation}" in simulate(f"--plant={bug}", f"--replay={seed}")
