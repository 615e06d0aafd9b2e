"""The driver's side of a fit: it hands out the data, shows the progress, and validates."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any, Self

from paramhub._cluster.cluster import Cluster
from paramhub._fit.examples import Partition
from paramhub._fit.line import Delivery, Done, EpochEnded, Hangup, Hello, Line, Ready, Start
from paramhub._fit.progress import Bar
from paramhub._fit.schedule import Schedule
from paramhub._stats.record import Key
from paramhub._store.arrays import Floats
from paramhub._wire.channel import Channel, shut_down
from paramhub._wire.membership import Endpoint
from paramhub._wire.sockets import Acceptor, bind, join_address, split_address

_LAST_WORDS_SECONDS = 1.0  # for the progress that a worker sent just before it returned


class Desk:
    """Serves each worker in a thread. If that raises, it keeps the `failure` and hangs up, which ends the run."""

    def __init__(
        self,
        cluster: Cluster,
        partition: Partition | None,
        initial: list[Floats],
        stale: list[str],
        schedule_for: Callable[[tuple[int, ...]], Schedule],
        validate: Callable[[], object],
    ) -> None:
        self.history: list[dict[str, Any]] = []
        self.failure: BaseException | None = None
        self._cluster, self._partition, self._initial, self._stale = cluster, partition, initial, stale
        self._schedule_for, self._validate = schedule_for, validate
        self._first_round = 0
        self._ready: dict[int, Ready] = {}
        self._all_ready = threading.Barrier(cluster._driver.config.workers)
        self._delivering = threading.Lock()  # so that one part at a time is in memory
        self._served: dict[threading.Thread, Channel] = {}
        self._bar = Bar()
        host, _ = split_address(cluster.address)
        credentials = replace(
            cluster._driver.endpoint.credentials, token=secrets.token_hex(24), driver_key=secrets.token_bytes(32)
        )
        self._listener = bind(join_address(host, 0))
        self.endpoint = Endpoint(join_address(host, self._listener.getsockname()[1]), credentials)

    def __enter__(self) -> Self:
        Acceptor(self.endpoint.credentials, self._serve).open(self._listener)
        return self

    def __exit__(self, *_: object) -> None:
        shut_down(self._listener)
        self._listener.close()
        self._all_ready.abort()
        for channel in list(self._served.values()):
            shut_down(channel.socket)
        deadline = perf_counter() + _LAST_WORDS_SECONDS
        for thread in list(self._served):
            thread.join(max(deadline - perf_counter(), 0))
        self._bar.stop()

    def _serve(self, channel: Channel) -> None:
        self._served[threading.current_thread()] = channel
        line = Line(channel, self.endpoint.credentials)
        try:
            while True:
                match line.listen():
                    case Hello(rank):
                        self._deliver(line, rank)
                    case Ready() as ready:
                        line.answer(self._start(ready))
                    case Done(batches):
                        self._bar.advance(batches)
                    case EpochEnded():
                        self._end_epoch()
                        line.answer(None)
        except (Hangup, threading.BrokenBarrierError):
            pass  # the worker has returned, or the run says what became of it
        except BaseException as error:
            self.failure = self.failure or error
        finally:
            channel.close()

    def _deliver(self, line: Line, rank: int) -> None:
        with self._delivering:
            part = None
            if self._partition:
                with self._timing("driver.split"):
                    part = self._partition.part(rank)
            with self._timing("driver.broadcast"):
                line.answer(Delivery(part, self._initial if rank == 0 else None))

    def _start(self, ready: Ready) -> Start:
        self._ready[ready.rank] = ready
        self._all_ready.wait()
        everyone = [self._ready[rank] for rank in sorted(self._ready)]
        schedule = self._schedule_for(tuple(each.examples for each in everyone))
        schedule.check()
        if ready.rank == 0:  # the others wait for its tensors, so no progress comes before this
            self._first_round = self._cluster.status().round
            self._bar.start(schedule.total_batches)
        return Start(schedule, [] if any(each.steps for each in everyone) else self._stale)

    def _end_epoch(self) -> None:
        if self._cluster.status().round == self._first_round:
            return  # this epoch had ended before the fit was resumed, and its model is gone
        with self._timing("driver.validate"):
            metrics = self._validate()
        if not isinstance(metrics, Mapping):
            raise TypeError(f'validate must return a dict, such as {{"loss": 0.3}}, not {metrics!r:.80}')
        self.history.append(dict(metrics))
        self._bar.show(metrics)

    @contextlib.contextmanager
    def _timing(self, key: Key) -> Iterator[None]:
        start = perf_counter()
        yield
        self._cluster._recorder.span(key, start, perf_counter())
