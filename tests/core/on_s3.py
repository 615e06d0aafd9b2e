"""A job's whole life on a real S3 server. test_following.py runs this in a network namespace with only loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from support import contents, until
from test_following import at_round, bits, crashing, step, with_deltas

import paramhub as ph
from paramhub._checkpoint.folder import Claim
from paramhub._checkpoint.rollback import roll_back

ENDPOINT, ROOT = "http://127.0.0.1:8333", "s3://models/the ranker"


@contextlib.contextmanager
def seaweedfs(folder):
    options = ["-ip=127.0.0.1", "-s3", "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    with subprocess.Popen(["weed", "server", f"-dir={folder}", *options], cwd=folder, stderr=-3) as server:

        def listens():
            assert server.poll() is None, "SeaweedFS has ended"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", 8333)) == 0

        try:
            until(listens)
            store = fs.S3FileSystem(endpoint_override=ENDPOINT, allow_bucket_creation=True)
            store.create_dir("models")
            yield store
        finally:
            server.kill()


def try_to_claim(root):
    with contextlib.suppress(ph.CheckpointError):
        return Claim(root)


def main(folder, store):
    with ThreadPoolExecutor(4) as threads:
        (winner,) = filter(None, threads.map(try_to_claim, ["s3://models/contested"] * 4))
    winner.close()
    with pytest.raises(ph.CheckpointError, match="does not exist"):
        ph.load(ROOT)
    checkpoints = with_deltas(ROOT, every=3, keep=1)
    with ph.follow(ROOT) as follower:
        with crashing(checkpoints, servers=2) as (cluster, (worker,)):
            with pytest.raises(ph.CheckpointError, match="another job"):
                ph.Cluster(1, checkpoints=checkpoints)
            for _ in range(4):
                assert step(worker, follower) == bits(cluster)
        with ph.Cluster(1, 1, checkpoints=checkpoints) as cluster, cluster.connect() as worker:
            assert worker.steps == 4
            cluster["rows"].delete([1])
            for _ in range(3):
                step(worker, follower)
            assert at_round(follower, 7) == bits(cluster) == bits(ph.load(ROOT))
            for _ in range(2):
                cluster.save("s3://models/plain")
            with pytest.raises(ph.CheckpointError, match="not empty"):
                cluster.save("s3://models")
            expected = contents(cluster["rows"])

            def names(path):
                return sorted(entry.base_name for entry in store.get_file_info(fs.FileSelector(path)))

            until(lambda: names("models/the ranker") == [".lease", "deltas", "round-000000006"])
    assert [name[:5] for name in names("models/plain")] == ["manif", "parts"]
    assert ".lease" not in names("models/the ranker")
    command = [
        sys.executable,
        "-m",
        "paramhub",
        "export",
        "s3://models/plain",
        "rows",
        "--out",
        f"{folder}/rows.parquet",
    ]
    subprocess.run(command, check=True)
    assert dict(zip(*pq.read_table(f"{folder}/rows.parquet").to_pydict().values(), strict=True)) == expected
    with ph.Cluster(1, checkpoints=ph.Checkpoints(ROOT)) as cluster, cluster.connect() as worker:
        worker.step()
    assert ph.load(ROOT).round == 8
    assert roll_back(ROOT, 7).round == ph.load(ROOT).round == 7
    pq.write_table(pa.table({"n": range(10)}), "models/day 1/part.parquet", filesystem=store, row_group_size=4)
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        for files in "s3://models/day 1", "s3://models/day */*.parquet":
            assert [batch["n"].tolist() for batch in worker.batches(files, files, 100)] == [list(range(10))]
            worker.step()
    with pytest.raises(ph.CheckpointError, match="ACCESS_DENIED") as refused:
        ph.load("s3://stranger:hush@models/plain")
    assert "hush" not in str(refused.value)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a network namespace of its own"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test secret", AWS_ENDPOINT_URL=ENDPOINT)
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    with tempfile.TemporaryDirectory() as folder, seaweedfs(folder) as store:
        main(folder, store)
