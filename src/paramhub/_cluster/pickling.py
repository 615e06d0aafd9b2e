"""Pickles of users' code, for the processes that the driver starts."""

import io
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
    vars(sys.modules["__main__"]).update(unpickler.load())
    return value
