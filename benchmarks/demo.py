"""`paramhub demo` beside another checkout's, by turns and with warm caches.

    git worktree add ../before ba73684
    python benchmarks/demo.py ../before/src [--repeats 3]

The exit status is 1 unless this checkout trains 1.5 times as many examples a second, at an AUC within 0.001.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def demo(source: Path) -> tuple[float, float]:
    """The examples a second and the AUC."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": str(source.resolve())}
        command = [sys.executable, "-m", "paramhub", "demo"]
        printed = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, check=True
        ).stdout
    speed, auc = (re.search(rf"^{name} +(\S+)", printed, re.MULTILINE)[1] for name in ("examples per second", "AUC"))
    return float(speed.replace(",", "")), float(auc)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the src folder of the other checkout")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sources = {"this": Path(__file__).parents[1] / "src", "other": arguments.other}
    turns = [[demo(source) for source in sources.values()] for _ in range(arguments.repeats + 1)][1:]  # 0 compiles
    medians = []
    for name, runs in zip(sources, zip(*turns, strict=True), strict=True):
        medians.append([statistics.median(figures) for figures in zip(*runs, strict=True)])
        print(
            f"{name:6} AUC {medians[-1][1]:.4f}, examples a second: {', '.join(f'{speed:,.0f}' for speed, _ in runs)}"
        )
    (speed, auc), (other_speed, other_auc) = medians
    print(f"{speed / other_speed:.2f} times as fast, at least 1.5")
    sys.exit(speed < 1.5 * other_speed or auc < other_auc - 0.001)
