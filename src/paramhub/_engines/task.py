"""What a Ray or Spark task does: it runs one job in a child, which can really be killed, and reports to the driver.

The job and its outcome travel by the scheduler. Beside that, the task holds a line to the driver, which carries the
child's output. The child lives no longer than the line, so the driver can stop it at once, and takes it along in death.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import Struct

from paramhub._engines import EXIT_SECONDS
from paramhub._engines.local import LocalProcess, ProcessOptions
from paramhub._wire import rpc


class Started(Struct, tag=True, array_like=True):
    """The task's first message. The reply says whether it may run its job."""

    number: int


class Printed(Struct, tag=True, array_like=True):
    to_stderr: bool
    text: str


class Logged(Struct, tag=True, array_like=True):
    name: str
    level: int
    text: str


class Ended(Struct, tag=True, array_like=True):
    """The child is gone, and the task is about to return."""


Message = Started | Printed | Logged | Ended


@dataclass(frozen=True)
class Errand:
    driver: rpc.Stub
    number: int
    title: str
    job: bytes = field(repr=False)
    options: ProcessOptions = field(repr=False)


def attend(errand: Errand, feed: Iterable[bytes] = ()) -> bytes | str:
    """Returns the child's outcome. `feed` is written to its standard input."""
    try:
        driver = errand.driver.connect()
        if not driver.call(Started(errand.number)):  # It was stopped meanwhile, or this is the scheduler's own retry.
            return "its task was lost"
    except rpc.Disconnected as error:
        return f"its task failed: {error}"

    def report(message: Message) -> None:
        with contextlib.suppress(rpc.Disconnected):
            driver.send(message)

    with contextlib.closing(driver):
        outcome = _run(errand, feed, driver, report)
        report(Ended())
    return outcome


def _run(errand: Errand, feed: Iterable[bytes], driver: rpc.Client, report: Callable[[Message], None]) -> bytes | str:
    given = errand.options
    (stdin, feeding), (printed, stdout), (complained, stderr) = os.pipe(), os.pipe(), os.pipe()
    copiers = [_in_thread(_copy, printed, False, report), _in_thread(_copy, complained, True, report)]
    options = replace(
        given,
        path=list(dict.fromkeys([*map(os.path.abspath, sys.path), *given.path])),  # the scheduler's own come first
        directory=given.directory if given.directory and os.access(Path(given.directory), os.X_OK) else None,
        log=lambda *record: report(Logged(*record)),
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
    )
    try:
        child = LocalProcess(errand.title, errand.job, options=options)
    finally:
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
    try:
        _in_thread(_stop_when_told, driver, child)
        with contextlib.suppress(BrokenPipeError), os.fdopen(feeding, "wb") as stream:
            stream.writelines(feed)
        outcome = child.outcome.result()
        child.stop(EXIT_SECONDS)
    finally:
        child.stop()
    for copier in copiers:
        copier.join(1.0)  # a daemon that the job started may keep the pipe open
    return outcome


def _copy(pipe: int, to_stderr: bool, report: Callable[[Printed], None]) -> None:
    with os.fdopen(pipe, errors="replace", newline="") as stream:
        while text := stream.readline(65536):
            report(Printed(to_stderr, text))


def _stop_when_told(driver: rpc.Client, child: LocalProcess) -> None:
    driver.wait_for_last_reply()
    child.stop()


def _in_thread(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="paramhub task", daemon=True)
    thread.start()
    return thread
