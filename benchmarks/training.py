"""`paramhub train --model linear` beside Vowpal Wabbit: one pass over the same rows, from file to saved model.

    pip install vowpalwabbit
    python benchmarks/training.py [--rows 10000000] [--repeats 3] [--folder DIR]

The rows are a synthetic click log: ten columns of ids, from 7 to a million values each, with power-law frequencies
and labels from a logistic model. Each program gets them in its own format, runs as a new process on the same cores,
and takes its turn after the other. Times are medians. Memory is the peak sum of all its processes' proportional set
sizes. It is read in a run of its own, as reading it takes CPU from a program that uses every core. The exit status is
1 if a target is missed.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import psutil
import pyarrow as pa
from sklearn.metrics import roc_auc_score

VALUES = dict(zip("abcdefghij", [7, 24, 50, 200, 1000, 5000, 20_000, 50_000, 100_000, 1_000_000], strict=True))
TEST_ROWS = 200_000
PARAMHUB = [sys.executable, "-m", "paramhub"]
VW = [sys.executable, "-c", "import sys, vowpalwabbit; vowpalwabbit.Workspace(arg_list=sys.argv[1:]).finish()"]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def write_rows(stem: Path, rows: int, seed: int) -> np.ndarray:
    """Write STEM.csv and STEM.vw, and return the labels."""
    random, truth = np.random.default_rng(seed), np.random.default_rng(0)
    columns = {name: ((count + 1) ** random.random(rows)).astype(np.int32) - 1 for name, count in VALUES.items()}
    scores = sum(truth.normal(0, 0.4, count)[columns[name]] for name, count in VALUES.items()) - 1
    labels = (random.random(rows) < 1 / (1 + np.exp(-scores))).astype(np.int8)
    table = duckdb.from_arrow(pa.table({"label": labels, **columns}))
    table.write_csv(f"{stem}.csv")
    features = ", ".join(f"' {name}', {name}" for name in VALUES)
    table.project(f"concat(2 * label - 1, ' |', {features})").write_csv(f"{stem}.vw", header=False)
    return labels


def cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure(command: list, memory: bool) -> Cost:
    started, cpu_before, peak = time.perf_counter(), cpu_of_children(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while memory and process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.25)
        errors = process.communicate()[1]
        if process.returncode:
            sys.exit(errors)
    return Cost(time.perf_counter() - started, cpu_of_children() - cpu_before, peak / 1e6)


def train_paramhub(stem: Path, memory: bool = False) -> Cost:
    options = ["--model", "linear", "--epochs", "1", "--out", f"{stem}-model"]
    return measure([*PARAMHUB, "train", f"{stem}.csv", *options], memory)


def train_vw(stem: Path, memory: bool = False) -> Cost:
    # 24 bits, as the default 18 would make these features collide.
    options = ["--loss_function", "logistic", "-b", "24", "--quiet"]
    return measure([*VW, "-d", f"{stem}.vw", "-f", f"{stem}.vw-model", *options], memory)


def predictions(stem: Path, test: Path) -> dict[str, np.ndarray]:
    ours = subprocess.run([*PARAMHUB, "predict", f"{stem}-model", f"{test}.csv"], capture_output=True, check=True)
    subprocess.run([*VW, "-t", "-i", f"{stem}.vw-model", "-d", f"{test}.vw", "-p", f"{test}.p", "--quiet"], check=True)
    return {"paramhub": np.array(ours.stdout.split(), float), "vw": np.loadtxt(f"{test}.p")}


def compare(folder: Path, rows: int, repeats: int) -> bool:
    full, tenth, test = folder / "full", folder / "tenth", folder / "test"
    write_rows(full, rows, seed=1)
    write_rows(tenth, rows // 10, seed=2)
    labels = write_rows(test, TEST_ROWS, seed=3)
    train_paramhub(test)  # compiles the kernels, if this is the first run
    runs = [partial(train_paramhub, full), partial(train_vw, full), partial(train_paramhub, tenth)]
    peaks = [run(memory=True).megabytes for run in runs]
    turns = [[run() for run in runs] for _ in range(repeats)]
    medians = (Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*turns, strict=True))
    ours, vw, small = (cost._replace(megabytes=peak) for cost, peak in zip(medians, peaks, strict=True))
    auc = {name: roc_auc_score(labels, scores) for name, scores in predictions(full, test).items()}

    print(f"{'':24}{'rows':>12}{'seconds':>9}{'CPU s':>7}{'MB':>7}{'AUC':>8}")
    for name, count, cost, quality in [
        ("paramhub", rows, ours, f"{auc['paramhub']:.4f}"),
        (f"Vowpal Wabbit {version('vowpalwabbit')}", rows, vw, f"{auc['vw']:.4f}"),
        ("paramhub", rows // 10, small, ""),
    ]:
        print(f"{name:24}{count:12,}{cost.seconds:9.1f}{cost.cpu_seconds:7.1f}{cost.megabytes:7.0f}{quality:>8}")
    faster, growth = vw.seconds / ours.seconds, ours.seconds / small.seconds
    more_memory = ours.megabytes / small.megabytes
    targets = {
        f"speed against Vowpal Wabbit: {faster:.2f}, at least 1.5": faster >= 1.5,
        f"AUC against Vowpal Wabbit: {auc['paramhub'] - auc['vw']:+.4f}, at least 0": auc["paramhub"] >= auc["vw"],
        f"time for ten times the rows: {growth:.2f}, at most 11": growth <= 11,
        f"memory for ten times the rows: {more_memory:.2f}, at most 1.5": more_memory <= 1.5,
    }
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    return all(targets.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where the data goes for the time of the run: about 1 GB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        sys.exit(not compare(Path(scratch), arguments.rows, arguments.repeats))
