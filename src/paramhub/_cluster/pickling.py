"""Pickles of users' code, for the processes that the driver starts."""

import io
import multiprocessing
import pickle
import sys
import types
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.from_main: dict[str, object] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return _in_file, (*self.dispatch_table[types.CodeType](value), value.co_filename)
        name = value.__name__ if isinstance(value, type | types.FunctionType) else None
        if name and vars(sys.modules["__main__"]).get(name) is value:
            self.from_main[name] = value
        return super().reducer_override(value)


def _in_file(make: Any, arguments: tuple[Any, ...], file: str) -> Any:
    return make(*arguments).replace(co_filename=file)


def dumps(value: object) -> bytes:
    """`pickle.loads` reads it, and so does `loads_into_main`."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(value)
    pickler.dump(dict(pickler.from_main))
    return stream.getvalue()


def loads_into_main(data: bytes) -> Any:
    """Also names the script's classes and functions in `__main__`, where `torch.save` and a `Pool` look for them."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    # A new `Process` copies this dictionary, and `spawn` and `forkserver` unpickle it before the process's target.
    vars(multiprocessing.current_process())["_config"]["paramhub"] = _Script(unpickler.load())
    return value


class _Script:
    """Names a script's classes and functions in `__main__`: here, and in each process that unpickles this."""

    def __init__(self, named: dict[str, object]) -> None:
        vars(sys.modules["__main__"]).update(named)
        self._named = named

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _unpickled_script, (dumps(self._named),)
        except Exception:  # a global value may have become a lock or a file since; most children need none of it
            return _Script, ({},)


def _unpickled_script(data: bytes) -> _Script:
    return _Script(pickle.loads(data))
