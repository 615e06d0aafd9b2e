"""Hosts and builds of Python that lack something. Each lack holds for every process of the cluster."""

import os
import subprocess
import sys

TRAINING = """
import pathlib, paramhub as ph
with ph.Cluster(1) as cluster, cluster.connect() as worker:
    total = worker.tensor("total", [1, 2], ph.rules.Add())
    total.push([10, 20])
    worker.step()
    assert total.pull().tolist() == [11, 22]
    mapped = pathlib.Path(f"/proc/{cluster.status().servers[0].pid}/maps").read_text()
    print("shared" if "memfd:paramhub" in mapped else "sent")
"""


def run(folder, at_start, redirection=""):
    (folder / "sitecustomize.py").write_text(at_start)
    path = os.pathsep.join([str(folder), *sys.path])
    command = ["sh", "-c", f'exec "$0" -c "$1" {redirection}', sys.executable, TRAINING]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)


def train(folder, at_start, redirection=""):
    result = run(folder, at_start, redirection)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip(), result.stderr


def test_a_python_like_condas_shares_memory(tmp_path):
    like_conda = """
import fcntl, os
for module in (fcntl, os):
    for name in dir(module):
        if "SEAL" in name or name.startswith(("MFD_", "memfd_")):
            delattr(module, name)
"""
    assert train(tmp_path, like_conda) == ("shared", "")


def test_shared_memory_gives_way_to_tcp_under_a_limit_on_file_size(tmp_path):
    assert train(tmp_path, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30))") == ("sent", "")


def test_with_no_folder_for_compiled_code_it_trains_and_names_the_cure(tmp_path):
    # Permissions do not bind root, so Numba gets one place to try, which cannot be made.
    settings = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": "/dev/null/cache"}
    _, said = train(tmp_path, f"import os; os.environ.update({settings})")
    assert said.count("set NUMBA_CACHE_DIR") == 2  # the server, and the worker


def test_a_daemon_with_closed_streams_trains(tmp_path):
    assert train(tmp_path, "", "<&- >&-") == ("", "")


def test_a_disabled_compiler_is_named(tmp_path):
    result = run(tmp_path, "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'")
    assert result.stderr.endswith("unset NUMBA_DISABLE_JIT\n")
