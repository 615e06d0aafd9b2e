"""The adapter's tests again, with the model on a device that is not the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "tests",
    [
        "test_torch_habits.py test_torch_embeddings.py test_torch_collection.py",
        "test_torch_state.py test_torch_schedules.py test_torch_optimizers.py test_torch_local_steps.py",
    ],
)
@pytest.mark.timeout(600)
def test_on_another_device(tests):
    """A process can register that device only once, and for good, so these get a process of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow"]
    environment = os.environ | {"ON_TOY_DEVICE": "1"}
    done = subprocess.run([*command, *tests.split()], cwd=HERE, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 30
