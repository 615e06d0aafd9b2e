"""Folders of checkpoints from their manifests alone: chains of deltas, pruning, faults of the disk, and the claim."""

import contextlib
import errno
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import fs
from support import until

import paramhub as ph
from paramhub._checkpoint import claim, folder, storage
from paramhub._client.shared_lock import SharedLock
from paramhub._core.spec import InitSpec, RuleSpec, TableSpec
from paramhub._protocol.saved import Lineage, Model, SavedParameter

TABLE = TableSpec("t", 1, RuleSpec("Add", {}, 0), "sum", InitSpec("normal", 0, 0), 0)


def begin(path, root, round=0, lineage=None, finite=True):
    parts = f"parts-{os.urandom(8).hex()}"
    folder.begin(path, parts, root)
    return Model(round, [round], 1, parts, [SavedParameter(TABLE, round, [], finite=finite)], lineage=lineage)


def checkpoint(root, round, lineage=None, finite=True):
    path = folder.checkpoint_path(root, round)
    folder.finish(path, begin(path, root, round, lineage and Lineage(*lineage), finite))


def delta(root, number, start, end):
    """Its round is its position, so that a state shows in both."""
    path = folder.delta_path(root, number)
    folder.finish(path, begin(path, root, end[1], Lineage(*end, number, *start)))


def state(root):
    model = folder.read(root)[1]
    assert model.round == model.lineage.position
    return model.lineage.history, model.lineage.position, model.lineage.deltas


def names(*path):
    return sorted(entry.name for entry in Path(*path).iterdir())


@pytest.fixture
def root(tmp_path):
    return str(tmp_path)


def test_a_chain_goes_through_checkpoints_resumes_and_unfinished_histories(root):
    checkpoint(root, 0, ("a", 0, 0))
    delta(root, 1, ("a", 0), ("a", 10))
    checkpoint(root, 25, ("a", 25, 1))
    delta(root, 2, ("a", 10), ("a", 20))  # It began before the checkpoint.
    assert state(root) == ("a", 25, 2)
    delta(root, 3, ("a", 20), ("a", 30))
    assert state(root) == ("a", 30, 3)
    delta(root, 4, ("b", 40), ("b", 50))  # The servers changed, and the job died before the checkpoint at 40 was done.
    begin(folder.delta_path(root, 5), root)
    assert state(root) == ("a", 30, 4)
    delta(root, 5, ("a", 30), ("c", 35))
    assert state(root) == ("c", 35, 5)
    assert len(names(folder.delta_path(root, 5))) == 2
    assert folder.read(folder.checkpoint_path(root, 25))[1].round == 25
    with pytest.raises(ph.CheckpointError, match="is a delta"):
        folder.read(folder.delta_path(root, 5))
    delta(root, 6, ("c", 36), ("c", 40))
    with pytest.raises(ph.CheckpointError, match="000000006 does not continue"):
        folder.read(root)
    Path(folder.delta_path(root, 3), "manifest.json").replace(Path(folder.delta_path(root, 4), "manifest.json"))
    with pytest.raises(ph.CheckpointError, match=r"000000003/manifest\.json is missing"):
        folder.read(root)
    delta(root, 3, ("a", 20), ("a", 30))
    with pytest.raises(ph.CheckpointError, match="does not belong to delta 4"):
        folder.read(root)


def test_pruning_keeps_the_deltas_in_use_and_the_last_finite_checkpoint(root):
    for number in range(6):
        checkpoint(root, 10 * number, ("a", 10 * number, number), finite=number < 2)
        delta(root, number + 1, ("a", 10 * number), ("a", 10 * number + 10))
        folder.prune(root, keep=2)
    assert names(root) == ["deltas", "round-000000010", "round-000000040", "round-000000050"]
    assert names(root, "deltas") == ["000000005", "000000006"]
    checkpoint(root, 70)
    folder.prune(root, keep=1)
    assert names(root) == ["round-000000070"]


def test_remains_go_before_the_next_save_and_calls_can_be_repeated(root):
    checkpoint(root, 1)
    for round in (1, 2):
        begin(folder.checkpoint_path(root, round), None)
    Path(root, "round-000000000").mkdir()
    Path(root, "round-000000000", "notes.txt").write_text("mine")
    begin(folder.delta_path(root, 1), root)
    assert "round-000000002" in names(root)  # A delta leaves the checkpoint that is under way alone.
    model = begin(path := folder.checkpoint_path(root, 3), root, 3)
    assert names(root) == ["deltas", "round-000000000", "round-000000001", "round-000000003"]
    assert len(names(root, "round-000000001")) == 2
    for _ in range(2):
        folder.begin(path, model.parts, root)
        folder.finish(path, model)
        folder.abandon(path, model.parts)
        assert names(path) == ["manifest.json", model.parts]


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_disk_that_lacks_something_works_or_is_refused_at_the_start(root, monkeypatch):
    fsync, replace = os.fsync, os.replace
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda fd: failing(errno.EINVAL)() if os.path.isdir(fd) else fsync(fd))  # noqa: PTH112
        patch.setattr(claim.fcntl, "flock", failing(errno.ENOLCK))
        folder.Claim(root).close()
        checkpoint(root, 1)
    with monkeypatch.context() as patch:  # The disk fails just after the save has taken effect.
        patch.setattr(os, "replace", lambda *paths: (replace(*paths), patch.setattr(os, "fsync", failing(errno.EIO))))
        checkpoint(root, 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing(errno.ENOSYS))
        with pytest.raises(ph.CheckpointError, match=f"cannot write checkpoints to {root}: Function not implemented"):
            folder.Claim(root)
        with pytest.raises(ph.CheckpointError, match="not implemented"):
            checkpoint(root, 2)
    assert names(root) == ["round-000000001", "round-000000002"]
    assert folder.read(root)[1].round == 2


def test_a_save_works_in_a_folder_whose_parent_cannot_be_listed(root, monkeypatch):
    allowed, refused = os.open, failing(errno.EACCES)
    monkeypatch.setattr(os, "open", lambda path, *rest: (allowed if root in str(path) else refused)(path, *rest))
    folder.finish(root, begin(root, None, 7))
    assert folder.read(root)[1].round == 7


HOLDER = """
import os, sys
from paramhub._checkpoint import folder
held = folder.Claim(sys.argv[1])
if not os.fork():
    print("claimed", flush=True)
sys.stdin.read()
"""


def test_a_claim_ends_with_its_process_though_a_forked_child_lives(root, monkeypatch):
    monkeypatch.setattr(claim.Claim, "_await_expiry", lambda *_: pytest.fail("it waited for the lease"))
    with subprocess.Popen([sys.executable, "-c", HOLDER, root], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() == b"claimed\n"
        with pytest.raises(ph.CheckpointError, match=f"another job .process {holder.pid} "):
            folder.Claim(root)
        holder.kill()
        holder.wait()
        folder.Claim(root).close()
    assert names(root) == []


def test_a_lease_keeps_out_other_hosts_for_as_long_as_it_is_renewed(root, monkeypatch):
    monkeypatch.setattr(claim.fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(claim, "_place", lambda: (os.urandom(8).hex(), ""))
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.02)
    first = folder.Claim(root)
    with pytest.raises(ph.CheckpointError, match="another job"):
        folder.Claim(root)
    frozen, thawed, read = threading.Event(), threading.Event(), first._read
    first._read = lambda: (frozen.set(), thawed.wait(), read())[2]
    frozen.wait()
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 0.2)
    second = folder.Claim(root)
    first.check()
    thawed.set()
    first._renewer.join()
    with pytest.raises(ph.CheckpointError, match="another job"):
        first.check()
    first.close()
    second.check()
    assert names(root)
    second.close()
    assert names(root) == []


def test_of_jobs_that_start_at_once_on_a_store_with_no_locks_one_gets_the_folder(root, monkeypatch):
    def attempt(_):
        with contextlib.suppress(ph.CheckpointError):
            return folder.Claim(root)

    def first_read_together(self):
        """All find the folder free."""
        held = read(self)
        if self not in started:
            started.add(self)
            together.wait()
        return held

    together, started, read = threading.Barrier(4), set(), claim.Claim._read
    monkeypatch.setattr(claim.fcntl, "flock", failing(errno.ENOLCK))
    monkeypatch.setattr(claim.Claim, "_read", first_read_together)
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.05)
    for _ in range(10):
        with ThreadPoolExecutor(4) as threads:
            (winner,) = filter(None, threads.map(attempt, range(4)))
        winner.close()
        assert names(root) == []

    together = threading.Barrier(1)
    Path(root, ".lease-turn-of-a-killed-job").touch()
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 0.1)
    folder.Claim(root).close()
    assert names(root) == []


def test_a_store_that_cannot_move_a_file_copies_it(root, monkeypatch):
    """As Azure's plain Blob Storage, where writing to the manifest itself would first empty it."""

    class NoMoves:
        type_name, local = "abfs", fs.LocalFileSystem()

        def __getattr__(self, name):
            return getattr(self.local, name)

        def move(self, *_):
            raise pa.ArrowNotImplementedError("FileSystem::Move() is not implemented for Azure Storage accounts")

        def open_output_stream(self, path, **options):
            assert Path(path) != Path(root, "manifest.json")
            Path(path).parent.mkdir(exist_ok=True)
            return self.local.open_output_stream(path, **options)

    monkeypatch.setattr(storage, "_file_system", lambda *_: (NoMoves(), root))
    folder.Claim(url := "abfs://account/container").close()
    for round in (1, 2):
        folder.finish(url, model := begin(url, None, round))
        assert folder.read(url)[1].round == round
    assert (names(root), names(root, model.parts)) == (["manifest.json", model.parts], [])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("dbfs:/models/a", "dbfs: .* /dbfs/models/a"),
        (Path("s3a://bucket/a"), "both slashes"),
        ("s3:bucket", "s3:"),
        (r"C:\models", "C:"),
        ("file://tmp/a", "names the host 'tmp'"),
    ],
)
def test_a_path_of_another_system_is_refused(path, message):
    with pytest.raises(ValueError, match=message):
        folder.absolute(path)


def test_paths(tmp_path):
    assert folder.absolute(f"file:{tmp_path}/a") == folder.absolute(Path(f"file://{tmp_path}/a")) == f"{tmp_path}/a"
    assert folder.absolute("run:1/12:30") == f"{Path.cwd()}/run:1/12:30"
    assert folder.absolute(f"file://{tmp_path}/a%20b") == f"{tmp_path}/a b"
    url = folder.checkpoint_path(folder.absolute("s3://key:se/cret@bucket/a/?scheme=http"), 7)
    assert url == "s3://key:se/cret@bucket/a/round-000000007?scheme=http"
    assert folder.shown(url) == "s3://bucket/a/round-000000007"
    with pytest.raises(ValueError, match="as a string"):
        folder.absolute(Path("s3://bucket/a"))
    with pytest.raises(ph.CheckpointError, match=r"cannot read nothing://a/.*Unrecognized filesystem"):
        folder.read("nothing://a/b")


def test_the_writer_gets_past_overlapping_readers_and_blocks_none_for_good():
    lock, stop, inside, overlaps = SharedLock(), threading.Event(), set(), []

    def read(then=lambda: time.sleep(0.03)):
        lock.enter(key := object())
        inside.add(key)
        then()
        inside.remove(key)
        lock.leave(key)

    def write():
        with lock.writing(lambda: False):
            overlaps.append(len(inside))

    def wait_for_other_readers():
        writer.start()
        until(lambda: lock._writer_waits)
        read()
        (other := threading.Thread(target=read)).start()
        other.join()
        assert not overlaps

    busy = [threading.Thread(target=lambda: [read() for _ in iter(stop.is_set, True)]) for _ in range(4)]
    writer = threading.Thread(target=write)
    for thread in busy:
        thread.start()
        time.sleep(0.007)
    try:
        read(wait_for_other_readers)
        writer.join()
    finally:
        stop.set()
    assert overlaps == [0]
