"""Compiles a rule, with the plain functions that it calls, into the loop over rows."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from paramhub import rules
from paramhub._core import code
from paramhub._core.jit import inline, kernel
from paramhub._core.rule import RuleKind
from paramhub._core.spec import Dtype
from paramhub._store.bounds import stays_in_its_row
from paramhub._store.decay import STAMP_WORDS, catch_up, stamp_row
from paramhub._store.descriptor import Records, floats_at, ids_at
from paramhub._store.formats import CODES
from paramhub._store.intrinsics import AHEAD, empty, is_finite_row, mix, pointer, prefetch_row, sum_of_squares
from paramhub._store.jobs import prefetch_terms, sum_terms
from paramhub._store.narrowing import round_at_random, widen_row

# `compile_loop` gives each copy of `_loop` its own values of these four.
# ruff: noqa: F821
_rule: Callable[..., None]
_is_users: bool
_narrow: int  # the code of a 16-bit type, or 0
_decays: bool


class RowKind(NamedTuple):
    """What a rule's loop is compiled for, so that it holds no code for any other kind of row."""

    dtype: Dtype = "float32"
    decays: bool = False


def _loop(jobs: Records, slots: int, slot_width: int, settings: tuple[Any, ...], start: int, stop: int) -> bool:
    """Runs the rule on the rows that begin between `start` and `stop` of the total cost. It skips rows below 0.

    Returns whether any job has overflowed.
    """
    overflowed = False
    for number in range(len(jobs)):
        job = jobs[number]
        count, width, stride, t, cost = job.count, job.width, job.stride, job.t, max(job.cost, 1)
        low, high = max(-(-start // cost), 0), min(-(-stop // cost), count)
        start, stop = start - count * cost, stop - count * cost
        if low >= high:
            continue
        rows, state_stride, powers_at = ids_at(job.rows_at, count), job.state_stride, job.powers_at
        values, state, grads = floats_at(job.values_at, 0), floats_at(job.state_at, 0), floats_at(job.grads_at, 0)
        # A user's rule may write to `g`, which replicas share, so it gets a copy.
        sums, shape = job.heads_at != 0, (slots, width if _is_users else slot_width or width)
        copies = sums or _is_users
        own, finite = empty(width if copies else 0, np.float32), True
        wide = empty(width if _narrow else 0, np.float32)
        for i in range(low, high):
            if i + AHEAD < high:
                prefetch_row(values, max(rows[i + AHEAD], 0) * stride, stride)
                if sums:
                    prefetch_terms(job, i + AHEAD)
            if rows[i] < 0:
                continue
            if copies:
                sum_terms(job, i, own, 0)
            if _narrow:
                widen_row(wide, 0, values, rows[i] * stride, width, _narrow)
            if _decays:  # This round's own decay comes after the rule, so it is left to the row's next reader.
                stamp_at = rows[i] * state_stride - STAMP_WORDS
                at = 0 if _narrow else rows[i] * stride
                catch_up(wide if _narrow else values, at, width, state, stamp_at, powers_at, t - 1)
                stamp_row(state, stamp_at, t - 1)
            w = numba.carray(pointer(wide, 0) if _narrow else pointer(values, rows[i] * stride), width)
            g = numba.carray(pointer(own, 0) if copies else pointer(grads, i * width), width)
            _rule(w, g, numba.carray(pointer(state, rows[i] * state_stride), shape), t, *settings)
            if _narrow:
                seed = mix(mix(np.uint64(ids_at(job.ids_at, 0)[i] ^ job.key)) ^ mix(np.uint64(t)))
                finite &= round_at_random(values, rows[i] * stride, w, 0, width, _narrow, seed)
            else:
                finite &= is_finite_row(w, 0, width)
        if not finite:
            job.overflowed, overflowed = 1, True
    return overflowed


def compile_loop(definition: RuleKind[...], rows: RowKind) -> Callable[..., bool]:
    """Compiles the loop for a rule. It is cached on disk, unless the rule uses a value that has no fingerprint."""
    is_users = not definition.built_in
    if is_users:
        _teach_clip()
    name, complete = code.fingerprint(definition.function)
    rule, slots = _prepared(definition.function, name, is_users, frozenset()), definition.traits.slots
    checked = is_users and (callable(slots) or not stays_in_its_row(rule, slots))
    inlined = inline(rule, makes_arrays=is_users, check_bounds=checked, disjoint=True)
    names = globals() | {"_rule": inlined, "_is_users": is_users, "_narrow": CODES[rows.dtype], "_decays": rows.decays}
    loop: Callable[..., bool] = _copy(_loop, f"{name}_{is_users}_{checked}_{rows.dtype}_{rows.decays}", names, ())
    return kernel(loop, cache=complete)


def _prepared(function: Any, fingerprint: str, is_users: bool, callers: frozenset[Any]) -> Any:
    compile_helper = functools.partial(inline, makes_arrays=is_users, check_bounds=is_users)
    used = {
        name: compile_helper(_prepared(value, code.fingerprint(value)[0], is_users, callers | {function}))
        if code.is_helper(value) and value not in callers
        else value
        for name, value in code.captured(function).items()
    }
    if used.get("_sum_of_squares") and function.__module__ == rules.__name__:
        used["_sum_of_squares"] = sum_of_squares  # The compiler may not reorder a sum of floats to use vectors.
    closure = tuple(types.CellType(used[name]) for name in function.__code__.co_freevars)
    return _copy(function, fingerprint, function.__globals__ | used, closure)


def _copy(function: Any, fingerprint: str, names: dict[str, Any], closure: tuple[types.CellType, ...]) -> Any:
    # Numba cannot call a function with keyword-only arguments, so they become positional. It also names machine code by
    # `__qualname__`, in memory and on disk, so that gets the fingerprint.
    bytecode, defaults = function.__code__, function.__defaults__ or ()
    for name in bytecode.co_varnames[bytecode.co_argcount :][: bytecode.co_kwonlyargcount]:
        defaults = (*defaults, function.__kwdefaults__[name]) if name in (function.__kwdefaults__ or ()) else ()
    bytecode = bytecode.replace(co_argcount=bytecode.co_argcount + bytecode.co_kwonlyargcount, co_kwonlyargcount=0)
    copy = types.FunctionType(bytecode, names, function.__name__, defaults, closure)
    copy.__qualname__ = f"{function.__name__}_{fingerprint}"
    return copy


@functools.cache
def _teach_clip() -> None:
    """Lets rules call `np.clip` on scalars. Numba's own version takes only arrays."""

    def clip(a, a_min, a_max):  # type: ignore[no-untyped-def]
        if all(isinstance(each, numba.types.Number) for each in (a, a_min, a_max)):
            return lambda a, a_min, a_max: min(max(a, a_min), a_max)
        return None

    numba.extending.overload(np.clip)(clip)
