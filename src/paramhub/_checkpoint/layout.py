"""The names in a folder of checkpoints."""

import re

from paramhub._checkpoint import storage
from paramhub._checkpoint.manifest import MANIFEST
from paramhub._checkpoint.storage import join, naming

_DELTAS = "deltas"


def checkpoint_path(root: str, round: int) -> str:
    return join(root, f"round-{round:09}")


def delta_path(root: str, number: int) -> str:
    return join(root, _DELTAS, f"{number:09}")


def deltas_folder(root: str) -> str:
    return join(root, _DELTAS)


def checkpoints(root: str) -> list[str]:
    """The paths of all checkpoints, finished or not, the oldest first."""
    return [checkpoint_path(root, round) for round in _numbers(root, "round-")]


def delta_numbers(root: str) -> list[int]:
    """The numbers of all deltas, finished or not, in order."""
    return _numbers(deltas_folder(root), "")


def is_finished(path: str) -> bool:
    with naming(path, "read"):
        return storage.at(path).exists(join(path, MANIFEST))


def _numbers(folder: str, prefix: str) -> list[int]:
    pattern = re.compile(prefix + "([0-9]{9}|[1-9][0-9]{9,18})")
    with naming(folder, "read"):
        return sorted(int(match[1]) for name in storage.at(folder).names(folder) if (match := pattern.fullmatch(name)))
