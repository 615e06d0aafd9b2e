"""`train` and `predict` from end to end, on data whose truth is known."""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import paramhub as ph
from paramhub._cli import app
from paramhub.tabular._data.scratch import Scratch


def write(name, header, *columns):
    lines = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    Path(name).write_text("\n".join([header, *lines]) + "\n")


def orders(rows, seed):
    """Bought if city and item have the same parity, which no linear model can learn, or if the amount is huge."""
    random = np.random.default_rng(seed)
    city, item, amount = (
        random.integers(6, size=rows),
        random.integers(6, size=rows),
        random.integers(30_000, size=rows),
    )
    return ((city + item) % 2 == 0) | (amount > 27_000), city, item, amount


def test_train_then_predict(command):
    bought, city, item, amount = orders(600, seed=0)
    by_label = np.argsort(bought)
    write("a.csv", "bought,city,item,amount", *(column[by_label[:300]] for column in (bought, city, item, amount)))
    write("b.csv", "Amount,ITEM,city,bought", *(column[by_label[300:]] for column in (amount, item, city, bought)))
    bought, city, item, amount = orders(333, seed=1)
    write("test.csv", "bought,city,item,amount", 2 * bought - 1, city, item, amount)
    options = ["--label", "bought", "--numeric", "amount", "--servers", 2, "--epochs", 12, "--json"]
    trained = command("train", "a.csv", "b.csv", "--test", "test.csv", "--out", "model", *options)
    assert trained.figures["rows"] == 600
    assert trained.figures["examples_per_second"] > 0
    assert trained.figures["auc"] > 0.97
    assert "Read as numbers: amount" in trained.err
    assert "Epoch 2: held-out logloss" in trained.err
    assert "worker 1" in Path("model/report.html").read_text().lower()

    write("new.csv", "item,note,amount,city", item / 1.0, bought, amount, city)
    predictions = command("predict", "model", "new.csv").numbers
    assert roc_auc_score(bought, predictions) == pytest.approx(trained.figures["auc"])
    assert log_loss(bought, predictions) == pytest.approx(trained.figures["logloss"])

    write("unseen.csv", "city,item,amount", ["", *"abcdef"], [1] * 7, [5] * 7)
    unseen = command("predict", "model", "unseen.csv")
    assert unseen.numbers.tolist() == [unseen.numbers[0]] * 7
    assert "100% of the values in column 'city' are unknown" in unseen.err

    description = json.loads(Path("model/model.json").read_text())
    for text, message in [(json.dumps(description | {"version": 3}), "format version 3"), ("{", "is damaged")]:
        Path("model/model.json").write_text(text)
        assert message in command("predict", "model", "new.csv", fails=True).err


def test_regression_on_raw_scales_follows_the_documented_formula(command):
    random = np.random.default_rng(0)
    kind, year, size = random.integers(3, size=400), random.integers(1990, 2020, 400), random.uniform(0, 30_000, 400)
    price = 1e6 + 5000 * kind + 300 * year + size
    rows = [f"{y} {k}:1 8:{a} 9:{b}\n" for y, k, a, b in zip(price, kind, year, size, strict=True)]
    Path("train").write_text("".join(rows[:300]))
    Path("test").write_text("".join(rows[300:]))
    options = ["--model", "linear", "--sync", "ssp:1", "--epochs", 15, "--json"]
    figures = command("train", "train", "--test", "test", "--out", "model", *options).figures
    assert figures["rmse"] < 0.05 * price.std()

    tables, target = ph.load("model"), json.loads(Path("model/model.json").read_text())["target"]
    ids = ph.hash_ids([[str(index), "8", "9"] for index in kind[300:]])
    centre, scale = np.moveaxis(tables["scaling"].pull(ids, missing="zeros"), -1, 0)
    x = (np.column_stack([np.ones(100), year[300:], size[300:]]) - centre) / np.where(scale > 0, scale, 1)
    scores = tables["weights"].pull([0])[0, 0] + (tables["weights"].pull(ids)[..., 0] * x).sum(axis=1)
    by_hand = target["centre"] + target["scale"] * scores
    np.testing.assert_allclose(command("predict", "model", "test").numbers, by_hand, atol=0.1)


@pytest.mark.slow
def test_a_changed_file_is_learned_afresh_and_one_class_has_no_auc(command):
    write("test.csv", "label,colour", ["yes"], ["red"])
    options = ["--test", "test.csv", "--out", "model", "--checkpoints", "saves", "--epochs", 1, "--json"]
    predictions = []
    for labels in (["yes", "no"], ["no", "yes"]):
        write("rows.csv", "label,colour", labels * 50, ["red", "blue"] * 50)
        trained = command("train", "rows.csv", *options)
        predictions.append(command("predict", "model", "test.csv").numbers[0])
    assert predictions[0] > 0.75 > 0.25 > predictions[1]
    assert "starting afresh" in trained.err
    assert "add --init-from model" in trained.err
    assert trained.figures["auc"] is None
    assert "only one class" in trained.figures["auc_undefined_because"]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_model(command, tmp_path, monkeypatch):
    write("rows.csv", "label,city,item,amount", *orders(6000, seed=0))
    train = ["train", "rows.csv", "--numeric", "amount", "--epochs", "4"]
    command(*train, "--out", "unbroken")
    train += ["--out", "resumed", "--checkpoints", "saves"]
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with subprocess.Popen([sys.executable, "-m", "paramhub", *train], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Epoch 2") for line in process.stderr)
        Scratch().close()
        assert len(list(tmp_path.glob("paramhub-data-*"))) == 1  # a live run keeps its shuffled copy
        process.kill()
        process.stderr.read()  # ends when its workers have gone too
    assert "Resuming from the checkpoint" in command(*train, "--servers", 2).err
    assert not list(tmp_path.glob("paramhub-data-*"))
    assert command("predict", "resumed", "rows.csv").out == command("predict", "unbroken", "rows.csv").out


GOOD = "label,a\n" + "0,x\n1,y\n" * 5
MISTAKES = [
    (GOOD + "2,z\n", [], "rows.csv, line 12: the label 2 is neither 0 nor 1"),
    ("label,a\n" + "1,x\n2,y\n" * 5 + "3,z\n", ["--task", "binary"], "line 12: the label 3 is neither 1 nor 2"),
    ("label,a\nM,x\nB,y\n", ["--positive", "X"], "whose labels are 'B' and 'M'"),
    ("label,a\nM,x\nB,y\n", ["--task", "regression"], "line 2: 'M' in column 'label' is no label"),
    ("label,a\nM,x\nB,y\n", ["--test", "bad.csv"], "bad.csv, line 2: '1' in column 'label' is no label"),
    ("label,a,w\n1,x,1\n0,y,-1\n", ["--weight", "w"], "line 3: '-1' in column 'w' is no weight"),
    ("label,a,w\n1,x,0\n0,y,0\n", ["--weight", "w"], "every weight is 0"),
    (GOOD, ["--validation", "bad.csv"], "bad.csv, line 3: the label 7"),
    (GOOD, ["--encoding", "klingon"], "--encoding 'klingon' is unknown"),
    (GOOD, ["--lr", "nan"], "lr must be finite"),
    (GOOD, ["--model", "linear", "--factors", "4"], "has no factors"),
    (GOOD, ["--init-from", "."], "has no model.json"),
    ("label,a\n1,x\n1,y\n", [], "every label is 1"),
    ("label,a\n" + "1.5,x\n2,y\n" * 6 + "21,Total\n", [], "rows.csv, line 14: the label 21 is the sum of all above"),
    ("y,a\n1,x\n0,y\n", [], "--label NAME"),
    (GOOD, ["--test", "bad.csv"], "bad.csv, line 3: the label 7"),
    (GOOD, ["--test", "absent.csv"], "absent.csv: No such file"),
    (GOOD, ["--ignore", "b"], "no column 'b'"),
    (GOOD, ["--numeric", "a"], "rows.csv, line 2: 'x' in column 'a'"),
    (GOOD, ["--sync", "ssp"], "--sync must be"),
    (GOOD, ["--workers", "0"], "--workers"),
    (GOOD, ["--out", "."], "holds files that are no saved model"),
    (GOOD, ["--out", "rows.csv"], "is a file"),
    (GOOD, ["--checkpoints", "model/saves"], "must lie outside"),
]


@pytest.mark.parametrize(("rows", "options", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_one_message_and_writes_nothing(command, rows, options, message):
    Path("rows.csv").write_text(rows)
    Path("bad.csv").write_text("label,a\n1,x\n7,y\n")
    failed = command("train", "rows.csv", "--out", "model", *options, fails=True)
    assert message in failed.err
    assert not failed.out
    assert sorted(path.name for path in Path().iterdir()) == ["bad.csv", "rows.csv"]


def test_the_version(command):
    assert command("--version").out == f"paramhub {importlib.metadata.version('paramhub')}\n"


def test_predict_needs_a_trained_model(command):
    assert "has no model.json" in command("predict", ".", "rows.csv", fails=True).err


@pytest.mark.parametrize("name", [entry.name or entry.callback.__name__ for entry in app.registered_commands])
def test_every_help_has_an_example(command, name):
    assert f"paramhub {name}" in command(name, "--help").out.partition("Example")[2]


@pytest.mark.slow
def test_a_model_that_spills_is_the_same(command):
    random = np.random.default_rng(0)
    write("a.csv", "y,user", random.integers(2, size=4000), [f"u{each}" for each in random.integers(1500, size=4000)])
    options = ["a.csv", "--label", "y", "--epochs", 2, "--factors", 64, "--workers", 1]
    command("train", *options, "--out", "plain")
    command("train", *options, "--out", "spilled", "--memory-limit", "300kB", "--spill-dir", "spill")
    assert command("predict", "spilled", "a.csv").out == command("predict", "plain", "a.csv").out
    assert "Hit rate" in Path("spilled/report.html").read_text()
