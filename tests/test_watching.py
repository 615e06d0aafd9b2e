"""One real run with logged values, a checkpoint and a lost server, as each way of watching shows it."""

import contextlib
import io
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import paramhub as ph
from paramhub._cli import app
from paramhub._cluster import progress

NAME = 'größe "a"\\\n\x1b[2J'
SHOWN = 'größe "a"\\\\n\\x1b[2J'


def train(worker):
    table = worker.table("users", 4, ph.rules.SGD(lr=1.0), max_rows=10)
    for step in range(20):
        table.push([2 * step + worker.rank], np.ones((1, 4)))
        worker.log(loss=step + worker.rank)
        if worker.rank == 1 and step % 10 == 0:
            worker.log(**{NAME: -step})
        worker.step()
    worker.log(diverged=np.nan)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    saving = ph.Checkpoints(tmp_path_factory.mktemp("checkpoints"), every=1000)
    with ph.Cluster(2, 2, replicas=2, checkpoints=saving, metrics=address, balance_check=None) as cluster:
        began = time.time()
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            cluster.run(train, progress=True)
        environment = {"PARAMHUB_ADDRESS": cluster.address, "PARAMHUB_TOKEN": cluster.token}
        yield SimpleNamespace(cluster=cluster, address=address, errors=errors, environment=environment, began=began)


def scrape(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_statistics_have_each_rounds_mean_and_the_time_spent_on_compiled_code(run):
    stats = run.cluster.stats()
    np.testing.assert_equal(
        stats.metrics,
        {"loss": (np.arange(1, 21), np.arange(20) + 0.5), NAME: ([1, 11], [0, -10]), "diverged": ([20], [np.nan])},
    )
    compiled = {span.who for key in ("worker.compile", "server.compile") for span in stats[key].spans}
    assert compiled == {"worker 0", "worker 1", "server 0", "server 1"}


def test_progress_ends_with_a_line_of_the_latest_values(run):
    last = run.errors.getvalue().splitlines()[-1]
    assert re.fullmatch(rf"round 20, [\d.,]+ steps/s, loss 19\.5, {re.escape(SHOWN)} -10, diverged nan", last)


def test_prometheus_has_values_rows_copies_and_the_checkpoints_age(run):
    samples, rows = scrape(run.address), len(run.cluster["users"])
    assert (samples["paramhub_logged", "loss"], samples["paramhub_logged", NAME]) == (19.5, -10)
    assert 0 < samples["paramhub_table_rows", "users"] == rows <= 10
    assert samples["paramhub_table_evictions_total", "users"] == 40 - rows
    assert samples["paramhub_copies",] == 2
    assert 0 <= samples["paramhub_checkpoint_age_seconds",] < time.time() - run.began


def test_status_shows_copies_and_the_coordinator(run):
    pid = run.cluster.status().coordinator.pid
    text = CliRunner().invoke(app, ["status"], env=run.environment).stdout
    assert text.startswith(f"round 20, loss 19.5, {SHOWN} -10, diverged nan\ncopies of each shard: 2, last checkpoint")
    assert re.search(rf"coordinator +alive +\S+ +{pid}\n", text)
    text = CliRunner().invoke(app, ["status", "--json"], env=run.environment).stdout
    now = json.loads(text, parse_constant=pytest.fail)
    assert (now["round"], now["steps"], now["copies"], now["coordinator"]["pid"]) == (20, 40, 2, pid)
    assert now["metrics"] == {"loss": 19.5, NAME: -10, "diverged": None}


def test_a_watching_terminal_the_report_and_prometheus_follow_a_server_that_is_replaced(run, tmp_path):
    screen, terminal = pty.openpty()
    command, shown = [sys.executable, "-m", "paramhub", "status", "--watch"], b""
    environment = os.environ | run.environment | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as watcher:
        os.close(terminal)
        try:
            lost, rows = run.cluster.status().servers[1].pid, len(run.cluster["users"])
            while not re.search(rb"server 1 +alive +\S+ +%d" % lost, shown):
                shown += os.read(screen, 4096)
            os.kill(lost, signal.SIGKILL)
            while (status := run.cluster.status()).servers[1].pid == lost or status.copies < 2:
                time.sleep(0.05)
            while not re.search(rb"server 1 +alive +\S+ +%d" % status.servers[1].pid, shown):
                shown += os.read(screen, 4096)
        finally:
            watcher.terminate()  # A process that a shell started in the background ignores SIGINT.
        with contextlib.suppress(OSError):  # Reading fails once the watcher has ended.
            while more := os.read(screen, 4096):
                shown += more
        assert watcher.stdout.read() == b""
    os.close(screen)
    assert b"\x1b[2J" not in shown

    run.cluster.stats().to_html(tmp_path / "report.html")
    events = re.findall(r"</i>(\w+ o[fn] [\w ]+)</span>", (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert events == ["checkpoint of round 20", "death of server 1", "rebuild on 2 servers"]
    samples = scrape(run.address)
    assert samples["paramhub_table_rows", "users"] == rows
    assert samples["paramhub_table_evictions_total", "users"] == 40 - rows


@pytest.mark.parametrize(
    ("steps_at", "rate"),
    [(lambda now: 100 * now + 200 * max(now - 60, 0), 300), (lambda now: now // 60, 1 / 60)],
    ids=["fast steps that get faster", "a step a minute"],
)
def test_the_pace_is_that_of_the_latest_steps(steps_at, rate):
    pace = progress.Pace()
    rates = [pace.measure(steps_at(now), now) for now in np.arange(0, 180.5, 0.5)]
    assert rates[0] is None
    assert rates[-1] == pytest.approx(rate, rel=0.05)


def test_every_view_shows_a_tables_memory_disk_and_hit_rate(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ph.Cluster(1, metrics=address, memory_limit="1MB", spill_dir=tmp_path) as cluster, cluster.connect() as worker:
        table = worker.table("<wide>", 250, ph.rules.Add())
        table.assign(np.arange(4000), np.ones((4000, 250)))
        for _ in range(4):  # Only the first of these needs the disk.
            table.pull(np.arange(100))
        stats, environment = cluster.stats(), {"PARAMHUB_ADDRESS": cluster.address, "PARAMHUB_TOKEN": cluster.token}
        text, as_json = (
            CliRunner().invoke(app, ["status", *each], env=environment).stdout for each in ([], ["--json"])
        )
        samples = scrape(address)
    rows, _, memory, disk, hit_rate, *_ = wide = stats.tables["<wide>"]
    assert (rows, hit_rate) == (4000, 0.75)
    assert 0.5e6 < memory <= 1e6 < 3e6 < disk < 5e6
    assert json.loads(as_json)["tables"] == {"<wide>": wide._asdict()}
    assert re.search(r"<wide> +4,000 +\d+ kB +[\d.]+ MB +75\.0 %", text)
    names = "memory_bytes", "disk_bytes", "hit_rate"
    assert [samples[f"paramhub_table_{name}", "<wide>"] for name in names] == [memory, disk, 0.75]
    stats.to_html(tmp_path / "report.html")
    assert re.search(r"&lt;wide&gt;.*Hit rate.*75\.0 %", (tmp_path / "report.html").read_text(), re.DOTALL)


def test_the_report_splits_time_and_bytes_by_table_and_names_the_cure_for_many_pulls(tmp_path):
    with ph.Cluster(1) as cluster:
        with cluster.connect() as worker:
            tables = [worker.table(f"t{dim}", dim, ph.rules.Add()) for dim in range(100, 108)]
            for _ in range(300):
                for table in tables:
                    table.push([1, 2, 2], table.pull([1, 2, 2]))
                worker.step()
        stats = cluster.stats()
    assert stats.tables["t100"][5:7] == (300 * 2 * 400, 300 * 2 * 408)
    assert sum(each.seconds for each in stats.tables.values()) > 0
    assert stats._record.traffic["t107"].pulls == 300
    stats._record.phases["worker 0"].pop("worker.compile", None)
    stats._record.phases["server 0"].pop("server.compile", None)
    stats.to_html(tmp_path / "report.html")
    assert re.search(r"EmbeddingCollection.*Pulled.*t100.*240 kB", (tmp_path / "report.html").read_text(), re.DOTALL)
