"""Compiles a rule into the loop over rows, or runs a whole-tensor rule as it is."""

import functools
import hashlib
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
import numba
import numpy as np

from paramhub import _code
from paramhub._errors import blame
from paramhub._jit import inline, kernel
from paramhub._rule import RuleKind
from paramhub._spec import RuleSpec
from paramhub._store.arrays import Floats, Ids
from paramhub._store.machine import AHEAD, pointer, prefetch_row

_loops: "weakref.WeakKeyDictionary[RuleKind[...], Callable[..., None]]" = weakref.WeakKeyDictionary()
_tried: "weakref.WeakKeyDictionary[RuleKind[...], set[tuple[int, int]]]" = weakref.WeakKeyDictionary()
_rule: Callable[..., None]  # each copy of `_loop` has its own


def _loop(
    values: Floats,
    stride: int,
    state: Floats,
    state_stride: int,
    rows: Ids,
    grads: Floats,
    width: int,
    state_shape: tuple[int, int],
    t: int,
    settings: tuple[Any, ...],
) -> None:
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch_row(values, max(rows[i + AHEAD], 0) * stride, stride)
        if rows[i] >= 0:
            w = numba.carray(pointer(values, rows[i] * stride), width)
            slots = numba.carray(pointer(state, rows[i] * state_stride), state_shape)
            _rule(w, numba.carray(pointer(grads, i * width), width), slots, t, *settings)  # noqa: F821


def update_for(spec: RuleSpec, width: int) -> "Update":
    """Finds, tries and compiles a rule for rows of this width, or says why it cannot."""
    kind = _code.find(spec.code)
    if not isinstance(kind, RuleKind) or kind.traits.whole != spec.whole:
        raise TypeError(f"{spec.name} on the servers is not the kind of rule that the parameter was created with")
    if not (kind.built_in or spec.whole):
        _try_in_python(kind, spec, width)
    return _shared_update(kind, msgspec.msgpack.encode(spec))


@functools.lru_cache(maxsize=16)  # a schedule gives hundreds of tensors the same new settings
def _shared_update(kind: RuleKind[...], spec: bytes) -> "Update":
    return Update(kind, msgspec.msgpack.decode(spec, type=RuleSpec))


def _try_in_python(kind: RuleKind[...], spec: RuleSpec, width: int) -> None:
    """Compiled code checks no index, so a rule that uses more slots than it declared would spoil other rows."""
    if not width or (spec.slots, width) in _tried.setdefault(kind, set()):
        return
    slots = np.zeros((spec.slots, spec.slot_width or width), np.float32)
    try:
        with np.errstate(all="ignore"):
            kind.function(np.ones(width, np.float32), np.ones(width, np.float32), slots, 1, **spec.settings)
    except IndexError as error:
        raise blame(f"trying the rule {spec.name} with slots={spec.slots} on a row of {width}", error) from None
    except Exception:
        pass  # it may object to these made-up values; real faults show when it is compiled or run
    _tried[kind].add((spec.slots, width))


class Update:
    """A rule with its settings, ready to run."""

    def __init__(self, kind: RuleKind[...], spec: RuleSpec) -> None:
        wanted = kind.spec(**spec.settings)
        if wanted.slots > spec.slots or wanted.slot_width != spec.slot_width:
            raise ValueError(f"{wanted} needs more state than the parameter was created with")
        self._spec, self._kind, self._settings = spec, kind, wanted.settings
        if spec.whole:
            return
        # Built-in rules round for themselves. In a user's, one float64 would halve the speed.
        self._arguments = tuple(value if kind.built_in else _single(value) for value in wanted.settings.values())
        try:
            if kind not in _loops:
                _loops[kind] = _compile(kind.function)
            self._loop = _loops[kind]
            nothing = np.empty(0, np.float32)
            self.rows(nothing, 0, nothing, 0, np.empty(0, np.int64), nothing, 0, 1)
        except Exception as error:
            raise blame(f"compiling the rule {spec.name}", error) from None

    def rows(
        self,
        values: Floats,
        stride: int,
        state: Floats,
        state_stride: int,
        rows: Ids,
        grads: Floats,
        width: int,
        t: int,
    ) -> None:
        """Runs the rule on each of `rows` that is not below 0, with the next `width` of `grads`."""
        shape = (self._spec.slots, self._spec.slot_width or width)
        try:
            self._loop(values, stride, state, state_stride, rows, grads, width, shape, t, self._arguments)
        except numba.core.errors.NumbaError:
            raise
        except Exception as error:
            raise blame(f"the rule {self._spec.name}", error) from None

    def whole(self, values: Floats, state: Floats, grad: Floats, shape: tuple[int, ...], t: int) -> None:
        """Runs the rule on copies, so that an exception changes nothing."""
        slot_shape = (self._spec.slot_width,) if self._spec.slot_width else shape
        w, slots = values.reshape(shape).copy(), state.reshape(self._spec.slots, *slot_shape).copy()
        try:
            self._kind.function(w, grad.reshape(shape).copy(), slots, t, **self._settings)
            if not np.isfinite(w).all():
                raise ValueError("it gave NaN or infinity")
        except (Exception, SystemExit) as error:
            raise blame(f"the rule {self._spec.name}", error) from None
        values[:], state[:] = w.reshape(-1), slots.reshape(-1)


def _single(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(np.float32, value))
    return np.float32(value) if isinstance(value, float) else value


def _compile(function: Callable[..., None]) -> Callable[..., None]:
    rule, fingerprint = _prepare(function, frozenset())
    loop: Callable[..., None] = _copy(_loop, fingerprint, globals() | {"_rule": rule}, ())
    return kernel(loop, cache=fingerprint is not None)


def _prepare(function: Any, callers: frozenset[Any]) -> tuple[Any, str | None]:
    """The function for inlining, with the plain functions that it calls; and a hash of all that its code depends on.

    There is no hash, and so no cache on disk, if it uses a value that cannot be told by its text.
    """
    code, described = function.__code__, []
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    used = {name: function.__globals__[name] for name in _names(code) if name in function.__globals__}
    used |= dict(zip(code.co_freevars, cells, strict=True))
    for name, value in used.items():
        if inspect.isfunction(value) and not _from_library(value) and value not in callers:
            used[name], description = _prepare(value, callers | {function})
        else:
            description = _describe(value)
        described.append(description and (name, description))
    text = repr((_code.code_digest(code), described, function.__defaults__))
    fingerprint = hashlib.sha256(text.encode()).hexdigest()[:24] if all(described) else None
    closure = tuple(types.CellType(used[name]) for name in code.co_freevars)
    return inline(_copy(function, fingerprint, function.__globals__ | used, closure)), fingerprint


def _names(code: types.CodeType) -> list[str]:
    inner = (name for item in code.co_consts if isinstance(item, types.CodeType) for name in _names(item))
    return [*code.co_names, *inner]


def _from_library(value: Any) -> bool:
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    return module.partition(".")[0] in ("numpy", "numba", "math", "builtins", "random")


def _describe(value: Any) -> str | None:
    if isinstance(value, tuple):
        return repr(value) if all(map(_describe, value)) else None
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    return (
        f"{getattr(value, '__module__', '')}.{value.__name__}"
        if hasattr(value, "__name__") and _from_library(value)
        else None
    )


def _copy(function: Any, fingerprint: str | None, names: dict[str, Any], closure: tuple[types.CellType, ...]) -> Any:
    # Numba passes no argument by keyword alone, and names machine code, in memory and on disk, by `__qualname__`.
    code = function.__code__
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    defaults = None if function.__code__.co_kwonlyargcount else function.__defaults__
    copy = types.FunctionType(code, names, function.__name__, defaults, closure)
    copy.__qualname__ = f"{function.__name__}_{fingerprint}"
    return copy
