"""A follower's status, switching it to another folder, and taking a folder back to an earlier round."""

import threading
import time

import pytest
from support import until
from typer.testing import CliRunner

import paramhub as ph
from paramhub._cli import app


def train(folder, rounds, amount=1, deltas=True):
    """After each round, the id 0 and the tensor have grown by `amount`, and the folder has that state."""
    saving = ph.Checkpoints(folder, every=4, keep=10, delta_seconds=0.01 if deltas else None)
    with ph.Cluster(1, checkpoints=saving) as cluster, cluster.connect() as worker:
        table, tensor = worker.table("t", 1, ph.rules.Add()), worker.tensor("w", [0], ph.rules.Add())
        for _ in range(rounds):
            table.push([0], [[amount]])
            tensor.push([amount])
            worker.step()
            if deltas or worker.steps % 4 == 0:
                until(lambda: round_in(folder) == cluster.status().round)


def round_in(folder):
    try:
        return ph.load(folder).round
    except ph.CheckpointError:
        return None


def value_of(follower):
    with follower.read() as model:
        assert model["t"].pull([0]).item() == model["w"].pull().item()
        return model["w"].pull().item()


def roll_back(folder, round):
    return CliRunner().invoke(app, ["rollback", str(folder), "--round", str(round)], catch_exceptions=False).stdout


@pytest.mark.parametrize(("deltas", "reached"), [(True, 6), (False, 4)])
def test_a_rollback_is_followed_and_resumed_and_deletes_nothing(tmp_path, deltas, reached):
    train(tmp_path, 10, deltas=deltas)
    files = sorted(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    with ph.follow(tmp_path) as follower:
        assert value_of(follower) == 10
        assert "at round 10; it had nothing later" in roll_back(tmp_path, 99)
        assert f"is at round {reached}; " in roll_back(tmp_path, 6)
        assert sorted(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()) == files
        assert ph.load(tmp_path / "set-aside" / "1" / "round-000000010").round == 10
        until(lambda: value_of(follower) == reached)
        train(tmp_path, 3, amount=100, deltas=deltas)
        until(lambda: value_of(follower) == reached + 300)
        assert "set-aside/2" in roll_back(tmp_path, 4)
        until(lambda: value_of(follower) == 4)


def test_a_rollback_that_cannot_be_made_changes_nothing(tmp_path):
    with pytest.raises(ph.CheckpointError, match="is no folder of checkpoints"):
        roll_back(tmp_path / "none", 1)
    train(tmp_path, 8, deltas=False)
    with pytest.raises(ph.CheckpointError, match="no state at or before round 3; its oldest is round-000000004"):
        roll_back(tmp_path, 3)
    with ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path)), pytest.raises(ph.CheckpointError, match="another job"):
        roll_back(tmp_path, 4)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["round-000000004", "round-000000008"]


def test_a_follower_tells_its_status_and_goes_to_other_folders_with_no_gap(tmp_path):
    def serve():
        while not stop.is_set():
            seen.add(value_of(follower))

    (link := tmp_path / "current").symlink_to("a")
    stop, seen = threading.Event(), set()
    with ph.follow(link) as follower:
        assert follower.status() == (None, None, None, {}, {})
        train(tmp_path / "b", 2, amount=10)
        began = time.time()
        train(tmp_path / "a", 2)
        until(lambda: follower.status().round == 2)
        with follower.read() as model:
            model["t"].pull([0, 0, 7])
            with pytest.raises(RuntimeError, match="inside"):
                follower.switch(tmp_path / "b")
        ended, status = time.time(), follower.status()
        assert (status.error, status.ids_read, status.ids_unknown) == (None, {"t": 3}, {"t": 1})
        assert 0 < status.age < time.time() - began
        assert follower.status().age > status.age

        (reader := threading.Thread(target=serve)).start()
        try:
            for target in ("nowhere", "b"):
                (tmp_path / "new").symlink_to(target)
                (tmp_path / "new").replace(link)
                until(lambda: "nowhere" in str(follower.status().error) if target == "nowhere" else 20 in seen)  # noqa: B023
            until(lambda: follower.status().error is None)
            assert follower.status().age > ended - began
            with pytest.raises(ph.CheckpointError, match="nowhere"):
                follower.switch(tmp_path / "nowhere")
            follower.switch(tmp_path / "a")
            assert (value_of(follower), reader.is_alive()) == (2, True)
        finally:
            stop.set()
            reader.join()
        assert seen == {2, 20}
        assert follower.status().ids_unknown == {"t": 1}
