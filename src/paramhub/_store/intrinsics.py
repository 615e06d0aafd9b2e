"""Operations that are written in LLVM's own language, because Numba lacks them or takes long to compile them.

They work inside kernels only, and check no bounds. A row is given as an array and the position of its first value.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np import arrayobj

from paramhub._core.jit import inline

AHEAD = 16  # Loops prefetch this many rows ahead.

_LINE = 16  # A cache line holds this many floats.
_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
ROW = None, types.int64  # the types of a row's two arguments; None stands for any array


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `generate(builder, *arguments)`, which gets an array as the address of its data."""

    def decorate(generate: Callable[..., Any]) -> Any:
        def typer(_: Any, *given: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = zip(parameters, given, cgutils.unpack_tuple(builder, packed[0]), strict=True)
                arguments = [
                    context.cast(builder, value, kind, wanted)
                    if wanted
                    else context.make_array(kind)(context, builder, value).data
                    for wanted, kind, value in values
                ]
                return generate(builder, *arguments) or context.get_dummy_value()

            return result(types.StarArgTuple.from_types(given)), lower

        typer.__name__, typer.__doc__ = generate.__name__, generate.__doc__
        return intrinsic(typer)

    return decorate


@contextlib.contextmanager
def _loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """A loop over `range(start, stop, step)` that LLVM leaves as it is. Unrolled, its set-up is longer than a row."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed(">", stop, start), body, after)
    builder.position_at_end(body)
    (at := builder.phi(stop.type)).add_incoming(start, before)
    yield at
    at.add_incoming(following := builder.add(at, stop.type(step)), builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    options = builder.module.add_metadata([builder.module.get_unique_name("loop")])
    options.operands = options, builder.module.add_metadata(["llvm.loop.disable_nonforced"])  # It must name itself.
    branch.set_metadata("llvm.loop", options)
    builder.position_at_end(after)


class Lanes:
    """Some neighbouring values of a row, which one instruction works on."""

    def __init__(self, builder: Any, count: int, offset: Any) -> None:
        self._builder, self.offset, self.count, self.type = builder, offset, count, ir.VectorType(_FLOAT, count)

    def load(self, data: Any, start: Any, item: Any = _FLOAT) -> Any:
        return self._builder.load(self._address(data, start, ir.VectorType(item, self.count)), align=1)

    def store(self, values: Any, data: Any, start: Any) -> None:
        self._builder.store(values, self._address(data, start, values.type), align=1)

    def store_past_cache(self, values: Any, data: Any, start: Any) -> None:
        store = self._builder.store(values, self._address(data, start, values.type), align=4 * self.count)
        store.set_metadata("nontemporal", self._builder.module.add_metadata([_I32(1)]))

    def repeat(self, value: Any) -> Any:
        first = self._builder.insert_element(ir.VectorType(value.type, self.count)(None), value, _I32(0))
        return self._builder.shuffle_vector(first, first, ir.VectorType(_I32, self.count)(None))

    def _address(self, data: Any, start: Any, kind: Any) -> Any:
        builder = self._builder
        return builder.bitcast(builder.gep(data, [builder.add(start, self.offset)]), kind.as_pointer())


class _FiniteCheck:
    """Gathers the bits of each value less itself, which are zero unless the value is NaN or infinite."""

    def __init__(self, builder: Any) -> None:
        self._builder, self._bits = builder, cgutils.alloca_once_value(builder, ir.VectorType(_I32, 8)(None))

    def add(self, values: Any) -> None:
        builder, count = self._builder, values.type.count
        bits = builder.bitcast(builder.fsub(values, values), ir.VectorType(_I32, count))
        for first in range(0, count, 8):
            eight = ir.VectorType(_I32, 8)([(first + k) % count for k in range(8)])
            builder.store(builder.or_(builder.load(self._bits), builder.shuffle_vector(bits, bits, eight)), self._bits)

    def all_finite(self) -> Any:
        bits = self._builder.bitcast(self._builder.load(self._bits), ir.IntType(256))
        return self._builder.icmp_unsigned("==", bits, bits.type(0))


def lanes_of(builder: Any, width: Any, counts: tuple[int, ...] = (16, 4, 1)) -> Iterator[Lanes]:
    """Generates a loop for each number of lanes. Together they go through a row once."""
    start = _I64(0)
    for count in counts:
        stop = builder.and_(width, _I64(-count))
        with _loop(builder, start, stop, count) as offset:
            yield Lanes(builder, count, offset)
        start = stop


@operation(types.void, *ROW, *ROW, types.int64)
def copy_row(builder: Any, target: Any, at: Any, source: Any, start: Any, width: Any) -> None:
    for lanes in lanes_of(builder, width):
        lanes.store(lanes.load(source, start), target, at)


@operation(types.void, *ROW, types.int64)
def clear_row(builder: Any, target: Any, at: Any, width: Any) -> None:
    for lanes in lanes_of(builder, width):
        lanes.store(lanes.type(None), target, at)


@operation(types.boolean, *ROW, *ROW, types.int64, types.float32, types.boolean)
def add_row(builder: Any, target: Any, at: Any, source: Any, start: Any, width: Any, factor: Any, is_first: Any) -> Any:
    """Adds `factor` times a row to the target or, if it `is_first`, to zeros. Returns whether the sums are finite."""
    check = _FiniteCheck(builder)
    # A mask clears the first row. LLVM would turn a `select` into a branch, which the CPU cannot predict from ids.
    kept = builder.sext(builder.not_(is_first), _I32)
    for lanes in lanes_of(builder, width):
        before = builder.bitcast(builder.and_(lanes.load(target, at, _I32), lanes.repeat(kept)), lanes.type)
        lanes.store(
            sums := builder.fadd(before, builder.fmul(lanes.repeat(factor), lanes.load(source, start))), target, at
        )
        check.add(sums)
    return check.all_finite()


@operation(types.boolean, *ROW, *ROW, types.int64, types.boolean)
def write_lines(builder: Any, target: Any, at: Any, source: Any, start: Any, width: Any, to_zero: Any) -> Any:
    """Writes whole cache lines past the cache, as they are or added `to_zero`. Returns whether all are finite."""
    check = _FiniteCheck(builder)
    for lanes in lanes_of(builder, width, (_LINE,)):
        check.add(values := lanes.load(source, start))
        lanes.store_past_cache(builder.select(to_zero, builder.fadd(lanes.type(None), values), values), target, at)
    builder.fence("seq_cst")  # Without this, such stores could reach other cores after later ones.
    return check.all_finite()


@operation(types.void, *ROW, types.int64, types.float32, types.float32)
def rescale_row(builder: Any, values: Any, at: Any, width: Any, divisor: Any, factor: Any) -> None:
    """Divides a row by `divisor`, and then multiplies it by `factor`."""
    for lanes in lanes_of(builder, width):
        divided = builder.fdiv(lanes.load(values, at), lanes.repeat(divisor))
        lanes.store(builder.fmul(divided, lanes.repeat(factor)), values, at)


@operation(types.void, *ROW, types.int64, types.float64, types.float64)
def shrink_row(builder: Any, values: Any, at: Any, width: Any, factor: Any, shrinkage: Any) -> None:
    """Multiplies a row by `factor`, and moves it towards zero by at most `shrinkage`. It rounds only once."""
    for lanes in lanes_of(builder, width, (8, 1)):
        wide = builder.fpext(lanes.load(values, at), ir.VectorType(ir.DoubleType(), lanes.count))
        scaled, most = builder.fmul(wide, lanes.repeat(factor)), lanes.repeat(shrinkage)
        cut, least = builder.select(builder.fcmp_ordered("<", scaled, most), scaled, most), builder.fneg(most)
        cut = builder.select(builder.fcmp_ordered(">", cut, least), cut, least)
        lanes.store(builder.fptrunc(builder.fsub(scaled, cut), lanes.type), values, at)


@operation(types.boolean, *ROW, types.int64)
def is_finite_row(builder: Any, values: Any, at: Any, width: Any) -> Any:
    check = _FiniteCheck(builder)
    for lanes in lanes_of(builder, width):
        check.add(lanes.load(values, at))
    return check.all_finite()


@operation(types.float32, None, None, types.float32, types.int64)
def sum_of_squares(builder: Any, w: Any, g: Any, decay: Any, width: Any) -> Any:
    """The sum of the squares of `g + decay * w`. Its order of additions is the same on every processor."""
    totals = {count: cgutils.alloca_once_value(builder, ir.VectorType(_FLOAT, count)(None)) for count in (16, 1)}
    for lanes in lanes_of(builder, width, tuple(totals)):
        grad = builder.fadd(lanes.load(g, _I64(0)), builder.fmul(lanes.repeat(decay), lanes.load(w, _I64(0))))
        builder.store(builder.fadd(builder.load(totals[lanes.count]), builder.fmul(grad, grad)), totals[lanes.count])
    return _sum_of_lanes(builder, totals)


@operation(types.float32, *ROW, *ROW, types.int64)
def dot_of_rows(builder: Any, a: Any, at: Any, b: Any, start: Any, width: Any) -> Any:
    totals = {count: cgutils.alloca_once_value(builder, ir.VectorType(_FLOAT, count)(None)) for count in (16, 1)}
    for lanes in lanes_of(builder, width, tuple(totals)):
        products = builder.fmul(lanes.load(a, at), lanes.load(b, start))
        builder.store(builder.fadd(builder.load(totals[lanes.count]), products), totals[lanes.count])
    return _sum_of_lanes(builder, totals)


def _sum_of_lanes(builder: Any, totals: dict[int, Any]) -> Any:
    total = builder.load(totals[16])
    for half in (8, 4, 2, 1):
        halves = (ir.VectorType(_I32, half)([_I32(first + k) for k in range(half)]) for first in (0, half))
        total = builder.fadd(*map(functools.partial(builder.shuffle_vector, total, total), halves))
    return builder.extract_element(builder.fadd(total, builder.load(totals[1])), _I32(0))


def _start_loading(builder: Any, data: Any, index: Any) -> None:
    address = builder.bitcast(builder.gep(data, [index]), ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, _I32(0), _I32(3), _I32(1)])


@operation(types.void, *ROW)
def prefetch(builder: Any, array: Any, index: Any) -> None:
    """Starts to load the cache line of `array[index]`."""
    _start_loading(builder, array, index)


@operation(types.void, *ROW, types.int64)
def prefetch_row(builder: Any, values: Any, start: Any, width: Any) -> None:
    """Starts to load a row's first sixteen cache lines and its last. The processor prefetches any others itself."""
    most = _I64(16 * _LINE)
    with _loop(builder, _I64(0), builder.select(builder.icmp_signed("<", width, most), width, most), _LINE) as offset:
        _start_loading(builder, values, builder.add(start, offset))
    _start_loading(builder, values, builder.add(start, builder.sub(width, _I64(1))))


@operation(types.void, types.int64, types.int64)
def count_up(builder: Any, address: Any, amount: Any) -> None:
    """Adds to the int64 at an address, even if other threads do so too."""
    builder.atomic_rmw("add", builder.inttoptr(address, _I64.as_pointer()), amount, "monotonic")


def _pointer(_: Any, array: Any, index: Any) -> Any:
    """The address of `array[index]`. Indexing it needs no check for negative numbers."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), lower


@operation(types.CPointer(types.uint32), *ROW)
def words32(builder: Any, array: Any, index: Any) -> Any:
    """The memory from `array[index]` on, as uint32s."""
    return builder.bitcast(builder.gep(array, [index]), _I32.as_pointer())


def _array_at(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """A flat array over memory that something else keeps alive."""
    kind = types.Array(dtype.dtype, 1, "C")

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        data, size = builder.inttoptr(args[0], item.as_pointer()), _I64(context.get_abi_sizeof(item))
        return arrayobj.populate_array(array, data, [args[1]], [size], size, None)._getvalue()

    return kind(types.int64, types.int64, dtype), lower


def _part(_: Any, array: Any, start: Any, count: Any) -> Any:
    """`array[start : start + count]` without its checks. It does not keep the array alive."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole, result = (
            context.make_array(array)(context, builder, args[0]),
            context.make_array(array)(context, builder),
        )
        data = builder.gep(whole.data, [args[1]])
        return arrayobj.populate_array(result, data, [args[2]], [whole.itemsize], whole.itemsize, None)._getvalue()

    return array(array, types.int64, types.int64), lower


def _allocating(zeroed: bool) -> Any:
    def allocate(_: Any, count: Any, dtype: Any) -> Any:
        kind = types.Array(dtype.dtype, 1, "C")

        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            array = arrayobj._empty_nd_impl(context, builder, kind, [args[0]])
            if zeroed:
                cgutils.memset(builder, array.data, builder.mul(array.itemsize, array.nitems), 0)
            return array._getvalue()

        return kind(types.int64, dtype), lower

    return intrinsic(allocate)


pointer, array_at, part = map(intrinsic, (_pointer, _array_at, _part))
empty, zeros = _allocating(zeroed=False), _allocating(zeroed=True)  # These are NumPy's functions, for flat arrays.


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
