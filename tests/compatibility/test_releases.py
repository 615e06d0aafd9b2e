"""What users of each release saved still opens, and what they wrote still runs. `make_fixtures.py` made the files."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import released_torch_job
import torch
from released_job import END, HALFWAY, contents, train

import paramhub as ph
from paramhub._core import code, torch_rule
from paramhub.torch import freeze, load

ROOT = Path(__file__).parents[2]
RELEASES = sorted(Path(__file__).with_name("releases").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def expected(release, moment):
    return json.loads((release / "expected.json").read_text())[moment]


def assert_close(found, wanted):
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-6, err_msg=name)


@each_release
@pytest.mark.parametrize("folder", ["model", "checkpoints"])
def test_saved_values_are_read_exactly(release, folder):
    assert contents(ph.load(release / folder)) == expected(release, "halfway")


@each_release
def test_checkpoints_resume_as_if_never_stopped(release, tmp_path):
    checkpoints = ph.Checkpoints(shutil.copytree(release / "checkpoints", tmp_path / "checkpoints"))
    with ph.Cluster(workers=1, servers=2, seed=7, checkpoints=checkpoints) as cluster, cluster.connect() as worker:
        assert worker.steps == HALFWAY
        train(worker, range(worker.steps, END))
    assert_close(contents(ph.load(checkpoints.path)), expected(release, "end"))


@each_release
def test_a_model_trains_on_with_another_number_of_servers(release):
    with ph.Cluster(workers=1, servers=1) as cluster:
        cluster.load(release / "model")
        assert contents(cluster) == expected(release, "halfway")
        with cluster.connect() as worker:
            train(worker, range(HALFWAY, END))
        # `max_rows` is split over the servers, so other servers evict other rows.
        wanted = {
            name: each for name, each in expected(release, "end").items() if not name.startswith(("bounded", "both"))
        }
        assert_close(contents(cluster), wanted)


@each_release
def test_a_trained_model_predicts_as_it_did(release):
    printed = subprocess.check_output([sys.executable, "-m", "paramhub", "predict", "trained", "new.csv"], cwd=release)
    np.testing.assert_allclose(np.array(printed.split(), float), np.loadtxt(release / "predictions.txt"), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:the cluster has loaded")
@pytest.mark.parametrize(
    "folder", [each / "torch" for each in RELEASES if (each / "torch").exists()], ids=lambda each: each.parent.name
)
def test_what_torch_saved_still_loads(folder):
    saved, scores = torch.load(folder / "state.pt"), released_torch_job.scores
    load(pickled := torch.load(folder / "pickled.pt", weights_only=False), folder / "model")
    assert pickled[0]["bag"].weight is pickled[0]["item"].weight
    (frozen := freeze(pickled)).load_state_dict(saved["frozen"])
    for model in pickled, frozen, torch.load(folder / "frozen.pt", weights_only=False):
        torch.testing.assert_close(scores(model), saved["scores"])
    with ph.Cluster(workers=1) as cluster:
        cluster.load(folder / "model")
        with cluster.connect() as worker:
            model, optimizer = released_torch_job.start(worker)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            released_torch_job.train(model, optimizer)
            torch.testing.assert_close(scores(model), saved["end"])


def documented_today(script, page):
    """Whether today's page still starts with this code. Then the tests of the docs run it, and once is enough."""
    names = ("deployment", "ray", "spark", "by-hand") if page == "deployment" else (page,)
    text = "".join((ROOT / ("README.md" if name == "README" else f"docs/{name}.md")).read_text() for name in names)
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return script.read_text() in blocks if page == "deployment" else "\n".join(blocks).startswith(script.read_text())


# A script that several releases have is run once.
SCRIPTS = list(
    {each.read_text(): each for release in RELEASES for each in sorted(release.glob("examples/*.py"))}.values()
)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(script, marks=pytest.mark.slow)
        for script in SCRIPTS
        if script.stem == "guide" or not documented_today(script, script.stem)
    ],
    ids=lambda script: f"{script.parents[1].name}-{script.stem}",
)
def test_documented_examples_run(script, tmp_path):
    result = subprocess.run(
        [sys.executable, shutil.copy(script, tmp_path / "example.py")], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()


@each_release
def test_the_deployment_examples_still_run(release, tmp_path):
    """tests/deploy runs those that are on today's page, also on Ray and Spark. The others run here."""
    scripts = sorted(shutil.copytree(release / "examples/deployment", tmp_path / "examples").glob("*.py"))
    assert scripts
    for script in scripts:
        if not documented_today(script, "deployment"):
            result = subprocess.run([sys.executable, script], cwd=script.parent, capture_output=True)
            assert result.returncode == 0, result.stderr.decode()


def test_names_that_saved_models_and_pickles_hold_are_still_found():
    assert code.find("paramhub._torch_rule.TorchOptimizer") is torch_rule.TorchOptimizer
    script = "import pickle; print(pickle.loads(b'cparamhub._settings\\nSSP\\n(I2\\ntR.'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(ph.SSP(2))
