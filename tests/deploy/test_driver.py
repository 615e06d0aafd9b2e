"""What the driver does for a cluster on the local engine: it keeps it whole, and holds its folder of checkpoints."""

import os
import re
import signal
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from engine_contract import IDS, Counting, disturb, until

import paramhub as ph
from paramhub import _limits


def test_every_process_is_replaced_while_a_job_counts_and_restarts_are_bounded(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_limits, "RESTARTS", 3)  # This reaches only the driver, which restarts the coordinator.
    with ph.Cluster(workers=1, servers=2, replicas=2, timeout=3) as cluster:
        with Counting(cluster, tmp_path) as job:
            disturb(cluster, job)
            frozen = cluster.status().coordinator.pid
            os.kill(frozen, signal.SIGSTOP)
            job.await_steps()
            assert not psutil.pid_exists(frozen)
        assert "is lost: it was silent for 3 s. It is started again" in caplog.text

        with pytest.raises(ValueError, match="replicas=2 needs as many servers, not 1"):
            cluster.resize(servers=1)
        status = cluster.status()
        with pytest.raises(ph.ClusterLost, match=r"the coordinator .* signal 9 .* has died 3 times"):
            cluster.run(lambda _: os.kill(status.coordinator.pid, signal.SIGKILL) or signal.pause())
        until(lambda: not any(psutil.pid_exists(server.pid) for server in status.servers))


def test_names_dropping_metrics_progress_and_a_folder_with_one_owner(tmp_path, capsys):
    def train(worker, last):
        counts = worker.table("counts", 1, ph.rules.Add())
        for number in (work := worker.tasks("all", count=20)):
            if worker.steps == last:
                break
            counts.push([number], [[1]])
            work.done(number)
            worker.log(loss=0.25)
            worker.step()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    saving = ph.Checkpoints((tmp_path / "saved").as_uri(), delta_seconds=0.05)
    with ph.Cluster(1, checkpoints=saving, metrics=address) as cluster:
        with pytest.raises(ph.CheckpointError, match=rf"another job \(process {os.getpid()}"):
            ph.Cluster(1, checkpoints=saving)
        cluster.run(train, 7, progress=True)
        assert re.search(r"round 7\b.*loss", capsys.readouterr().err)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as page:
            assert "\nparamhub_round 7.0\n" in page.read().decode()

        cluster.load(tmp_path / "saved", names={"counts": "copy"}, state=False)
        copy = cluster["copy"]
        assert (list(cluster), copy.pull(IDS).sum()) == (["counts", "copy"], 7)
        cluster.drop("copy")
        assert list(cluster) == ["counts"]
        for use in (lambda: copy.pull(IDS), lambda: cluster.drop("copy")):
            with pytest.raises(KeyError, match="copy"):
                use()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))

    def resume(rank):
        with cluster.connect(rank) as worker:
            train(worker, None)

    with ph.Cluster(3, checkpoints=saving) as cluster, ThreadPoolExecutor(3) as threads:
        list(threads.map(resume, range(3)))
        assert (cluster["counts"].pull(np.arange(20)) == 1).all()
