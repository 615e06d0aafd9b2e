"""Processes on a Spark cluster: one job of one task each, so that any of them can be started again alone."""

import contextlib
import functools
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pyspark import RDD, SparkContext, TaskContext
from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession, is_remote

from paramhub._core.cpus import usable_cores
from paramhub._core.settings import ClusterConfig
from paramhub._engines import Process, Role
from paramhub._engines.dispatch import Dispatcher, TaskHandle
from paramhub._engines.sessions import SharedSession
from paramhub._engines.spark_placement import ServerPlacement
from paramhub._engines.task import TaskSpec, run_task

_session = SharedSession()
_MIN_WAIT_SECONDS = 10.0  # How long executors get to register, even if the timeout is shorter.


class SparkEngine:
    """While `stdin_rdd` is set, its partition number `rank` is written to the standard input of that worker."""

    def __init__(self, config: ClusterConfig) -> None:
        self.stdin_rdd: RDD[bytes] | None = None
        self._config, self._servers = config, set(range(config.servers))
        if is_remote():
            raise ValueError("the spark engine needs a SparkContext, which a Spark Connect session does not have")
        with contextlib.ExitStack() as taken:
            taken.enter_context(_session.acquire(_is_active, lambda: _new_session(config.workers + config.servers)))
            self.context = context = SparkContext.getOrCreate()
            master = str(context.master)
            self._in_process = master.partition("[")[0] == "local"
            self.host, self.bind_host = ("127.0.0.1",) * 2 if self._in_process else _driver_hosts(context)
            if master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
                # Spark would take the first python3 on the PATH, which need not have paramhub.
                taken.callback(setattr, context, "pythonExec", context.pythonExec)
                context.pythonExec = sys.executable
            self._server_profile = None if self._in_process else _profile_without_gpus(context)
            separates = config.replicas > 1 and not self._in_process
            self._placement = ServerPlacement(context, config.replicas) if separates else None
            self._require_resources()
            self._dispatcher = Dispatcher(self, config, self._describe_shortage)
            taken.callback(self._dispatcher.close)
            self._taken = taken.pop_all()

    def start(self, role: Role, index: int, job: bytes) -> Process:
        title, group = f"paramhub {role} {index}", f"paramhub-{uuid.uuid4().hex}"
        stdin_rdd, stdin_partition = self.stdin_rdd, index
        if role == "server":
            stdin_rdd = self._placement.input_for(index, group, self._servers) if self._placement else None
            stdin_partition = 0
            self._servers.add(index)

        def run(spec: TaskSpec) -> bytes | str:
            try:
                self.context.setJobGroup(group, title, interruptOnCancel=True)  # The group applies to this thread only.
                rdd, partition = (stdin_rdd, stdin_partition) if stdin_rdd else (self.context.parallelize([], 1), 0)
                if role == "server" and self._server_profile:
                    rdd = rdd.withResources(self._server_profile)
                return self.context.runJob(rdd, functools.partial(_run_task, spec), [partition])[0]
            except Exception as error:
                return f"its Spark task failed: {_without_java_frames(error)}"

        def cancel() -> None:
            with contextlib.suppress(Exception):  # The context may be stopped, and the JVM gone.
                self._scala.cancelJobGroupAndFutureJobs(group)

        return self._dispatcher.start(title, job, lambda spec: TaskHandle(lambda: run(spec), cancel))

    def require_room(self, servers: int) -> None:
        if not _allocates_dynamically(self.context) and self._slots() < self._needed(servers):
            raise ValueError(self._describe_shortage(servers))

    def release_server(self, index: int) -> None:
        self._servers.discard(index)

    def close(self) -> None:
        self._taken.close()

    @property
    def _scala(self) -> Any:
        return self.context._jsc.sc()

    def _require_resources(self) -> None:
        if _allocates_dynamically(self.context):
            return  # Executors are started only once tasks wait for them.
        patience = max(self._config.timeout, _MIN_WAIT_SECONDS)
        deadline = time.monotonic() + patience
        while (slots := self._slots()) - self._busy_slots() < (needed := self._needed(self._config.servers)):
            if (self._in_process and slots < needed) or time.monotonic() > deadline:
                raise ValueError(self._describe_shortage())
            time.sleep(0.1)
        # A new application's executors come one by one, and the first may have enough slots for all replicas.
        if self._placement:
            application_age = time.time() - self.context.startTime / 1000
            self._placement.await_executors(patience - application_age)

    def _needed(self, servers: int) -> int:
        """With a profile for the servers, Spark counts only the slots with a GPU, which only the workers need."""
        return self._config.workers + (0 if self._server_profile else servers)

    def _slots(self) -> int:
        return int(self._scala.maxNumConcurrentTasks(self._scala.resourceProfileManager().defaultResourceProfile()))

    def _busy_slots(self) -> int:
        running = self._scala.taskScheduler().runningTasksByExecutors()  # The status tracker would lag by seconds.
        return sum(map(int, running.values().mkString(" ").split()))

    def _describe_shortage(self, servers: int = 0) -> str:
        slots, servers = self._slots(), servers or len(self._servers)
        return (
            f"workers={self._config.workers} and servers={servers} need {self._needed(servers)} task slots, "
            f"and Spark has {slots}, with {max(slots - self._busy_slots(), 0)} free"
        )


def _driver_hosts(context: SparkContext) -> tuple[str, str]:
    """The address that executors reach the driver by, and the one that it binds. Spark puts IPv6 ones in brackets."""
    host = str(context.getConf().get("spark.driver.host"))
    return host.strip("[]"), context.getConf().get("spark.driver.bindAddress", host).strip("[]")


def _profile_without_gpus(context: SparkContext) -> ResourceProfile | None:
    """If tasks take a GPU by default, the profile for the servers' tasks, which take only a core.

    With dynamic allocation, Spark would start further executors for it, so the servers keep the default there.
    """
    if not context.getConf().get("spark.task.resource.gpu.amount") or _allocates_dynamically(context):
        return None
    return ResourceProfileBuilder().require(TaskResourceRequests().cpus(1)).build


def _allocates_dynamically(context: SparkContext) -> bool:
    return str(context.getConf().get("spark.dynamicAllocation.enabled")).lower() == "true"


def _without_java_frames(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return "\n".join(dict.fromkeys(lines))  # Spark repeats the cause.


def _run_task(spec: TaskSpec, stdin: Iterable[bytes]) -> list[bytes | str]:
    task = TaskContext.get()
    assert task
    if assigned := task.resources().get("gpu"):  # Spark only lists a task's GPUs, and does not hide the others.
        spec = replace(spec, options=replace(spec.options, gpus=list(assigned.addresses)))
    return [run_task(spec, stdin)]


def _is_active() -> bool:
    return SparkContext._active_spark_context is not None


@contextlib.contextmanager
def _new_session(slots: int) -> Iterator[None]:
    if SparkContext._gateway is None and "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit has chosen the master.
        with SparkSession.builder.getOrCreate():
            yield
        return
    java = f"{home}/bin/java" if (home := os.environ.get("JAVA_HOME")) else "java"
    if not shutil.which(java):
        raise FileNotFoundError(
            f"the spark engine needs Java 17 or later, and finds no {java}; install it, or set JAVA_HOME"
        )
    builder = SparkSession.builder.config(
        map={
            "spark.master": f"local[{max(slots, usable_cores())}]",
            "spark.app.name": "paramhub",
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": False,
            "spark.ui.showConsoleProgress": False,
        }
    )
    with contextlib.ExitStack() as started:
        if SparkContext._gateway is None:
            started.callback(_end_jvm)
        started.enter_context(builder.getOrCreate())
        yield


def _end_jvm() -> None:
    """Stopping a session leaves its JVM running. The JVM exits when its standard input is closed."""
    if gateway := SparkContext._gateway:
        SparkContext._gateway = SparkContext._jvm = None
        gateway.shutdown()
        gateway.proc.communicate()
