"""Engines start, watch and stop processes, and do nothing else. Parameters never pass through them."""

from concurrent.futures import Future
from typing import Literal, Protocol

from paramhub import _limits
from paramhub._settings import Plan

Role = Literal["coordinator", "server", "worker"]


class Process(Protocol):
    @property
    def outcome(self) -> Future[bytes | str]:
        """What the job returned or, as text, how the process ended without that."""

    def stop(self, grace: float = 0) -> None:
        """Ends the process after at most `grace` seconds, and waits until it is gone."""


class Engine(Protocol):
    @property
    def host(self) -> str:
        """This machine's address, as the engine's processes reach it."""

    def start(self, role: Role, index: int, job: bytes) -> Process:
        """Has a new process run `pickle.loads(job)()`, which returns bytes. The job holds secrets."""

    def close(self) -> None:
        """Frees all that the engine took. Its processes have been stopped."""


def open_engine(name: object, plan: Plan) -> Engine:
    from paramhub._engines.local import LocalEngine

    _limits.one_of("engine", name, "local")
    return LocalEngine(plan.workers)
