"""The driver's side of processes that a scheduler's tasks run. See `task` for the other side."""

import contextlib
import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

from paramhub import _limits
from paramhub._engines import Engine
from paramhub._engines.local import ProcessOptions
from paramhub._engines.task import Ended, Errand, Logged, Message, Printed
from paramhub._wire import rpc

_ANSWER_SECONDS = 5.0  # for a task to confirm a stop; past it, its machine is taken to be gone


class Task(NamedTuple):
    """A scheduler's task that runs `attend`. `result` waits, and gives the scheduler's own failure as text."""

    result: Callable[[], bytes | str]
    cancel: Callable[[], None]


class Dispatcher:
    """Hands errands to a scheduler, and answers the tasks when they call. `shortage` says why one may not start."""

    def __init__(self, engine: Engine, timeout: float, shortage: Callable[[], str]) -> None:
        # A little less than the coordinator waits, as the scheduler knows the cause and the coordinator does not.
        self._patience, self._shortage = max(timeout, _limits.STARTUP_SECONDS) - 3, shortage
        self._numbers = itertools.count()
        self._unfinished: dict[int, RemoteProcess] = {}
        self._service = rpc.Service(engine.host, engine.bind_host, Message, self._serve)

    def start(
        self, title: str, job: bytes, submit: Callable[[Errand], Task], directory: bool = True
    ) -> "RemoteProcess":
        """With `directory`, the process works in the driver's, if its machine has that."""
        here = ProcessOptions(
            path=[os.path.abspath(entry) for entry in sys.path],  # noqa: PTH100  (links may differ between machines)
            directory=os.getcwd() if directory else None,  # noqa: PTH109
        )
        number = next(self._numbers)
        process = self._unfinished[number] = RemoteProcess()
        process.follow(submit(Errand(self._service.stub, number, title, job, here)), self._patience, self._shortage)
        process.freed.add_done_callback(lambda _: self._unfinished.pop(number))
        return process

    def close(self) -> None:
        """Waits until the scheduler has its slots back."""
        for process in list(self._unfinished.values()):
            process.free()
        self._service.close()

    def _serve(self, line: rpc.Connection) -> None:
        process = self._unfinished.get(line.receive().number)
        if process and process.accept(line):
            process.listen(line)
        else:
            line.reply(False)


class RemoteProcess:
    def __init__(self) -> None:
        self.outcome: Future[bytes | str] = Future()
        self.freed: Future[None] = Future()  # the task has returned
        self.silent = False  # it did not confirm a stop
        self._task: Task | None = None
        self._line: rpc.Connection | None = None
        self._decided, self._gone = threading.Event(), threading.Event()  # decided: no more calls are accepted
        self._lock = threading.Lock()

    def follow(self, task: Task, patience: float, shortage: Callable[[], str]) -> None:
        def await_result() -> None:
            try:
                self._settle(task.result())
            finally:
                self._settle("its task was lost")
                self._decided.set()
                self.freed.set_result(None)

        def await_call() -> None:
            if not self._decided.wait(patience) and self._withdraw():
                self._settle(f"its task did not start within {patience:g} s: {shortage()}")
                task.cancel()

        self._task = task
        for wait in (await_result, await_call):
            threading.Thread(target=wait, name="paramhub dispatcher", daemon=True).start()

    def accept(self, line: rpc.Connection) -> bool:
        with self._lock:
            if self._decided.is_set():
                return False
            self._line = line
            self._decided.set()
        return True

    def listen(self, line: rpc.Connection) -> None:
        try:
            line.reply(True)
            while not isinstance(report := line.receive(), Ended):
                _show(report)
        except rpc.Disconnected:
            self._settle("its task was lost, with the process or machine that ran it")
        finally:
            self._gone.set()

    def stop(self, grace: float = 0) -> None:
        if not self._withdraw() and self._line and not self._gone.wait(grace):
            self._line.end_replies()
            if not self._gone.wait(_ANSWER_SECONDS) and self._task:
                self.silent = True
                self._line.close()
                self._task.cancel()
        self._settle("its process was stopped")

    def free(self) -> None:
        if self._task and not (self._line and self._is_freed()):
            self._task.cancel()
            self._is_freed()

    def _is_freed(self) -> bool:
        with contextlib.suppress(TimeoutError):
            self.freed.result(_ANSWER_SECONDS)
        return self.freed.done()

    def _withdraw(self) -> bool:
        """Turns the task away when it calls, unless it has called."""
        with self._lock:
            self._decided.set()
            return self._line is None

    def _settle(self, outcome: bytes | str) -> None:
        with contextlib.suppress(InvalidStateError):  # the first cause counts
            self.outcome.set_result(outcome)


def _show(report: Printed | Logged) -> None:
    if isinstance(report, Logged):
        logging.getLogger(report.name).log(report.level, "%s", report.text)
        return
    with contextlib.suppress(OSError, ValueError):  # a closed stream is no reason to end the job
        print(report.text, end="", file=sys.stderr if report.to_stderr else sys.stdout, flush=True)
