"""Tables of 16 bits in training, and of 16 or 8 bits or in mapped files for serving, against torch and NumPy."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import contents, in_threads, until

import paramhub as ph
from paramhub._store.formats import RowFormat

HALVES = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def nearest(values, dtype):
    return torch.tensor(np.asarray(values, np.float32)).to(getattr(torch, dtype)).float().numpy()


@HALVES
@pytest.mark.parametrize("dim", [1, 7, 16, 37])
def test_rounding_to_the_nearest_has_torchs_bits(dtype, dim):
    every = torch.arange(2**16).to(torch.int16).view(getattr(torch, dtype)).float().numpy()
    rng, format = np.random.default_rng(dim), RowFormat(dim, dtype)
    with np.errstate(all="ignore"):
        values = np.concatenate(
            [
                every,
                every / 2 + np.roll(every, 1) / 2,
                rng.integers(2**32, size=10**5, dtype=np.uint32).view(np.float32),
            ]
        )
    values = values[: len(values) // dim * dim].reshape(-1, dim)
    found, expected = format.unpack(format.pack(values)), nearest(values, dtype)
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    assert np.array_equal(found.view(np.int32)[~np.isnan(found)], expected.view(np.int32)[~np.isnan(found)])


@HALVES
@pytest.mark.parametrize("start", [1.0, -300.0, 3e-6])
def test_updates_far_below_a_step_of_the_type_add_up(worker, name, dtype, start):
    table, ids = worker.table(name, 21, ph.rules.Add(), ph.init.Constant(start), dtype=dtype), np.arange(1000)
    first, change = table.pull(ids), start * 1e-4
    for _ in range(100):
        table.push(ids, np.full((1000, 21), change))
        worker.step()
    moved = (rows := table.pull(ids)) - first
    assert np.array_equal(rows, nearest(rows, dtype))
    assert moved.mean() == pytest.approx(100 * change, rel=0.05)
    assert np.abs(np.corrcoef(moved.T) - np.eye(21)).max() < 0.15


@HALVES
def test_the_rule_works_in_float32_and_only_its_result_is_rounded(worker, name, dtype):
    rng, ids = np.random.default_rng(0), np.arange(300) * 7
    table = worker.table(name, 9, ph.rules.Adagrad(lr=0.1, eps=1e-8), ph.init.Normal(std=1), dtype=dtype)
    squares, relative = np.zeros((300, 9), np.float32), 2.0 ** -(7 if dtype == "bfloat16" else 10)
    for _ in range(4):
        before, grads = table.pull(ids), rng.standard_normal((300, 9), np.float32)
        table.push(ids, grads)
        worker.step()
        squares += grads * grads
        np.testing.assert_allclose(table.pull(ids), before - 0.1 * grads / np.sqrt(squares), relative, 1e-6)
    assert table.compute(ph.functions.sum, slot=0) == pytest.approx(squares.sum(dtype=np.float64), rel=1e-6)


@HALVES
def test_storing_an_id_does_not_change_its_row(worker, name, dtype):
    for options in ({}, {"min_count": 2}):
        table = worker.table(f"{name}{options}", 5, ph.rules.Add(), ph.init.Normal(), dtype=dtype, **options)
        before = table.pull(ids := np.arange(50))
        for _ in range(2):
            table.push(ids, np.zeros((50, 5)))
            worker.step()
        assert len(table) == 50
        assert np.array_equal(table.pull(ids), before)
        assert np.array_equal(before, nearest(before, dtype))


def test_what_float16_cannot_hold_is_refused(worker, name):
    table = worker.table(name, 2, ph.rules.Add(), dtype="float16")
    table.assign([1], [[0.1, 60_000]])
    for write in (lambda: table.assign([2], [[0, -70_000]]), lambda: table.compute(ph.functions.scale, 2.0)):
        with pytest.raises(ValueError, match="float16, which ends at ±65504"):
            write()
    assert contents(table) == {1: nearest([0.1, 60_000], "float16").tolist()}
    with pytest.raises(ValueError, match="has dtype='float16'"):
        worker.table(name, dtype="bfloat16")
    with pytest.raises(ValueError, match="dtype must be"):
        worker.table("other", 2, ph.rules.Add(), dtype="int8")
    with pytest.raises(ValueError, match="too large for float16"):
        worker.table("other", 2, ph.rules.Add(), ph.init.Constant(1e5), dtype="float16")


def train(worker):
    tables = [
        worker.table(dtype, 13, ph.rules.Adam(lr=0.1), ph.init.Normal(), dtype=dtype)
        for dtype in ("float32", "bfloat16", "float16")
    ]
    for _ in range(5):
        rng = np.random.default_rng([worker.rank, worker.steps])
        for table in tables:
            table.push(ids := rng.integers(400, size=200), table.pull(ids) + rng.standard_normal((200, 13)))
        worker.step()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with ph.Cluster(2, 1) as cluster:
        in_threads(cluster, 2, train)
        cluster.save(path := tmp_path_factory.mktemp("narrow") / "model")
        return path, {name: contents(cluster[name]) for name in cluster}


def test_the_bits_are_the_same_on_other_servers_and_through_a_resize(saved):
    with ph.Cluster(2, 2, replicas=2, transport="tcp", balance_check=None) as cluster:
        in_threads(cluster, 2, train)
        cluster.resize(3)
        assert {name: contents(cluster[name]) for name in cluster} == saved[1]
        squares = cluster["bfloat16"].compute(ph.functions.sum, slot=1)
        cluster.load(saved[0])
        assert {name: contents(cluster[name]) for name in cluster} == saved[1]
        assert cluster["bfloat16"].compute(ph.functions.sum, slot=1) == pytest.approx(squares, rel=1e-9)


@HALVES
def test_the_saved_files_hold_16_bits_as_the_docs_say(saved, dtype):
    manifest = json.loads((saved[0] / "manifest.json").read_text())
    (parameter,) = (each for each in manifest["model"]["parameters"] if each["spec"]["dtype"] == dtype)
    arrays = load_file(saved[0] / manifest["model"]["parts"] / parameter["files"][0]["name"])
    assert (manifest["version"], arrays["rows"].dtype, arrays["state"].shape[1]) == (3, getattr(torch, dtype), 26)
    assert dict(zip(arrays["ids"].tolist(), arrays["rows"].tolist(), strict=True)) == saved[1][dtype]


def test_a_warm_start_may_change_the_type(saved, shared_cluster, worker):
    shared_cluster.load(saved[0], state=False)
    for name, dtype in (("float32", "bfloat16"), ("bfloat16", None)):
        expected = {key: nearest(row, dtype or "float32").tolist() for key, row in saved[1][name].items()}
        assert contents(worker.table(name, 13, ph.rules.SGD(lr=0.1), dtype=dtype)) == expected


def test_a_mapped_model_reads_as_a_loaded_one_even_after_its_files_are_removed(saved, tmp_path):
    mapped, loaded = ph.load(copy := shutil.copytree(saved[0], tmp_path / "copy"), mmap=True), ph.load(saved[0])
    shutil.rmtree(copy)
    for name, rows in saved[1].items():
        assert contents(mapped[name]) == rows
        assert np.array_equal(mapped[name].pull(ids := np.arange(-2000, 2000)), loaded[name].pull(ids))


def test_a_mapped_model_is_checked(saved, tmp_path):
    file = next(shutil.copytree(saved[0], tmp_path / "copy").rglob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(ph.CheckpointError, match=f"{file.name} is damaged"):
        ph.load(tmp_path / "copy", mmap=True)
    with pytest.raises(ValueError, match="does not go with dtype"):
        ph.load(saved[0], mmap=True, dtype="int8")


def as_served(rows, dtype):
    if dtype == "bfloat16":
        return nearest(rows, dtype)
    scales = np.abs(rows).max(1, keepdims=True) / np.float32(127)
    return np.rint(rows / np.where(scales > 0, scales, 1)) * scales


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_model_is_loaded_in_fewer_bits(saved, dtype):
    model = ph.load(saved[0], dtype=dtype)
    for name, rows in saved[1].items():
        assert np.array_equal(model[name].pull(list(rows)), as_served(np.float32(list(rows.values())), dtype))


@pytest.mark.parametrize(("trained", "served"), [("float32", "int8"), ("float16", "bfloat16"), ("bfloat16", None)])
def test_deltas_reach_a_follower_and_a_mapped_model(tmp_path, trained, served):
    rng, ids = np.random.default_rng(0), np.arange(60)
    with (
        ph.Cluster(1, 2, checkpoints=ph.Checkpoints(tmp_path, delta_seconds=0.02), balance_check=None) as cluster,
        cluster.connect() as worker,
        ph.follow(tmp_path, dtype=served) as follower,
    ):
        table = worker.table("t", 6, ph.rules.Adagrad(), dtype=trained)
        for step in range(1, 5):
            table.delete(rng.choice(ids, 10))
            table.push(rng.choice(ids, 30), rng.standard_normal((30, 6)))
            worker.step()
            until(lambda: f"at round {step}>" in repr(follower))  # noqa: B023
            with follower.read() as model:
                rows = table.pull(ids)
                assert np.array_equal(model["t"].pull(ids), as_served(rows, served) if served else rows)
        assert contents(ph.load(tmp_path, mmap=True)["t"]) == contents(table)
