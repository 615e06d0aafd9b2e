"""What the driver's processes run. Each job imports only what it needs, so that its process starts quickly."""

import contextlib
import functools
import pickle
import runpy
import sys
import traceback
from collections.abc import Callable
from typing import Any

from paramhub._cluster import signals
from paramhub._core.errors import ClusterLost, Error, Failure, WorkerFailed
from paramhub._core.importing import without_garbage_collection
from paramhub._transport.endpoint import Endpoint


def pack(job: Callable[..., bytes], *args: Any) -> bytes:
    return pickle.dumps(functools.partial(job, *args))


def coordinate(*args: Any) -> bytes:
    signals.ignore()
    from paramhub._coordinator import service

    service.coordinate(*args)
    return b""


def serve(endpoint: Endpoint, index: int, incarnation: int) -> bytes:
    """Returns why the server has ended."""
    signals.ignore()
    with without_garbage_collection(own_process=True):
        from paramhub._server.service import Server

    try:
        Server(endpoint, index, incarnation=incarnation).wait()
    except ClusterLost as lost:
        return str(lost).encode(errors="replace")
    return b""


def work(endpoint: Endpoint, rank: int, incarnation: int, call: bytes) -> bytes:
    """Runs the user's function, and returns the pickle of (result, None) or (None, error).

    The worker joins before it unpickles the function, whose imports may take longer than it is allowed for joining.
    """
    signals.delay()
    with without_garbage_collection(own_process=True):
        from paramhub._client.adapter import WorkerAdapter
        from paramhub._client.worker import Worker
        from paramhub._cluster import pickling

    try:
        with Worker(endpoint, rank, incarnation) as worker:
            Worker._launched = worker
            with WorkerAdapter(worker).outside_compute():
                function, args = pickling.loads_into_main(call)
            return pickling.dumps((function(worker, *args), None))
    except BaseException as error:
        if isinstance(error, SystemExit):
            failure = WorkerFailed(rank, f"it called sys.exit({error.code!r})") if error.code else None
            return pickle.dumps((None, failure))
        if isinstance(error, Error) and not Failure.of(error).from_users_code:
            with contextlib.suppress(Exception):  # A user's subclass of Error may fail to unpickle.
                pickle.loads(outcome := pickling.dumps((None, error)))
                return outcome
        text = "".join(traceback.format_exception(error))
        return pickle.dumps((None, WorkerFailed(rank, f"{type(error).__name__}\n\n{text.rstrip()}")))
    finally:
        Worker._launched = None


def run_script(_: object, argv: list[str]) -> None:
    """The function of `paramhub run`. The script gets the worker from `ph.connect()`."""
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
