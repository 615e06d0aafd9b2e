"""Keeps the replicas of a shard on different Spark executors, and on different hosts where it can.

Spark has no such rule of its own. So each server's task gets an input whose preferred location is the chosen executor.
"""

import contextlib
import logging
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from py4j.protocol import Py4JError
from pyspark import RDD, SparkContext
from pyspark.serializers import NoOpSerializer

_log = logging.getLogger("paramhub.engine")
_STATUS_MILLISECONDS = 2000


class _Executor(NamedTuple):
    id: str
    host: str


class ServerPlacement:
    def __init__(self, context: SparkContext, replicas: int) -> None:
        self._context, self._scala, self._replicas = context, context._jsc.sc(), replicas
        self._started: dict[int, tuple[str, _Executor | None]] = {}  # Each server's job group, and the choice for it.

    def await_executors(self, seconds: float) -> None:
        """Waits at most this long until each replica of a shard can have an executor of its own."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and len(self._free_slots([])) < self._replicas:
            time.sleep(0.1)

    def input_for(self, index: int, group: str, servers: Collection[int]) -> "RDD[bytes] | None":
        """The empty input for this server's task, or None if no executor has room for it now.

        `servers` has the numbers of the cluster's servers. In a resize, those that are new are not yet among them.
        """
        with contextlib.suppress(Py4JError):  # The status store lags behind the scheduler, by at most these events.
            self._scala.listenerBus().waitUntilEmpty(_STATUS_MILLISECONDS)
        places = {other: self._place_of(other) for other in self._started if other in servers}
        last_place = places.pop(index, None)  # Spark may not know yet that this executor is lost.
        # A shard's replicas are on consecutive servers of a ring.
        ring, reach = sorted({*servers, index}), range(1, self._replicas)
        before = [places.get(ring[(ring.index(index) - step) % len(ring)]) for step in reach]
        after = [places.get(ring[(ring.index(index) + step) % len(ring)]) for step in reach]
        certain = before + after if index in servers else before  # A resize may yet add others after this one.
        free = self._free_slots(list(places.values()))

        def crowding(executor: _Executor) -> tuple[int, ...]:
            on_its_host = sum(each.host == executor.host for each in before + after if each)
            return certain.count(executor), after.count(executor), executor == last_place, on_its_host, -free[executor]

        chosen = min(free, key=crowding, default=None)
        self._started[index] = group, chosen
        if chosen is None or chosen in certain:
            _log.warning(
                "server %d may share a Spark executor with a replica of its shards, and would be lost with it, as no "
                "other executor has a free slot now",
                index,
            )
        return chosen and self._input_on(chosen)

    def _place_of(self, index: int) -> _Executor | None:
        """Where a server runs or, until Spark reports that, where it was asked to."""
        (group, chosen), tracker = self._started[index], self._context.statusTracker()
        for job in filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(group))):
            for task in self._as_list(self._scala.statusStore().taskList(job.stageIds[0], 0, 1)):
                return _Executor(task.executorId(), task.host())
        return chosen

    def _free_slots(self, places: list[_Executor | None]) -> dict[_Executor, int]:
        """The executors that have any. Servers whose tasks are about to start in `places` count too."""
        running, free = self._scala.taskScheduler().runningTasksByExecutors(), {}
        for each in self._as_list(self._scala.statusStore().executorList(True)):
            if each.id() != "driver":
                executor = _Executor(each.id(), each.hostPort().rpartition(":")[0] or each.hostPort())
                busy = running.apply(executor.id) if running.contains(executor.id) else 0
                free[executor] = each.maxTasks() - max(busy, places.count(executor))
        return {executor: slots for executor, slots in free.items() if slots > 0}

    def _input_on(self, executor: _Executor) -> "RDD[bytes]":
        jvm: Any = self._context._jvm
        as_seq, of_bytes = jvm.PythonUtils.toSeq, jvm.scala.reflect.ClassTag.AnyRef()
        located = jvm.scala.Tuple2(b"", as_seq([f"executor_{executor.host}_{executor.id}"]))
        rdd = self._scala.makeRDD(as_seq([located]), of_bytes).toJavaRDD()
        return RDD(rdd, self._context, NoOpSerializer())

    def _as_list(self, sequence: Any) -> list[Any]:
        return [sequence.apply(at) for at in range(sequence.size())]
