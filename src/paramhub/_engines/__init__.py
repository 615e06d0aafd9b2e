"""Engines start, watch and stop processes, and do nothing else. Parameters never pass through them."""

import importlib.util
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

from paramhub._core import limits
from paramhub._core.settings import ClusterConfig

Role = Literal["coordinator", "server", "worker"]
EXIT_SECONDS = 10.0  # How long a process whose job has returned may take to flush its files, before it is killed.


@dataclass(frozen=True)
class Ray:
    """The Ray engine, as in `Cluster(engine=ph.Ray(cpus=4, gpus=1))`. Each server reserves one CPU.

    Args:
        cpus: The CPUs that each worker reserves. Fractions are allowed, as in Ray.
        gpus: The GPUs that each worker reserves.
    """

    cpus: float = 1
    gpus: float = 0

    def __post_init__(self) -> None:
        limits.real("cpus", self.cpus, 0.0001)  # Ray counts in steps of this size.
        if limits.real("gpus", self.gpus, 0) > 1 and self.gpus % 1:
            raise ValueError(f"gpus must be a whole number if it is above 1, not {self.gpus}")


class NoRoom(str):
    """The outcome of a process that never ran, as the scheduler had no slot for it."""


def describe(outcome: bytes | str) -> str:
    """Why a server or coordinator has ended. If its job returned, it returned that text."""
    return str(outcome) if isinstance(outcome, str) else outcome.decode() or "it stopped"


class Process(Protocol):
    @property
    def outcome(self) -> Future[bytes | str]:
        """The bytes that the job returned or, if it did not return, a text that says how the process ended."""

    def stop(self, grace: float = 0) -> None:
        """Ends the process after at most `grace` seconds, and waits until it is gone."""


class Engine(Protocol):
    @property
    def host(self) -> str:
        """This machine's address, as the engine's processes reach it."""

    @property
    def bind_host(self) -> str:
        """The address to listen on for them. It differs from `host` behind NAT."""

    def start(self, role: Role, index: int, job: bytes) -> Process:
        """Has a new process run `pickle.loads(job)()`, which returns bytes. The job holds secrets."""

    def require_room(self, servers: int) -> None:
        """Raises `ValueError` if the scheduler is too small for this many servers beside the workers."""

    def release_server(self, index: int) -> None:
        """Frees what was reserved for a server that the cluster needs no longer."""

    def close(self) -> None:
        """Frees the engine's resources. Call it after stopping its processes."""


def open_engine(choice: object, config: ClusterConfig) -> Engine:
    name = "ray" if isinstance(choice, Ray) else limits.one_of("engine", choice, "local", "ray", "spark")
    if name == "ray":
        _require("ray", extra="ray")
        from paramhub._engines.on_ray import RayEngine

        return RayEngine(config, choice if isinstance(choice, Ray) else Ray())
    if name == "spark":
        _require("pyspark", extra="spark")
        from paramhub._engines.on_spark import SparkEngine

        return SparkEngine(config)
    from paramhub._engines.local import LocalEngine

    return LocalEngine(config.workers)


def _require(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise ModuleNotFoundError(
            f'the {extra} engine needs {module}, which the extra paramhub[{extra}] has: run pip install ".[{extra}]" '
            "in a clone of paramhub",
            name=module,
        )
