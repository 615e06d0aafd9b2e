"""The errors that paramhub raises, beside `ValueError`, `TypeError` and `KeyError` for wrong arguments."""

import builtins
import functools
import traceback
from typing import Any

import msgspec


class Error(Exception):
    """The base of paramhub's own errors."""


class WorkerFailed(Error):
    """A worker raised an exception or died for good. `rank` names it, and the text holds its traceback."""

    def __init__(self, rank: int, cause: str) -> None:
        super().__init__(rank, cause)
        self.rank = rank

    def __str__(self) -> str:
        return f"worker {self.rank} failed: {self.args[1]}"


class ClusterLost(Error):
    """The coordinator or a shard's last copy is gone or out of reach, or this process was declared dead."""


class AuthenticationError(Error):
    """A peer has another token or protocol version, or a certificate that is not trusted."""


class CheckpointError(Error):
    """A saved model cannot be written or read. The text names the file."""


class OutOfMemory(Error, MemoryError):
    """A server has no memory for a step or a call, so nothing of it was applied. The message names the parameter.

    The cluster goes on: you can read it, save it and delete rows. Its checkpoints, if any, are up to date.
    """


class JournalFull(Error):
    """The coordinator cannot write its journal, and refuses every change until it can."""


class UnbalancedError(Error):
    """A table's pushes load some servers far more than others. See `BalanceCheck`."""


class RankTaken(ValueError):
    """The rank that a worker asks for has a process, which may be a frozen one."""


class BarrierInDoubt(Error, ValueError):
    """A barrier without a point cannot be matched with those of the other workers."""


class _CodeError(Error):
    """An exception in a user's rule or function on a server. It is also of the original's built-in type."""

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return _code_error, (type(self).__name__, str(self))


def _code_error(kind: str, text: str) -> Exception:
    return _code_error_type(kind)(text)


@functools.cache
def _code_error_type(kind: str) -> type[Exception]:
    original = _PLAIN_BUILTINS.get(kind)
    return type(kind, (_CodeError, original) if original else (_CodeError,), {"__module__": "paramhub"})


_PLAIN_BUILTINS: dict[str, type[Exception]] = {
    name: kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type)
    and issubclass(kind, Exception)
    and not issubclass(kind, (OSError, StopIteration, ExceptionGroup, SyntaxError))  # these mean something to a caller
    and UnicodeError not in kind.__bases__  # these take more than a text
}
_PASSED_ON = (
    ClusterLost,
    AuthenticationError,
    CheckpointError,
    OutOfMemory,
    JournalFull,
    KeyError,
    TypeError,
    RankTaken,
    BarrierInDoubt,
    ValueError,
    MemoryError,
)


class Failure(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """An exception, in the form that travels between processes."""

    kind: str
    text: str
    from_users_code: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, _CodeError):
            return cls(type(error).__name__, str(error), from_users_code=True)
        for kind in _PASSED_ON:
            if isinstance(error, kind):
                return cls(kind.__name__, str(error.args[0]) if kind is KeyError and error.args else str(error))
        return cls("Error", "".join(traceback.format_exception(error)))

    def exception(self) -> Exception:
        if self.from_users_code:
            return _code_error(self.kind, self.text)
        return next((kind for kind in _PASSED_ON if kind.__name__ == self.kind), Error)(self.text)


def blame(what: str, error: BaseException, note: str = "") -> Exception:
    """Wraps an exception from a user's code, so that it reaches the caller with its traceback."""
    kind = next((base.__name__ for base in type(error).__mro__ if _PLAIN_BUILTINS.get(base.__name__) is base), "Error")
    return _code_error(kind, f"{what} failed:\n{''.join(traceback.format_exception(error))}{note}".rstrip())
