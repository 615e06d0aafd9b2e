"""The examples run as scripts, on small input with something to learn."""

import gzip
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import paramhub as ph

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def figure(monkeypatch, capsys):
    """Runs an example with one worker, in this process: a new one would take longer to import torch than to train."""

    def run_here(cluster, function, *arguments, **options):
        with cluster.connect() as worker:
            return [function(worker, *arguments)]

    def run(script, label, *arguments):
        monkeypatch.setattr(ph.Cluster, "run", run_here)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "--workers", "1"])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return float(re.search(rf"{label} ([\d.]+)", capsys.readouterr().out)[1])

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize("command", ["deepfm.py", "dlrm.py --numeric hour"])
def test_a_click_model_learns_an_interaction(figure, tmp_path, command):
    script, *options = command.split()
    for name, count in ("train.csv", 16_000), ("test.csv", 500):
        pairs = np.random.default_rng(count).integers(10, size=(count, 2))
        lines = (f"{(user + item) % 2},u{user},i{item},{user % 3}\n" for user, item in pairs)
        (tmp_path / name).write_text("click,user,item,hour\n" + "".join(lines))
    assert figure(script, "test AUC", tmp_path / "train.csv", tmp_path / "test.csv", *options) > 0.95


def test_two_towers_learn_which_items_go_together(figure, tmp_path):
    """Each user rates 15 of the 20 items of one taste. All 200 items are about equally popular."""
    random = np.random.default_rng(0)
    rows = [(user, user % 10 * 20 + item, 5, 0) for user in range(300) for item in random.permutation(20)[:15]]
    np.savetxt(tmp_path / "ratings.csv", rows, "%d", ",", header="user,item,rating,time")
    assert figure("two_tower.py", "two towers: recall@10", tmp_path / "ratings.csv", "--epochs", 3) > 0.9


def test_fashion_mlp_learns_patterns(figure, tmp_path):
    random = np.random.default_rng(0)
    patterns = random.integers(128, size=(10, 784))
    for part in "train", "t10k":
        labels = random.integers(10, size=500, dtype=np.uint8)
        images = (patterns[labels] + random.integers(128, size=(500, 784))).astype(np.uint8)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    assert figure("fashion_mlp.py", "test accuracy", tmp_path) > 0.95


def test_diloco_learns_a_sentence(figure, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 100)
    arguments = tmp_path / "text.txt", "--steps", "42", "--local-steps", "5", "--bits", "2"
    assert figure("diloco.py", "held-out loss", *arguments) < 1  # the characters' frequencies alone give 3


def test_the_excerpts_in_the_docs_are_lines_of_the_examples():
    lines = {line.strip() for script in EXAMPLES.glob("*.py") for line in script.read_text().splitlines()}
    page = (EXAMPLES.parent / "docs" / "pytorch.md").read_text()
    excerpts = "".join(re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)).splitlines()
    assert excerpts
    assert {line.strip() for line in excerpts} <= lines
