"""The NumPy examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.slow]


def output_of(script, folder):
    command = [sys.executable, EXAMPLES / script]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_mlp_reads_digits(tmp_path):
    (accuracy,) = re.findall(r"accuracy ([\d.]+)", output_of("digits_mlp.py", tmp_path))
    assert float(accuracy) >= 0.96


def test_every_sync_mode_reaches_the_target_and_only_backups_drop_steps(tmp_path):
    lines = re.findall(r"(\S+) +loss ([\d.]+) .* (\d+) dropped", output_of("sync_modes.py", tmp_path))
    assert len(lines) == 4
    assert all(float(loss) <= 0.02 for _, loss, _ in lines)
    assert [mode for mode, _, dropped in lines if int(dropped)] == ["BSP(backups=1)"]
    assert (tmp_path / "sync_modes.png").read_bytes().startswith(b"\x89PNG")
