"""Converts rows between float32 and the narrower types, inside kernels.

A narrow row lies in an array of float32, whose words are then only bits. The conversions use no instruction that is
special to half precision, so every processor gives the same bits.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from paramhub._store.intrinsics import ROW, Lanes, lanes_of, operation

FLOAT32, BFLOAT16, FLOAT16, INT8 = range(4)
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))


class _Vector:
    """Arithmetic on some lanes of 32 bits. An operand may be a Python number, which then stands in every lane."""

    def __init__(self, builder: Any, lanes: Lanes) -> None:
        self._builder, self.floats, self.ints = builder, lanes.type, ir.VectorType(_I32, lanes.count)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *operands: getattr(self._builder, name)(*map(self._operand, operands))

    def _operand(self, value: Any) -> Any:
        kind = {int: self.ints, float: self.floats}.get(type(value))
        return kind([value] * kind.count) if kind else value


def _cases(builder: Any, dtype: Any, *codes: int) -> Iterator[int]:
    for code in codes:
        with builder.if_then(builder.icmp_signed("==", dtype, _I64(code))):
            yield code


def _data_of(builder: Any, words: Any, start: Any, item: Any) -> Any:
    return builder.bitcast(builder.gep(words, [start]), item.as_pointer())


@operation(types.void, *ROW, *ROW, types.int64, types.int64)
def widen_row(builder: Any, target: Any, at: Any, words: Any, start: Any, dim: Any, dtype: Any) -> None:
    """Writes a stored row as float32. An int8 row starts with its scale, which is a float32."""
    for code in _cases(builder, dtype, FLOAT32, BFLOAT16, FLOAT16, INT8):
        for lanes in lanes_of(builder, dim):
            v = _Vector(builder, lanes)
            if code == FLOAT32:
                values = lanes.load(words, start)
            elif code == INT8:
                levels = v.sitofp(lanes.load(_data_of(builder, words, start, _I8), _I64(4), _I8), v.floats)
                values = v.fmul(levels, lanes.repeat(builder.load(builder.gep(words, [start]))))
            else:
                half = v.zext(lanes.load(_data_of(builder, words, start, _I16), _I64(0), _I16), v.ints)
                values = v.bitcast(v.shl(half, 16) if code == BFLOAT16 else _from_float16(v, half), v.floats)
            lanes.store(values, target, at)


def _from_float16(v: _Vector, half: Any) -> Any:
    size = v.and_(half, 0x7FFF)
    normal = v.add(v.shl(size, 13), v.select(v.icmp_signed("<", size, 0x7C00), 112 << 23, 224 << 23))
    tiny = v.bitcast(v.fmul(v.sitofp(size, v.floats), 2.0**-24), v.ints)
    return v.or_(v.select(v.icmp_signed("<", size, 0x400), tiny, normal), v.shl(v.and_(half, 0x8000), 16))


def _narrowing(stochastic: bool) -> Any:
    def narrow_row(builder: Any, words: Any, at: Any, source: Any, start: Any, dim: Any, dtype: Any, seed: Any) -> Any:
        """Stores a row of float32 in 16 bits. Returns whether all of it is finite there."""
        largest = cgutils.alloca_once_value(builder, _I32(0))
        for code in _cases(builder, dtype, BFLOAT16, FLOAT16):
            for lanes in lanes_of(builder, dim):
                v = _Vector(builder, lanes)
                bits = v.bitcast(lanes.load(source, start), v.ints)
                noise = _noise(builder, v, lanes, seed) if stochastic else None
                rounded, infinity = (_to_bfloat16, 0x7F80) if code == BFLOAT16 else (_to_float16, 0x7C00)
                size = v.and_(bits, 0x7FFFFFFF)
                half = v.select(v.icmp_signed(">", size, 0x7F800000), 0x7FFF, rounded(v, size, noise))
                bad = builder.bitcast(v.icmp_signed(">=", half, infinity), ir.IntType(lanes.count))
                builder.store(builder.or_(builder.load(largest), builder.zext(bad, _I32)), largest)
                signed = v.trunc(v.or_(half, v.and_(v.lshr(bits, 16), 0x8000)), ir.VectorType(_I16, lanes.count))
                lanes.store(signed, _data_of(builder, words, at, _I16), _I64(0))
        return builder.icmp_unsigned("==", builder.load(largest), _I32(0))

    return operation(types.boolean, *ROW, *ROW, types.int64, types.int64, types.uint32)(narrow_row)


# The first ignores its seed, and rounds ties to even. The second rounds up with a chance that keeps the mean exact.
round_to_nearest, round_at_random = _narrowing(stochastic=False), _narrowing(stochastic=True)


def _noise(builder: Any, v: _Vector, lanes: Lanes, seed: Any) -> Any:
    """Returns 16 random bits for each lane, from a hash of the seed and the lane's column."""
    columns = v.add(lanes.repeat(builder.trunc(lanes.offset, _I32)), v.ints(list(range(lanes.count))))
    mixed = v.add(lanes.repeat(seed), v.mul(columns, 0x61C88647))
    mixed = v.mul(v.xor(mixed, v.lshr(mixed, 16)), 0x7FEB352D)
    return v.lshr(v.mul(v.xor(mixed, v.lshr(mixed, 15)), 0x735A2D97), 16)


def _to_bfloat16(v: _Vector, size: Any, noise: Any) -> Any:
    return v.lshr(v.add(size, v.add(v.and_(v.lshr(size, 16), 1), 0x7FFF) if noise is None else noise), 16)


def _to_float16(v: _Vector, size: Any, noise: Any) -> Any:
    """Counts how many of the steps between two neighbouring float16 values fit into the value."""
    size = v.select(v.icmp_signed("<", size, 143 << 23), size, 143 << 23)  # From 2**16 on, all is infinite.
    exponent = v.lshr(v.select(v.icmp_signed(">", size, 113 << 23), size, 113 << 23), 23)
    steps = v.fmul(v.bitcast(size, v.floats), v.bitcast(v.shl(v.sub(264, exponent), 23), v.floats))
    if noise is None:
        whole = v.fsub(v.fadd(steps, 2.0**23), 2.0**23)  # The sum has no bits left for a fraction.
    else:
        whole = v.fadd(steps, v.fmul(v.sitofp(v.lshr(noise, 3), v.floats), 2.0**-13))
    return v.add(v.shl(v.sub(exponent, 113), 10), v.fptosi(whole, v.ints))
