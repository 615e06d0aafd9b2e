"""Takes a worker's step in another thread, while its own goes on computing."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from paramhub._client.metrics import PendingMetrics
from paramhub._client.stepper import Stepper


class BackgroundStep:
    """`work` has the worker to itself from now on. Any other call but `log` waits until it is done."""

    def __init__(self, stepper: Stepper, lock: "threading.RLock", work: Callable[[], None]) -> None:
        self._stepper, self._done, has_lock = stepper, Future[None](), threading.Event()

        def run() -> None:
            with lock, stepper.timer.ignoring_this_thread():
                has_lock.set()
                try:
                    work()
                    self._done.set_result(None)
                except BaseException as error:
                    self._done.set_exception(error)

        threading.Thread(target=run, name="paramhub round", daemon=True).start()
        has_lock.wait()
        stepper.logged_meanwhile = self._logged = PendingMetrics()

    def wait(self) -> None:
        """Raises what the work has raised."""
        with self._stepper.timer.outside_compute("worker.wait"):
            self._done.exception()
        self._stepper.logged_meanwhile = None
        self._stepper.log(self._logged.values())
        self._done.result()
