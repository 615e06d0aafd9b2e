import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from engine_contract import IDS, until
from prometheus_client.parser import text_string_to_metric_families

import paramhub as ph
from paramhub._cli import main
from paramhub._cluster.state import StateFolder
from paramhub._transport import credentials

PARAMHUB = [sys.executable, "-m", "paramhub"]
TLS = ["--tls-certificate", "cert.pem", "--tls-key", "cert.key"]
AWKWARD_NAME = 'a "name"\n\x1b[2J'


@pytest.fixture
def serve(examples):
    """Starts `paramhub serve`, and returns the process, with the `address` that it printed."""
    started = []

    def start(*options):
        command = [*PARAMHUB, "serve", "--token-file", "token", *options]
        started.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        process.address = process.stdout.readline().strip()
        assert process.address, process.stderr.read()
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def command(examples, monkeypatch, capsys):
    """Runs a command in this process. Returns its output or, with `fails`, its one message."""

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["paramhub", *arguments])
        monkeypatch.setattr("logging.basicConfig", lambda **_: None)
        with pytest.raises(SystemExit) as ended:
            main()
        assert bool(ended.value.code) == fails, ended.value.code
        return ended.value.code if fails else capsys.readouterr().out

    return run


def certify(name, host="127.0.0.1"):
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs openssl")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=paramhub"
    files = f"-addext subjectAltName=IP:{host} -keyout {name}.key -out {name}.pem"
    subprocess.run(f"{request} {files}".split(), check=True, capture_output=True)


def token():
    return Path("token").read_text().strip()


@pytest.mark.slow
def test_two_servers_over_tls_with_a_plugin_metrics_and_a_clean_stop(serve, command, monkeypatch):
    import my_rules

    certify("cert")
    certify("other")
    options = [*TLS, "--plugin", "my_rules"]
    first = serve(*options, "--workers", "1", "--servers", "2", "--checkpoints", "saved", "--metrics", "127.0.0.1:0")
    status = ["status", first.address, "--token-file", "token", "--tls-ca", "cert.pem"]
    assert Path("token").stat().st_mode & 0o077 == 0
    assert re.search(r"server 1 +not joined", command(*status))

    join = ["serve", "--join", first.address, "--token-file", "token", "--log-level", "warning"]
    assert "TLS" in command(*join, fails=True)
    assert "would not be trusted by those who call 127.0.0.2" in command(
        *join, *TLS, "--advertise", "127.0.0.2", fails=True
    )
    second = serve("--join", first.address, *options)
    with pytest.raises(ph.AuthenticationError, match=r"certificate of .* is not trusted"):
        ph.connect(first.address, token(), tls_ca="other.pem")
    with pytest.raises(ph.AuthenticationError, match="another token"):
        ph.connect(first.address, "wrong", tls_ca="cert.pem")

    monkeypatch.setattr("paramhub._transport.link.dial_local", lambda *_: None)  # as from another host
    worker = ph.connect(first.address, token(), tls_ca="cert.pem")
    tensor = worker.tensor(AWKWARD_NAME, np.zeros(100_000), rule=my_rules.SignSGD(lr=0.5))
    for _ in range(3):
        tensor.push(np.full(100_000, -7))
        worker.step()
    assert (tensor.pull() == 1.5).all()
    now = json.loads(command(*status, "--json"))
    assert (now["round"], [server["pid"] for server in now["servers"]]) == (3, [first.pid, second.pid])

    url = next(line.split()[-1] for line in first.stderr if "metrics" in line)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        samples = [each for family in text_string_to_metric_families(page.read().decode()) for each in family.samples]
    assert [each.value for each in samples if each.name == "paramhub_steps_total"] == [3]
    assert {each.labels["parameter"] for each in samples if each.name == "paramhub_parameter_bytes"} == {AWKWARD_NAME}

    first.terminate()
    assert (first.wait(), second.wait()) == (0, 0)
    assert token() not in first.stderr.read() + second.stderr.read()
    with pytest.raises(ph.ClusterLost), worker:
        worker.step()
    assert re.search(r'round 3.*\na "name"\\n\\x1b\[2J +tensor +100,000 ', command("inspect", "saved"), re.DOTALL)

    first = serve("--workers", "1", "--servers", "2", "--checkpoints", "saved", "--plugin", "my_rules")
    second = serve("--join", first.address, "--plugin", "my_rules")
    with pytest.raises(ph.ClusterLost), ph.connect(first.address, token()) as worker:
        assert worker.steps == 3
        assert (worker.tensor(AWKWARD_NAME).pull() == 1.5).all()
        worker.step()
        second.terminate()
        assert (second.wait(), first.wait()) == (0, 1)
        worker.barrier()
    assert re.search(r"\nError: server 1 .* is lost", first.stderr.read())
    assert ph.load("saved").round == 4


def test_servers_with_a_certificate_each_copy_shards_to_each_other(serve, command):
    def options(host):
        return ["--listen", f"{host}:0", "--tls-certificate", f"{host}.pem", "--tls-key", f"{host}.key", *trusting]

    hosts, trusting = ["127.0.0.2", "127.0.0.3"], ["--tls-ca", "all.pem"]
    for host in hosts:
        certify(host, host)
    Path("all.pem").write_text("".join(Path(f"{host}.pem").read_text() for host in hosts))
    first = serve("--workers", "1", *options(hosts[0]))
    serve("--join", first.address, *options(hosts[1]))
    with pytest.raises(ph.AuthenticationError, match="PARAMHUB_TLS_CA"):
        ph.connect(first.address, token())
    with ph.connect(first.address, token(), tls_ca="all.pem") as worker:
        (table := worker.table("t", 1, ph.rules.Add())).assign(IDS, IDS[:, None])
        for servers in "21":  # The second resize has server 0 call the other.
            command("resize", first.address, "--token-file", "token", "--servers", servers, *trusting)
            assert table.pull(IDS).ravel().tolist() == IDS.tolist()


def test_the_first_serve_is_killed_and_started_again_and_the_cluster_resized(serve, command, caplog):
    def status():
        return json.loads(command("status", first.address, "--token-file", "token", "--json"))

    def resize(servers, **expected):
        return command("resize", first.address, "--token-file", "token", "--servers", str(servers), **expected)

    def step():
        counts.push(IDS, np.ones((len(IDS), 1)))
        worker.step()

    caplog.set_level("WARNING", "paramhub")  # so that the level that `serve` sets is put back
    model = Path(__file__).parents[1] / "compatibility" / "releases" / "ba73684" / "model"
    options = ["--workers", "1", "--servers", "2", "--replicas", "2", "--state", "state", "--init-from", str(model)]
    first = serve(*options)
    second = serve("--join", first.address)
    with ph.connect(first.address, token()) as worker:
        assert (worker.steps, status()["round"]) == (0, ph.load(model).round)
        counts = worker.table("counts", 1, ph.rules.Add())
        step()
        first.kill()
        assert "has seed=0, not 1" in command("serve", "--token-file", "token", *options, "--seed", "1", fails=True)
        address, first = first.address, serve(*options)
        assert first.address == address
        step()
        until(lambda: status()["copies"] == 2)

        assert "start 1 more with `serve --join`" in resize(3, fails=True)
        second.kill()  # Now only the rebuilt server 0 has the first step.
        until(lambda: status()["copies"] == 1)
        replacement = serve("--join", address)
        third = serve("--join", address)
        resize(3)
        step()
        assert [server["pid"] for server in status()["servers"]] == [first.pid, replacement.pid, third.pid]
        resize(2)
        assert third.wait() == 0
        step()
        assert (counts.pull(IDS) == 4).all()
    first.terminate()
    assert (first.wait(), replacement.wait()) == (0, 0)


def test_a_state_folder_of_another_release_makes_a_new_cluster(serve, monkeypatch, caplog):
    first = serve("--workers", "1", "--state", "state")
    with ph.connect(first.address, token()):
        pass
    first.kill()
    for module in "paramhub._cluster.state", "paramhub._coordinator.journal":
        monkeypatch.setattr(f"{module}.PROTOCOL", 99)
    with contextlib.closing(StateFolder(Path("state"))) as folder:
        assert folder.recover(None) is None
    assert "or release, so a new cluster starts" in caplog.text
    assert [file.stat().st_size for file in Path("state").glob("journal-*")] == [0, 0]


@pytest.mark.slow
def test_workers_find_the_cluster_in_the_environment(serve, monkeypatch):
    first = serve("--listen", "127.0.0.1:0", "--advertise", "localhost")
    assert first.address.startswith("localhost:")
    environment = os.environ | {"PARAMHUB_ADDRESS": first.address, "PARAMHUB_TOKEN": token()}
    workers = [
        subprocess.Popen([sys.executable, "worker.py"], env=environment | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "10"
    ]
    assert [worker.communicate()[0] for worker in workers] == [b"worker 1 of 2: 1.000\n", b"worker 0 of 2: 1.000\n"]

    ours = credentials.PROTOCOL
    monkeypatch.setattr(credentials, "PROTOCOL", 99)
    with pytest.raises(ph.AuthenticationError, match=f"protocol version {ours} and this process version 99"):
        ph.connect(first.address, token())


def test_run_gives_a_script_its_arguments_plugins_and_checkpoints(examples, command):
    Path("script.py").write_text(
        "import sys, paramhub as ph, my_rules\n"
        "worker = ph.connect()\n"
        "worker.table('t', dim=2, rule=my_rules.SignSGD(lr=float(sys.argv[2]))).push([5], [[1, -1]])\n"
        "worker.step()\n"
        "print(__name__, worker.size, *sys.argv)\n"
    )
    arguments = "run --plugin my_rules script.py --lr 0.25 --workers 1 --checkpoints saved -- --sync x"
    ended = subprocess.run([*PARAMHUB, *arguments.split()], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr, ended.returncode) == ("__main__ 1 script.py --lr 0.25 --sync x\n", "", 0)
    assert ph.load("saved")["t"].pull(5).tolist() == [-0.25, 0.25]
    (table,) = json.loads(command("inspect", "saved", "--json"))["parameters"]
    assert (table["name"], table["shape"], table["rule"]) == ("t", [1, 2], "SignSGD(lr=0.25)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.py", "absent.py: No such file"),
        ("run worker.py --plugin absent", "cannot import --plugin absent"),
        ("inspect .", "is no saved model"),
        ("status", "PARAMHUB_ADDRESS"),
        ("status nonsense", "must be HOST:PORT"),
        ("status {closed}", "cannot reach a coordinator at {closed}: Connection refused"),
        ("status {silent} --timeout 0.1", "cannot reach a coordinator at {silent}: timed out"),
        ("status {silent} --tls-ca worker.py", "cannot read a TLS certificate from worker.py"),
        ("serve --listen {silent}", "cannot listen on {silent}: Address already in use"),
        ("serve --metrics {silent}", "cannot serve metrics on {silent}: Address already in use"),
        ("serve --join {closed}", "cannot reach a coordinator at {closed}"),
        ("serve --join {closed} --workers 3", "--workers is for the first"),
        ("serve --join {closed} --token-file absent", "absent: No such file"),
        ("serve --tls-key worker.py", "needs --tls-certificate"),
        ("serve --tls-certificate worker.py --no-encrypt", "does not go with --no-encrypt"),
        ("serve --state worker.py", "worker.py: File exists"),
        ("serve --state dbfs:/state", "starts with dbfs:"),
        ("serve --init-from absent", "absent is no saved model: it does not exist"),
        ("run --delta-seconds 1 worker.py", "--delta-seconds needs --checkpoints"),
        ("resize {closed} --servers 2", "cannot reach a coordinator at {closed}"),
        ("serve --replicas 2", "replicas=2 needs as many servers"),
    ],
)
def test_a_mistake_is_one_message(command, monkeypatch, caplog, arguments, message):
    monkeypatch.setenv("PARAMHUB_TOKEN", "secret")
    caplog.set_level("WARNING", "paramhub")  # so that the level that `serve` sets is put back
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        addresses = {
            name: "{}:{}".format(*sock.getsockname()) for name, sock in [("silent", silent), ("closed", closed)]
        }
        said = command(*arguments.format(**addresses).split(), fails=True)
    assert message.format(**addresses) in said
    assert "\n" not in said


def test_serve_needs_a_token(command, caplog):
    caplog.set_level("WARNING", "paramhub")
    assert "set PARAMHUB_TOKEN" in command("serve", fails=True)


@pytest.mark.slow
def test_a_script_keeps_its_own_options_of_the_names_that_run_has_gained(command):
    Path("echo.py").write_text("import pathlib, sys; pathlib.Path('argv').write_text(' '.join(sys.argv[1:]))")
    command("run", "--no-encrypt", "--sync=asp", "echo.py", "--metrics", "auc", "--workers", "1", "--init-from=old")
    assert Path("argv").read_text() == "--metrics auc --init-from=old"


def test_each_server_spills_under_its_own_limit_or_else_the_first_ones(serve, command, tmp_path):
    first = serve("--servers", "3", "--workers", "1", "--memory-limit", "1MB", "--spill-dir", str(tmp_path / "first"))
    serve("--join", first.address)
    serve("--join", first.address, "--memory-limit", "1GB", "--spill-dir", str(tmp_path / "own"))
    with ph.connect(first.address, token()) as worker:
        table, rows = worker.table("t", 250, ph.rules.Add()), np.random.default_rng(0).random((9000, 250), np.float32)
        table.assign(np.arange(9000), rows)
        assert np.array_equal(table.pull(np.arange(9000)), rows)
    status = json.loads(command("status", first.address, "--token-file", "token", "--json"))
    assert 4e6 < status["tables"]["t"]["memory"] < 5.2e6
    assert (tmp_path / "own").is_dir()
    assert "must be a size" in command("serve", "--token-file", "token", "--memory-limit", "lots", fails=True)
