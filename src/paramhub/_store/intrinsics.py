"""Machine instructions that Numba does not offer. They work inside kernels only, and check no bounds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paramhub._jit import inline
from paramhub._store.arrays import Floats

AHEAD = 16  # Loops prefetch this many rows ahead.
LINE = 16  # A cache line holds this many floats.

_LANES = 8
_VECTOR = ir.VectorType(ir.FloatType(), _LANES)
_I32 = ir.IntType(32)


def _element(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Starts to load the cache line of `array[index]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_element(context, builder, array, *args), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


def _pointer(_: Any, array: Any, index: Any) -> Any:
    """The address of `array[index]`. A view made of it with `carray` has no reference count to keep."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _element(context, builder, array, *args)

    return types.CPointer(array.dtype)(array, types.int64), generate


def _words32(_: Any, array: Any, index: Any) -> Any:
    """The memory from `array[index]` on, as uint32s. `array.view` would do, but takes long to compile."""
    result = types.CPointer(types.uint32)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(_element(context, builder, array, *args), context.get_value_type(result))

    return result(array, types.int64), generate


def _scale_lanes(_: Any, target: Any, at: Any, source: Any, start: Any, factor: Any, add: Any) -> Any:
    """Sets `target[at:at + 8]` to `factor * source[start:start + 8]`, plus its old values if `add`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        into = builder.bitcast(_element(context, builder, target, *args[0:2]), _VECTOR.as_pointer())
        read = builder.bitcast(_element(context, builder, source, *args[2:4]), _VECTOR.as_pointer())
        factors = ir.Constant(_VECTOR, None)
        for lane in range(_LANES):
            factors = builder.insert_element(factors, args[4], _I32(lane))
        scaled = builder.fmul(factors, builder.load(read, align=4))
        builder.store(builder.select(args[5], builder.fadd(builder.load(into, align=4), scaled), scaled), into, align=4)
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64, types.float32, types.boolean), generate


def _finite_lanes(_: Any, values: Any, start: Any) -> Any:
    """Whether all of `values[start:start + 8]` are finite."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.load(builder.bitcast(_element(context, builder, values, *args), _VECTOR.as_pointer()), align=4)
        difference = builder.fsub(lanes, lanes)  # This is NaN unless the lane is finite.
        bad = builder.bitcast(builder.fcmp_unordered("uno", difference, difference), ir.IntType(_LANES))
        return builder.icmp_unsigned("==", bad, ir.IntType(_LANES)(0))

    return types.boolean(values, types.int64), generate


prefetch, pointer, scale_lanes = intrinsic(_prefetch), intrinsic(_pointer), intrinsic(_scale_lanes)
finite_lanes, words32 = intrinsic(_finite_lanes), intrinsic(_words32)


@inline
def is_finite_row(values: Floats, start: int, width: int) -> bool:
    done, finite = 0, True
    while done + _LANES <= width:
        finite &= finite_lanes(values, start + done)
        done += _LANES
    read = pointer(values, start)
    for lane in range(_LANES - 1):
        if done + lane >= width:
            break
        finite &= read[done + lane] - read[done + lane] == 0
    return finite


@inline
def _scale_row(target: Floats, at: int, source: Floats, start: int, width: int, factor: np.float32, add: bool) -> None:
    # LLVM's own vector loops spend longer on their set-up than on a row of 16.
    done = 0
    while done + _LANES <= width:
        scale_lanes(target, at + done, source, start + done, factor, add)
        done += _LANES
    into, read = pointer(target, at), pointer(source, start)
    for lane in range(_LANES - 1):
        if done + lane >= width:
            break
        scaled = factor * read[done + lane]
        into[done + lane] = into[done + lane] + scaled if add else scaled


@inline
def copy_row(target: Floats, at: int, source: Floats, start: int, width: int) -> None:
    _scale_row(target, at, source, start, width, np.float32(1), False)


@inline
def add_row(target: Floats, at: int, source: Floats, start: int, width: int, factor: np.float32) -> None:
    _scale_row(target, at, source, start, width, factor, True)


@inline
def prefetch_row(values: Floats, start: int, width: int) -> None:
    for offset in range(0, min(width, 16 * LINE), LINE):  # The processor prefetches the rest of a longer row itself.
        prefetch(values, start + offset)
    if start % LINE:
        prefetch(values, start + width - 1)


@inline
def mix(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inline
def scaled(bits: np.uint64, count: int) -> int:
    """Maps 32 random bits onto `range(count)`, with no division."""
    return np.int64(((bits & np.uint64(0xFFFFFFFF)) * np.uint64(count)) >> np.uint64(32))  # type: ignore[return-value]
