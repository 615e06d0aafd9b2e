"""A rule with its settings, ready to run: compiled or, for a whole tensor, as it is."""

import dis
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from paramhub._core import builtins, code  # noqa: F401
from paramhub._core.errors import blame
from paramhub._core.rule import RuleKind
from paramhub._core.spec import RuleSpec
from paramhub._store.arrays import Floats
from paramhub._store.compiling import RowKind, compile_loop
from paramhub._store.cores import Pass, in_parts
from paramhub._store.descriptor import Records
from paramhub._store.jobs import JOB

_loops: "weakref.WeakKeyDictionary[RuleKind[...], dict[RowKind, Callable[..., bool]]]" = weakref.WeakKeyDictionary()
_tried: "weakref.WeakKeyDictionary[RuleKind[...], set[tuple[int, int]]]" = weakref.WeakKeyDictionary()


def update_for(spec: RuleSpec, width: int, rows: RowKind) -> "Update":
    """Finds, tries and compiles a rule for rows of this width, or says why it cannot."""
    kind = code.find(spec.code)
    if not isinstance(kind, RuleKind) or kind.traits.whole != spec.whole:
        raise TypeError(f"{spec.name} on the servers is not the kind of rule that the parameter was created with")
    if not (kind.built_in or spec.whole):
        _try_in_python(kind, spec, width)
    return _shared_update(kind, msgspec.msgpack.encode(spec), rows)


@functools.lru_cache(maxsize=256)  # A schedule gives hundreds of tensors the same new settings.
def _shared_update(kind: RuleKind[...], spec: bytes, rows: RowKind) -> "Update":
    return Update(kind, msgspec.msgpack.decode(spec, type=RuleSpec), rows)


def _try_in_python(kind: RuleKind[...], spec: RuleSpec, width: int) -> None:
    """Runs a user's rule once on a made-up row, to refuse the usual mistakes before any parameter has changed."""
    if not width or (spec.slots, width) in _tried.setdefault(kind, set()):
        return
    w, slots = np.ones(width, np.float32), np.zeros((spec.slots, width), np.float32)
    try:
        with np.errstate(all="ignore"):
            result = kind.function(w, np.full(width, 0.5, np.float32), slots, 1, **spec.settings)
    except IndexError as error:
        raise blame(f"trying the rule {spec.name} with slots={spec.slots} on a row of {width}", error) from None
    except Exception:
        pass  # The rule may object to the made-up values. Real faults show when it is compiled or run.
    else:
        _require_in_place(kind, result, w, 1)
    _tried[kind].add((spec.slots, width))


def _require_in_place(kind: RuleKind[...], result: object, w: Floats, before: Floats | int) -> None:
    """Refuses a rule that makes new values and leaves `w` as it was, since that would silently train nothing."""
    makes_new = (isinstance(result, np.ndarray) and result is not w) or _rebinds_w(kind.function.__code__)
    if makes_new and (w == before).all():
        raise TypeError(f"the rule {kind.__name__} must change w in place, as in `w -= ...` or `w[:] = ...`")


@functools.lru_cache(maxsize=64)
def _rebinds_w(bytecode: Any) -> bool:
    """Whether it has `w = a - b` or the like, as opposed to `w -= b`."""
    return any(
        (first.opname, second.opname, second.argval) == ("BINARY_OP", "STORE_FAST", bytecode.co_varnames[0])
        and not first.argrepr.endswith("=")
        for first, second in itertools.pairwise(dis.get_instructions(bytecode))
    )


class Update:
    """A rule with its settings, ready to run."""

    def __init__(self, kind: RuleKind[...], spec: RuleSpec, rows: RowKind) -> None:
        wanted = kind.spec(**spec.settings)
        if wanted.slots > spec.slots or wanted.slot_width != spec.slot_width:
            raise ValueError(f"{wanted} needs more state than the parameter was created with")
        self._spec, self._kind, self._settings = spec, kind, wanted.settings
        self.may_raise = spec.whole or not kind.built_in
        if spec.whole:
            return
        # Built-in rules round their own settings. A user's rule gets float32, as one float64 would halve its speed.
        self._arguments = tuple(value if kind.built_in else _single(value) for value in wanted.settings.values())
        try:
            if rows not in (loops := _loops.setdefault(kind, {})):
                loops[rows] = compile_loop(kind, rows)
            self._loop = loops[rows]
            self._loop(np.empty(0, JOB), 0, 0, self._arguments, 0, 0)
        except Exception as error:
            raise blame(f"compiling the rule {spec.name}", error) from None

    def run(self, jobs: Records, cost: int) -> bool:
        """Runs the rule on jobs that take as long as `cost` consecutive values. Returns whether one has overflowed."""
        try:
            # If a rule raises, each part stops at its first bad row. Replicas have equal parts, so they stay equal.
            return any(in_parts(self._work(jobs), cost, parts="fixed" if self.may_raise else "large"))
        except Exception as error:
            raise blame(f"the rule {self._spec.name}", error) from None

    def deferred(self, jobs: Records, cost: int) -> Pass[bool]:
        """The work of `run`, not yet begun. It is for rules that cannot raise."""
        return Pass(self._work(jobs), cost)

    def _work(self, jobs: Records) -> Callable[[int, int], bool]:
        return functools.partial(self._loop, jobs, self._spec.slots, self._spec.slot_width or 0, self._arguments)

    def whole(self, values: Floats, state: Floats, grad: Floats, shape: tuple[int, ...], t: int) -> None:
        """Runs the rule on copies, so that an exception changes nothing."""
        slot_shape = (self._spec.slot_width,) if self._spec.slot_width else shape
        w, slots = values.reshape(shape).copy(), state.reshape(self._spec.slots, *slot_shape).copy()
        try:
            result = self._kind.function(w, grad.reshape(shape).copy(), slots, t, **self._settings)
            if grad.any():
                _require_in_place(self._kind, result, w, values.reshape(shape))
            if not np.isfinite(w).all():
                raise ValueError("it gave NaN or infinity")
        except (Exception, SystemExit) as error:
            raise blame(f"the rule {self._spec.name}", error) from None
        values[:], state[:] = w.reshape(-1), slots.reshape(-1)


def _single(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(np.float32, value))
    return np.float32(value) if isinstance(value, float) else value
