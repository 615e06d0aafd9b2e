"""A parameter server: servers hold a model in shards and apply updates; workers pull, compute and push.

Start with `Cluster`. All that is not named in `__all__` is private.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from paramhub._core.errors import (
    AuthenticationError,
    CheckpointError,
    ClusterLost,
    Error,
    OutOfMemory,
    UnbalancedError,
    WorkerFailed,
)
from paramhub._core.settings import ASP, BSP, SSP, BalanceCheck, Checkpoints, Groups
from paramhub._core.spec import Decay

if TYPE_CHECKING:
    from paramhub import functions, init, rules
    from paramhub._client.follower import follow
    from paramhub._client.models import attach
    from paramhub._client.saved import load
    from paramhub._client.table import Table
    from paramhub._client.tensor import Tensor
    from paramhub._client.worker import Worker, connect
    from paramhub._cluster.cluster import Cluster
    from paramhub._core.function import function
    from paramhub._core.ids import hash_ids
    from paramhub._core.rule import rule
    from paramhub._engines import Ray
    from paramhub._fit.fit import fit
    from paramhub._stats import Stats

# These are imported when first used, so that the command line and the coordinator start without Numba.
_HOMES = {
    "Cluster": "_cluster.cluster",
    "Ray": "_engines",
    "Stats": "_stats",
    "Table": "_client.table",
    "Tensor": "_client.tensor",
    "Worker": "_client.worker",
    "attach": "_client.models",
    "connect": "_client.worker",
    "fit": "_fit.fit",
    "follow": "_client.follower",
    "function": "_core.function",
    "hash_ids": "_core.ids",
    "load": "_client.saved",
    "rule": "_core.rule",
}

__all__ = [
    "ASP",
    "BSP",
    "SSP",
    "AuthenticationError",
    "BalanceCheck",
    "CheckpointError",
    "Checkpoints",
    "Cluster",
    "ClusterLost",
    "Decay",
    "Error",
    "Groups",
    "OutOfMemory",
    "Ray",
    "Stats",
    "Table",
    "Tensor",
    "UnbalancedError",
    "Worker",
    "WorkerFailed",
    "attach",
    "connect",
    "fit",
    "follow",
    "function",
    "functions",
    "hash_ids",
    "init",
    "load",
    "rule",
    "rules",
]

# Users' pickles of rules, sync modes and torch models from releases up to 1bae6a5 name these modules.
for _moved in ("errors", "rule", "settings", "spec"):
    sys.modules[f"paramhub._{_moved}"] = importlib.import_module(f"paramhub._core.{_moved}")


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return globals().setdefault(name, getattr(importlib.import_module(f"paramhub.{_HOMES[name]}"), name))
        if name in __all__:
            return importlib.import_module(f"paramhub.{name}")
        raise AttributeError(f"module 'paramhub' has no attribute {name!r}")
