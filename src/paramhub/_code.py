"""Users' rules and functions, by name. Names travel freely; code only from the driver to its own servers."""

import collections
import hashlib
import pickle
import pkgutil
import types
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

from paramhub._errors import blame

_defined: "weakref.WeakValueDictionary[str, Definition]" = weakref.WeakValueDictionary()
_times_defined: collections.Counter[str] = collections.Counter()
_received: "dict[str, bytes | str | Definition]" = {}  # a pickle, why there is none, or what it held
_listeners: "list[weakref.WeakMethod[Callable[[Definition], None]]]" = []


class Definition:
    """A function that servers run. Its key tells apart those of one name, as a notebook or a factory makes them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"expected a Python function, not {function!r:.80}")
        self.function: Callable[..., Any] = function
        self.__name__, self.__doc__ = function.__name__, function.__doc__
        stem = f"{function.__module__}.{function.__name__}#{code_digest(function.__code__)}"
        self.key = f"{stem}-{_times_defined[stem]}"
        _times_defined[stem] += 1

    @property
    def built_in(self) -> bool:
        return self.key.startswith(("paramhub.rules.", "paramhub.functions.", "paramhub._torch_rule."))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self.built_in:
            return pkgutil.resolve_name, (f"{self.function.__module__}:{self.__name__}",)
        return super().__reduce_ex__(protocol)

    def register(self) -> None:
        _defined[self.key] = self
        _listeners[:] = [listener for listener in _listeners if listener()]
        for listener in _listeners:
            if notify := listener():
                notify(self)


def code_digest(code: types.CodeType) -> str:
    """A hash of what the code does, whatever its file and line."""
    constants = [code_digest(item) if isinstance(item, types.CodeType) else item for item in code.co_consts]
    constants = [sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in constants]
    return hashlib.sha256(repr((code.co_code, constants, code.co_names, code.co_varnames)).encode()).hexdigest()[:16]


def watch(method: Callable[[Definition], None]) -> None:
    """Calls a bound method with each definition, present and future, for as long as its object lives."""
    _listeners.append(weakref.WeakMethod(method))
    for definition in defined():
        method(definition)


def defined() -> list[Definition]:
    return list(_defined.values())


def receive(key: str, pickled: bytes | str) -> None:
    """Keeps code whose signature was checked. It is unpickled when first needed, as that may import much."""
    _received.pop(key, None)
    _received[key] = pickled


def find(key: str) -> Definition:
    """The definition with this key or, failing that, the latest of its name where that cannot be a mix-up."""
    if key not in _received and key not in _defined:
        key = _by_name(key)
    found = _received.get(key) or _defined[key]
    if isinstance(found, str):
        raise ValueError(f"{_name(key)} cannot be sent to the servers: {found}")
    if isinstance(found, bytes):
        try:
            definition: Definition = pickle.loads(found)
        except Exception as error:
            raise blame(f"loading {_name(key)} on a server", error) from None
        found = _received[key] = definition
    return found


def _by_name(key: str) -> str:
    # A saved model keeps the name alone. A plugin's bytecode differs between versions of Python.
    path, has_digest, _ = key.partition("#")
    keys = [*_defined] if has_digest else [*_defined, *_received]
    matches = [known for known in keys if known.partition("#")[0] == path]
    if not matches and not has_digest:
        matches = [known for known in keys if _name(known) == _name(key) and not known.startswith("paramhub.")]
    if not matches:
        raise ValueError(
            f"the servers do not know {_name(key)}. Workers send names, never code: define it in the driver's "
            "process, outside the function that workers run, or start the servers with --plugin MODULE"
        )
    return matches[-1]


def _name(key: str) -> str:
    return key.partition("#")[0].rpartition(".")[2]
