"""Runs the files of examples/slurm and examples/kubernetes as they are. Name a check, or run both.

Both run on hosts that are network namespaces with no route out, and every process ends with the check.

    slurm       Needs root, and Debian's slurm-wlm. A job on two nodes is preempted and requeued, and must end with the
                bits of an unbroken run.
    kubernetes  Checks the manifest against the API's schema. A stand-in for the kubelet then runs the containers'
                commands, and loses each pod in turn. Every task must be done exactly once.
"""

import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from hosts import APART, HOSTS, PROJECT, make_hosts, shell, until

import paramhub as ph
from paramhub._protocol import control
from paramhub._transport.endpoint import Endpoint, call_once

SLURM_CONF = """
ClusterName=check
SlurmctldHost=host1
SlurmUser=root
StateSaveLocation={folder}/slurm
SlurmdSpoolDir={folder}/slurm/%n
SlurmdPidFile={folder}/slurm/%n.pid
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
NodeName=host[2-3] CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2
"""
TRAIN = """
import os, pathlib, time, numpy as np, paramhub as ph

with ph.connect() as worker:
    weights = worker.table("weights", dim=4, rule=ph.rules.Adam(lr=0.01))
    for step in range(worker.steps, 600):
        ids = np.random.default_rng([worker.rank, step]).integers(100, size=32)
        weights.push(ids, weights.pull(ids) - ids[:, None] % 2)
        worker.step()
        if step >= 50 and os.environ.get("SLURM_JOB_ID") and not worker.restarted:
            pathlib.Path("training").touch()
            time.sleep(0.2)
"""
TASKS = """
import pathlib, time, paramhub as ph

with ph.connect() as worker:
    done = worker.table("done", dim=1, rule=ph.rules.Add())
    for number in (work := worker.tasks("all", 3000)):
        done.push([number], [[1]])
        work.done(number)
        worker.step()
        time.sleep(0 if pathlib.Path("hurry").exists() else 0.1)
"""


def on(host, name, script):
    """Starts a script on a host. It has a host name, mounts and processes of its own, which all end with it."""
    apart = ["unshare", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return subprocess.Popen(["ip", "netns", "exec", host, *apart, "bash", "-ec", f"hostname {name}; {script}"])


def slurm():
    Path("worker.py").write_text(TRAIN)
    Path("slurm.conf").write_text(SLURM_CONF.format(folder=Path.cwd()))
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # Unlike v2, this one touches no cgroup unless it is used.
    os.environ["SLURM_CONF"] = str(Path("slurm.conf").resolve())
    shell("""mkdir -p slurm/host{2,3} /run/munge; mungekey --create --keyfile /run/munge/key
        munged --force --key-file /run/munge/key --seed-file /run/munge/seed --log-file /run/munge/log >&2""")
    for number, daemon in enumerate(["slurmctld", "slurmd", "slurmd"]):
        on(HOSTS[number], f"host{number + 1}", f"{daemon} -D &> {daemon}{number}.log; exit")
    try:
        until(lambda: set(shell("sinfo --noheader --format %t 2>/dev/null || true").split()) == {"idle"}, 20)
    except AssertionError:
        sys.exit(shell("tail -n 20 *.log"))
    script = PROJECT / "examples" / "slurm" / "job.sh"
    job = shell(f"sbatch --parsable --nodes 2 --ntasks-per-node 1 --open-mode append --output job.log {script}").strip()

    def described():
        return shell(f"scontrol show job {job}")

    try:
        until(Path("training").exists, 40)
        shell("sbatch --partition high --nodes 2 --exclusive --wrap true")
        until(lambda: "Restarts=1" in described())
        print(f"preempted, and requeued with a checkpoint of round {(stopped_at := ph.load('saved').round)}")
        until(lambda: any(f"JobState={state}" in described() for state in ("COMPLETED", "FAILED")))
        assert 50 < stopped_at < 600 and "JobState=COMPLETED" in described()
    except AssertionError:
        print(described(), shell("tail -n 15 *.log"))
        raise
    shell("paramhub run --workers 2 --checkpoints unbroken worker.py")
    resumed, unbroken = (ph.load(path)["weights"].pull(np.arange(100)) for path in ("saved", "unbroken"))
    assert resumed.any() and np.array_equal(resumed, unbroken)


class Pod:
    """Runs a pod's container, and starts it again as its Deployment or Job would."""

    def __init__(self, host, resource, index):
        self.name, self.is_job = f"{resource['metadata']['name']}-{index}", resource["kind"] == "Job"
        spec = resource["spec"]["template"]["spec"]
        (container,), volumes = spec["containers"], {each["name"]: each for each in spec.get("volumes", [])}
        lines = [f"export JOB_COMPLETION_INDEX={index}", "mount -t tmpfs none /mnt"]
        lines += [f"export {each['name']}={shlex.quote(each['value'])}" for each in container.get("env", [])]
        lines += [
            "export PARAMHUB_TOKEN=secret" for each in container["envFrom"] if each["secretRef"]["name"] == "paramhub"
        ]
        for mount in container.get("volumeMounts", []):
            folder, target = self.name if "emptyDir" in volumes[mount["name"]] else "claim", mount["mountPath"]
            lines.append(f"mkdir -p {folder} {target}; mount --bind {folder} {target}")
        self._start = lambda: on(host, self.name, "; ".join([*lines, f"exec {shlex.join(container['command'])}"]))
        self._process, self._is_lost = self._start(), False
        self.thread = threading.Thread(target=self._keep, daemon=True)
        self.thread.start()

    def kill(self, whole_pod):
        self._is_lost, process = whole_pod, self._process
        process.kill()
        until(lambda: self._process is not process)

    def _keep(self):
        while self._process.wait() or not self.is_job:
            time.sleep(1)
            if self._is_lost:
                shutil.rmtree(self.name, ignore_errors=True)
            self._process, self._is_lost = self._start(), False


def kubernetes():
    import kubernetes_validate
    import yaml

    resources = list(yaml.safe_load_all((PROJECT / "examples" / "kubernetes" / "paramhub.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, "1.33", strict=True)
    Path("worker.py").write_text(TASKS)
    with Path("hosts").open("a") as hosts:
        print(HOSTS[0], "paramhub", file=hosts)  # The Service leads to the first pod.
    counts = [(each, each["spec"].get("replicas", each["spec"].get("parallelism", 1))) for each in resources]
    wanted = [(each, index) for each, count in counts if "template" in each["spec"] for index in range(count)]
    pods = [
        Pod(host, *each)
        for host, each in zip(itertools.chain(HOSTS, itertools.repeat(HOSTS[-1])), wanted, strict=False)
    ]

    def healthy_round():
        try:
            status = call_once(Endpoint.given("paramhub:7400", "secret", None, 2), control.GetStatus(), control.Status)
        except ph.Error:
            return 0
        return status.round * (status.copies == 2 and all(each.alive for each in status.workers + status.servers))

    def await_training():
        until(healthy_round, 200)
        first = healthy_round()
        until(lambda: healthy_round() > first + 5, 200)

    await_training()
    for pod, whole_pod in [(pods[0], False), *((each, True) for each in reversed(pods))]:
        start = time.monotonic()
        pod.kill(whole_pod)
        await_training()
        what = "pod" if whole_pod else "container of"
        print(f"lost the {what} {pod.name}; whole again after {time.monotonic() - start:.0f} s")
    Path("hurry").touch()
    until(lambda: not any(pod.thread.is_alive() for pod in pods if pod.is_job))
    assert (ph.load("claim/saved")["done"].pull(np.arange(3000)) == 1).all()


def run_check(name):
    apart = [each for each in APART if os.geteuid() or each != "--map-root-user"]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        command = [*apart, sys.executable, "-u", Path(__file__).resolve(), "--hosts", name]
        return subprocess.run(command, cwd=folder, env=environment).returncode == 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--hosts", name]:
            make_hosts()
            os.execvp("ip", ["ip", "netns", "exec", HOSTS[0], sys.executable, "-u", __file__, "--check", name])
        case ["--check", name]:
            {"slurm": slurm, "kubernetes": kubernetes}[name]()
        case names:
            passed = {name: run_check(name) for name in names or ("slurm", "kubernetes")}
            print(*(f"{name}: {'passed' if ok else 'FAILED'}" for name, ok in passed.items()), sep="\n")
            sys.exit(not all(passed.values()))
