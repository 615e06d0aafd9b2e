"""The names in a folder of checkpoints."""

import math
import re

from paramhub._checkpoint import storage
from paramhub._checkpoint.manifest import MANIFEST
from paramhub._checkpoint.storage import join, naming

_DELTAS = "deltas"


def checkpoint_name(round: int) -> str:
    return f"round-{round:09}"


def delta_name(number: int) -> str:
    return f"{_DELTAS}/{number:09}"


def checkpoint_path(root: str, round: int) -> str:
    return join(root, checkpoint_name(round))


def delta_path(root: str, number: int) -> str:
    return join(root, delta_name(number))


def saved_path(root: str, name: str) -> str:
    """Where `worker.save` puts a model."""
    return join(root, "saved", name)


def round_of(path: str) -> int:
    """The round in a checkpoint's name, or 0 if the path is no checkpoint's."""
    match = re.search(r"/round-([0-9]+)(\?|\Z)", path)
    return int(match[1]) if match else 0


def deltas_folder(root: str) -> str:
    return join(root, _DELTAS)


def rounds(root: str) -> list[int]:
    """The rounds of all checkpoints, finished or not, in order."""
    return _numbers(root, "round-")


def checkpoints(root: str, through: float = math.inf) -> list[str]:
    """The paths of those checkpoints, up to a round."""
    return [checkpoint_path(root, round) for round in rounds(root) if round <= through]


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
