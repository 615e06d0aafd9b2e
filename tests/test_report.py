"""The verdict on simulated runs with a known bottleneck, and the report as a real browser reads it."""

import os
import shutil
import subprocess
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from paramhub._coordinator.tally import Tally
from paramhub._stats import Record, Recorder, Stats

HOSTILE = "<script>document.title='run'</script>\"><img src=x onerror=alert(1)>"


def simulate(
    compute: tuple[float, ...] = (4e-3,) * 4,
    serve: tuple[float, ...] = (1e-4,) * 2,
    network: float = 1e-4,
    jitter: float = 0.1,
    rounds: int = 150,
    table: str = "users",
) -> Stats:
    """A synchronous run, given each worker's time to compute a step and each server's time to apply a round."""
    random = np.random.default_rng(0)
    driver = Recorder("driver")
    workers = [Recorder(f"worker {rank}") for rank in range(len(compute))]
    servers = [Recorder(f"server {index}") for index in range(len(serve))]

    def spend(recorder: Recorder, key: str, start: float, typical: float) -> float:
        end = start + typical * random.lognormal(sigma=jitter)
        recorder.span(key, start, end)
        return end

    began = now = time.perf_counter()
    for _ in range(rounds):
        commits = []
        for worker, seconds in zip(workers, compute, strict=True):
            pulled = spend(worker, "worker.pull", now, network)
            commits.append(spend(worker, "worker.push", spend(worker, "worker.compute", pulled, seconds), network))
            worker.count("bytes_pulled", 64_000)
            worker.count("bytes_pushed", 72_000)
        applied = []
        for server, seconds in zip(servers, serve, strict=True):
            spend(server, "server.pull", now, network / 20)
            merged = spend(server, "server.aggregate", max(commits), seconds / 3)
            applied.append(spend(server, "server.update", merged, 2 * seconds / 3))
            server.count("bytes_in", 72_000 * len(workers) // len(servers))
            server.count("bytes_out", 64_000 * len(workers) // len(servers))
        now = max(applied)
        for worker, commit in zip(workers, commits, strict=True):
            worker.span("worker.wait", commit, now)
        driver.count("rounds", 1)
        driver.count("steps", len(workers))
    driver.span("driver.fit", began, now)
    for server in servers:
        server.hold(table, 25_000_000, 300_000, 21)
    servers[0].hold("head", 4096)
    return Stats(sum((recorder.drain() for recorder in (driver, *workers, *servers)), Record()))


class Page(HTMLParser):
    """The elements of a page in order, each with its tag, its attributes and the text that directly follows."""

    def __init__(self, markup: str) -> None:
        super().__init__()
        self.elements: list[dict] = []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.elements.append({**dict(attrs), "tag": tag, "text": ""})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data

    def find(self, tag: str, style: str | None = None) -> list[dict]:
        return [e for e in self.elements if e["tag"] == tag and style in (None, e.get("class"))]

    def texts(self, tag: str, style: str | None = None) -> list[str]:
        return [element["text"].strip() for element in self.find(tag, style)]


def report(stats: Stats, folder: Path) -> Page:
    stats.to_html(folder / "report.html")
    return Page((folder / "report.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ({}, "the workers' own computing"),
        ({"compute": (4e-3,)}, "the workers' own computing"),
        ({"compute": (4e-3, 4e-3, 9e-3, 4e-3)}, "a slow worker: worker 2"),
        ({"compute": (9e-3, 4e-3)}, "a slow worker: worker 0"),
        ({"serve": (1e-3, 9e-3)}, "a busy server: server 1"),
        ({"serve": (9e-3,)}, "a busy server: server 0"),
        ({"serve": (9e-3, 9e-3)}, "busy servers"),
        ({"compute": (1e-4, 4e-4), "serve": (1e-3, 9e-3)}, "a busy server: server 1"),
        ({"network": 8e-3}, "the network"),
        ({"jitter": 1.0}, "waiting for rounds to close"),
    ],
)
def test_the_verdict_names_the_bottleneck(run, cause, tmp_path):
    stats = simulate(**run)
    (headline,) = report(stats, tmp_path).texts("h1")
    assert cause in headline
    assert headline in str(stats)


@pytest.mark.parametrize(("others_steps", "cause"), [(100, "own computing"), (10, "a slow worker: worker 2")])
def test_without_waits_a_slow_worker_is_blamed_only_if_the_others_run_out_of_work(others_steps, cause):
    record = Record()
    for rank, (pace, steps) in enumerate([(0.01, others_steps), (0.01, others_steps), (0.1, 10)]):
        worker = Recorder(f"worker {rank}")
        for start in np.arange(steps) * pace:
            worker.span("worker.compute", start, start + pace - 1e-4)
            worker.span("worker.wait", start + pace - 1e-4, start + pace)
        record += worker.drain()
    assert cause in str(Stats(record))


def test_the_timeline_shows_the_middle_of_a_long_run_whose_spans_are_gone(tmp_path):
    server = Recorder("server 0")
    for start in np.arange(0, 1024, 0.25):
        server.span("server.update", start, start + (0.25 if 256 <= start < 768 else 0.125))
    (area,) = [e["d"] for e in report(Stats(server.drain()), tmp_path).find("path", "server-update")[:1]]
    stairs = [tuple(map(float, stair.split("V"))) for stair in area.removesuffix("Z").split("H")[1:]]
    width, floor = stairs[-1]

    def busy_at(fraction: float) -> float:
        return 1 - [level for x, level in stairs if x <= fraction * width][-1] / floor

    assert [busy_at(at) for at in (0.1, 0.3, 0.5, 0.7, 0.9)] == pytest.approx([0.5, 1, 1, 1, 0.5], abs=0.02)


def test_many_processes_each_get_a_lane_in_numeric_order(tmp_path):
    lanes = report(simulate(compute=(4e-3,) * 64, rounds=3), tmp_path).texts("text", "who")
    assert lanes[:67] == ["driver", "server 0", "server 1", *(f"worker {rank}" for rank in range(64))]


def test_empty_statistics_still_make_a_page(tmp_path):
    page = report(Stats(), tmp_path)
    assert page.texts("h1") == ["No worker has recorded any time."]
    assert not page.find("svg")


def test_spans_and_parameters_of_no_size_make_a_page(tmp_path):
    worker, server = Recorder("worker 0"), Recorder("server 0")
    worker.span("worker.wait", 1.0, 1.0)
    server.hold("empty", 0)
    assert report(Stats(worker.drain() + server.drain()), tmp_path).texts("code") == ["empty"]


def test_chromium_shows_the_report_and_keeps_a_hostile_name_as_text(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no chromium on PATH")
    path = tmp_path / "report.html"
    stats, tally = simulate(compute=(4e-3, 9e-3), table=HOSTILE), Tally()
    for round, kind in enumerate(["checkpoint", "death", "rebuild", "resize"]):
        tally.now = stats["driver.fit"].spans[0].start + 0.1 * (round + 1)
        tally.log(round, {HOSTILE: 1 / (round + 1)})
        tally.mark(kind, "it", round)
    (stats + Stats(tally.record())).to_html(path)
    command = [
        chromium,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--enable-logging=stderr",
        f"--user-data-dir={tmp_path / 'profile'}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        "--dump-dom",
        path.as_uri(),
    ]
    browser = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
    page = Page(browser.stdout)

    assert "CONSOLE" not in browser.stderr  # where it would complain of a malformed drawing or a blocked load
    assert page.texts("code") == [HOSTILE, HOSTILE, "head", HOSTILE]  # a metric, two parameters, a table
    assert not [e for e in page.elements if e["tag"] in ("script", "img", "link") or {"src", "href"} & e.keys()]
    assert page.texts("h2") == ["Metrics", "Timeline", "Events", "Phases", "Servers", "Tables"]
    lanes = ["server 0", "server 1", "worker 0", "worker 1"]
    assert page.texts("text", "who") == ["driver", *lanes, *lanes]  # the whole run, then the close-up
    assert {"25 MB", "600,000", "42"} <= set(page.texts("td"))
    for kind in ("checkpoint", "death", "rebuild", "resize"):
        assert len(page.find("g", f"mark {kind}")) == 2  # on the curve and on the timeline


def test_a_long_first_step_does_not_spoil_the_close_up(tmp_path):
    worker = Recorder("worker 0")
    worker.span("worker.compute", 0, 100)
    for start in np.arange(100, 101, 1e-3):
        worker.span("worker.compute", start, start + 8e-4)
        worker.span("worker.wait", start + 8e-4, start + 1e-3)
    _, close_up = report(Stats(worker.drain()), tmp_path).find("path", "worker-wait")[:2]
    assert close_up["d"].count("M") in (8, 9)


@pytest.mark.parametrize(
    ("compiler", "phase", "seconds", "cause"),
    [
        ("server 0", "worker.pull", 5, "went to compiling"),
        ("worker 1", "worker.wait", 5, "went to compiling"),
        ("server 0", "worker.pull", 0.9, "own computing"),
        ("worker 1", "worker.wait", 0.9, "own computing"),
    ],
)
def test_waiting_for_a_process_that_compiles_is_blamed_on_nothing_else(compiler, phase, seconds, cause):
    recorders = {who: Recorder(who) for who in ("server 0", "worker 0", "worker 1")}
    recorders[compiler].span(f"{compiler.split()[0]}.compile", 0, seconds)
    for who in ("worker 0", "worker 1"):
        if who != compiler:
            recorders[who].span(phase, 0, seconds)
        recorders[who].span("worker.compute", seconds, seconds + 0.7)
        recorders[who].span("worker.push", seconds + 0.7, seconds + 1)
    text = " ".join(str(Stats(sum((recorder.drain() for recorder in recorders.values()), Record()))).split())
    assert cause in text
    assert ("leaves out 900 ms of compiling" in text) == (seconds == 0.9)


def curve_of(values, folder: Path) -> tuple[Page, str]:
    tally = Tally()
    for round, value in enumerate(values):
        tally.log(round, {"loss": value})
    page = report(Stats(tally.record()), folder)
    return page, page.find("path", "curve")[0]["d"]


def test_a_curve_agrees_with_its_axes_and_breaks_where_a_value_is_not_finite(tmp_path):
    page, line = curve_of([4, 2, np.nan, np.inf, 1, 3], tmp_path)
    x = {label["text"]: label["x"] for label in page.find("text", "round")}
    y = {label["text"]: label["y"] for label in page.find("text", "level")}
    assert line == f"M{x['0']} {y['4']}L{x['1']} {y['2']}M{x['4']} {y['1']}L{x['5']} {y['3']}"
    assert page.texts("span", "culprit") == ["first not finite near round 2"]


@pytest.mark.parametrize("values", [[0], [7, 7], [np.nan], [1e308, -1e308, 1], [5e-324, 0], [1e9, 1e9 + 1e-6], [-3]])
def test_any_values_make_a_curve_within_its_frame(values, tmp_path):
    page, line = curve_of(values, tmp_path)
    heights = [float(label["y"]) for label in page.find("text", "level")]
    points = line.replace("M", "L").split("L")[1:]
    assert len(points) == sum(abs(value) < 1e300 for value in values)
    assert all(min(heights) <= float(point.split()[1]) <= max(heights) for point in points)
