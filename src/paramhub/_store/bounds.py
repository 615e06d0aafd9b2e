"""Tells whether a user's rule can go without checks of its indices.

A check that may raise leaves the last eight values of each row to scalar code, which triples the time of a short row.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from numba.core import compiler, ir

_W, _G, _SLOTS, _T = range(4)


def stays_in_its_row(rule: Any, slots: int) -> bool:
    """Whether each index is `w[i]`, `g[i]` or `slots[a constant, i]`, for `i` in `range(len(w))` or `range(len(g))`."""
    with contextlib.suppress(Exception):  # If the rule cannot be analysed, compiling it will report why.
        code = compiler.run_frontend(rule)
        return all(_Origins(code, slots).is_safe(line) for block in code.blocks.values() for line in block.body)
    return False


class _Origins:
    def __init__(self, code: Any, slots: int) -> None:
        self._definitions, self._slots = code._definitions, slots

    def is_safe(self, line: Any) -> bool:
        if isinstance(line, ir.SetItem):
            return self._fits(line.target, line.index)
        value: Any = line.value if isinstance(line, ir.Assign) else None
        if _is(value, "static_getitem"):  # This is safe if it comes from unpacking, which checks the length itself.
            return self._always(value.value, lambda source: _is(source, "exhaust_iter"))
        if _is(value, "getitem"):
            return self._fits(value.value, value.index)
        return not (_is(value, "make_function") or isinstance(line, ir.StaticSetItem))

    def _fits(self, array: Any, index: Any) -> bool:
        if self._is_argument(array, _SLOTS):
            return self._always(index, self._is_slot_and_column)
        if self._always(array, lambda value: isinstance(value, ir.Arg) and value.index > _T):
            return True  # A setting is a tuple or a string, and Numba always checks an index into those.
        return self._is_argument(array, _W, _G) and self._is_column(index)

    def _is_slot_and_column(self, index: Any) -> bool:
        def is_slot(value: Any) -> bool:
            return isinstance(value, ir.Const) and value.value in range(self._slots)

        if not (_is(index, "build_tuple") and len(index.items) == 2):
            return False
        return self._always(index.items[0], is_slot) and self._is_column(index.items[1])

    def _is_column(self, index: Any, steps: tuple[str, ...] = ("pair_first", "iternext", "getiter")) -> bool:
        if steps:
            return self._always(index, lambda value: _is(value, steps[0]) and self._is_column(value.value, steps[1:]))
        return self._calls(
            index, range, lambda stop: self._calls(stop, len, lambda row: self._is_argument(row, _W, _G))
        )

    def _calls(self, variable: Any, function: object, argument_fits: Callable[[Any], bool]) -> bool:
        def is_call(value: Any) -> bool:
            if not (_is(value, "call") and len(value.args) == 1 and not (value.kws or value.vararg)):
                return False
            called = self._always(value.func, lambda each: isinstance(each, ir.Global) and each.value is function)
            return called and argument_fits(value.args[0])

        return self._always(variable, is_call)

    def _is_argument(self, variable: Any, *places: int) -> bool:
        return self._always(variable, lambda value: isinstance(value, ir.Arg) and value.index in places)

    def _always(self, variable: Any, fits: Callable[[Any], bool]) -> bool:
        """Whether every value that is ever assigned to the variable fits."""
        names, values = [variable.name], []
        for name in names:
            for value in self._definitions[name]:
                if not isinstance(value, ir.Var):
                    values.append(value)
                elif value.name not in names:
                    names.append(value.name)
        return bool(values) and all(map(fits, values))


def _is(value: Any, operation: str) -> bool:
    return isinstance(value, ir.Expr) and value.op == operation
