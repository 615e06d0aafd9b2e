"""examples/recommender from end to end: two days of training, while its service answers a real HTTP client."""

import collections
import re
import runpy
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

import paramhub as ph
import paramhub.torch
from paramhub._checkpoint.rollback import roll_back

EXAMPLE = Path(__file__).parents[2] / "examples" / "recommender"
BAD_REQUESTS = {"": "user", "user=ada": "user", f"user={2**63}": "user", "user=1&k=0": "k", "user=1&top=3": "top"}


def test_the_service_fails_no_request_through_deltas_a_switch_and_a_rollback(tmp_path, monkeypatch, capsys):
    def run_here(cluster, function, *arguments, **options):
        with cluster.connect() as worker:
            return [function(worker, *arguments)]

    def script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLE / name), run_name="__main__")

    def train(day, folder):
        script("train.py", f"days/day-{day}", folder, "--workers", 1, "--epochs", 6)
        *epochs, recall = map(float, re.findall(r"recall@10 ([\d.]+)", output := capsys.readouterr().out))
        assert recall == max(epochs) > 0.3  # Chance gives 0.05.
        return int(re.search(r"round (\d+)", output)[1])

    def await_health(holds):
        while service.poll() is None:
            try:
                if holds(client.get("/health")):
                    return
            except httpx.ConnectError:
                pass
            time.sleep(0.05)
        raise AssertionError("the service has ended")

    def await_round(round):
        await_health(lambda response: response.json().get("round") == round)

    def recommended():
        return client.get("/recommendations?user=3&history=60&history=61&k=5").raise_for_status().json()["items"]

    def await_best_epoch(day, round):
        """A day ends by loading its best epoch, which changes the values but not the round."""
        model = runpy.run_path(str(EXAMPLE / "towers.py"))["TwoTowers"]().eval()
        paramhub.torch.load(model, ph.load(f"a/saved/day-{day}"))
        (ids,), (scores,) = model.recommend([3], [[60, 61]], 5)
        best = [{"item": id, "score": pytest.approx(score, rel=1e-5)} for id, score in zip(ids, scores, strict=True)]
        await_round(round)
        await_health(lambda _: recommended() == best)

    def load():
        codes = collections.Counter()
        while not stop.wait(0.01):
            codes[client.get("/recommendations", params={"user": codes.total()}).status_code] += 1
        return codes

    # Each user rates 15 of the 20 items of one taste.
    random, stop = np.random.default_rng(0), threading.Event()
    rows = [(user, user % 10 * 20 + item, 5, 0) for user in range(400) for item in random.permutation(20)[:15]]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(ph.Cluster, "run", run_here)
    np.savetxt("ratings.csv", rows, "%d", ",", header="user,item,rating,time")
    script("prepare.py", "ratings.csv", "days", "--days", 2)
    Path("live").symlink_to("a")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        subprocess.Popen([sys.executable, EXAMPLE / "serve.py", "live", "--port", str(port)]) as service,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
        ThreadPoolExecutor(2) as threads,
    ):
        try:
            await_health(lambda response: response.status_code == 503)
            await_best_epoch(1, first := train(1, "a"))
            loads, after_one_day = [threads.submit(load) for _ in range(2)], recommended()
            await_best_epoch(2, train(2, "a"))
            items = [each["item"] for each in recommended()]
            assert len(items) == 5
            assert set(items) <= set(range(62, 80))
            roll_back(str(tmp_path / "a"), first)
            await_round(first)
            assert recommended() == after_one_day
            train(2, "b")
            Path("next").symlink_to("b")
            Path("next").replace("live")
            await_health(lambda _: recommended() != after_one_day)
            stop.set()
            assert [set(each.result()) for each in loads] == [{200}] * 2
            for query, cause in BAD_REQUESTS.items():
                response = client.get(f"/recommendations?{query}")
                assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["query", cause])
            assert re.search(r'model_ids_read_total\{table="tables.user\S*"\} [1-9]', client.get("/metrics").text)
        finally:
            stop.set()
            service.kill()
