"""The stated limits, far above real use, and the checks of plain arguments. docs/reference/limits.md lists them."""

import math
import numbers
import re
from typing import TypeVar

NAME_LENGTH = 1024
DIM = 2**16
SLOTS = 64
IDS_PER_CALL = 2**27
VALUES_PER_CALL = 2**31  # of a table: ids times dim
ROWS_PER_SHARD = 2**32 - 2
SPILLED_ROWS = 2**30  # of a shard, on a server with a spill_dir
EXPIRY_ROUNDS = 2**40
TASKS = 2**40
GATHERED_BYTES = 2**25  # of all workers' arrays in one `all_gather` or `broadcast`
POINT_LENGTH = 16  # numbers in a barrier's point
SET_UP_CALLS = 2**16  # changes before the workers' first steps that a job remembers
METRICS = 256  # names in one cluster
TENSOR_VALUES = 2**34
INITIAL_VALUE = 1e37  # so that every draw of an initialiser is a finite float32
HEADER_BYTES = 2**26
REQUEST_BYTES = 2**37
CONNECTIONS = 16384  # to one process
UNPROVEN_CONNECTIONS = 256  # past it, the oldest is closed
HANDSHAKE_SECONDS = 30.0
STARTUP_SECONDS = 60.0  # the least time that a new process gets to join, however short the timeout
RESTARTS, RESTART_SECONDS = 10, 600.0  # a coordinator or server that dies this often in this time ends the job
LEAST_MEMORY = 10_000  # bytes of a memory_limit; a smaller number was meant in another unit
WORKERS = 4096
SERVERS = 1024
SECURE_WORKERS, SECURE_SUM_WORKERS = 256, 32  # More would leave too few of an integer's bits to each.

_Choice = TypeVar("_Choice", bound=str)


def whole(name: str, value: object, least: int = 0, most: int = 2**63 - 1) -> int:
    """`value` as an int, if it is a whole number within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r:.80}")
    number = int(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least:,}, not {number:,}")
    if number > most:
        raise ValueError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def real(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    """`value` as a float, if it is a finite number within the bounds."""
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r:.80}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}")
    if number < least:
        raise ValueError(f"{name} must be at least {least:g}, not {number:g}")
    if number > most:
        raise ValueError(f"{name} must be at most {most:g}, not {number:g}")
    return number


def size(name: str, value: object) -> int:
    """`value` in bytes, if it is a number of them or a text such as "8GB", "1.5 GiB" or "512Mi"."""
    if isinstance(value, str):
        if not (match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", value, re.I | re.A)):
            raise ValueError(f'{name} must be a size such as "8GB" or "512MiB", not {value!r:.80}')
        value = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    if isinstance(value, bool) or (number := real(name, value, most=2**62)) < LEAST_MEMORY:
        raise ValueError(f'{name} is in bytes, and must be at least {LEAST_MEMORY:,}; give a unit, as in "8GB"')
    return int(number)


def one_of(name: str, value: object, *choices: _Choice) -> _Choice:
    """`value`, if it is among the choices."""
    for choice in choices:
        if isinstance(value, str) and value == choice:
            return choice
    raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r:.80}")
