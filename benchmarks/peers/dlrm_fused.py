"""What the DLRM step costs when every part is one fused kernel: python dlrm.py fused --shape SHAPE

Two processes share memory. Each is a worker, and between two barriers also does half of the server's work. It has a
hash index with no vocabulary, and does the arithmetic of the others. It has no messages, checks, log or recovery, so it
is a floor for a parameter server on these cores.
"""

from __future__ import annotations

import mmap
import multiprocessing

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import nn

kernel = numba.njit(cache=False, fastmath=True, error_model="numpy")
EMPTY, AHEAD = -1, 12


@intrinsic
def fetch_ahead(_, array, index):
    def generate(context, builder, signature, args):
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        call = builder.module.declare_intrinsic(
            "llvm.prefetch", [byte], ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        )
        builder.call(call, [builder.bitcast(builder.gep(data, [args[1]]), byte), word(0), word(3), word(1)])

    return numba.void(array, index), generate


@numba.njit(inline="always")
def mix(key, mask):
    return np.int64((np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)) & mask


@kernel
def deduplicate(ids, starts, seen, distinct, ends, places):
    count = 0
    for table in range(len(starts) - 1):
        mask, first = 63, count
        while mask < 2 * (starts[table + 1] - starts[table]):
            mask = 2 * mask + 1
        seen[: mask + 1] = EMPTY
        for i in range(starts[table], starts[table + 1]):
            at = mix(ids[i], mask)
            while seen[at] != EMPTY and distinct[seen[at]] != ids[i]:
                at = (at + 1) & mask
            if seen[at] == EMPTY:
                seen[at], distinct[count] = count, ids[i]
                count += 1
            places[i] = seen[at]
        ends[table], ends[table + 1] = first, count


def kernels(dim: int, width: int, rowwise: bool, start: float, lr: float, eps: float):
    """The row's length is a constant of each kernel. A stored row is `width` floats: its values, then its state."""

    @kernel
    def read(index, stored, distinct, ends, slots, rows):
        for table in range(len(ends) - 1):
            buckets, values, mask = index[table], stored[table], index.shape[1] // 2 - 1
            for i in range(ends[table], ends[table + 1]):
                fetch_ahead(buckets, 2 * mix(distinct[i + AHEAD], mask))
                at = mix(distinct[i], mask)
                while buckets[2 * at + 1] and buckets[2 * at] != distinct[i]:
                    at = (at + 1) & mask
                slots[i] = buckets[2 * at + 1]
            for i in range(ends[table], ends[table + 1]):
                for line in range(0, dim, 16):
                    fetch_ahead(values, slots[i + AHEAD] * width + line)
                row, into = values[slots[i] * width :], rows[i * dim :]
                for k in range(dim):
                    into[k] = row[k] if slots[i] else np.float32(start)

    @kernel
    def pool(rows, places, starts, out):
        for table in range(len(starts) - 1):
            size = (starts[table + 1] - starts[table]) // len(out)
            for example in range(len(out)):
                into = out[example, table * dim :]
                for k in range(dim):
                    into[k] = 0
                for i in range(starts[table] + example * size, starts[table] + (example + 1) * size):
                    row = rows[places[i] * dim :]
                    for k in range(dim):
                        into[k] += row[k]

    @kernel
    def spread(grad, places, starts, ends, sums):
        for table in range(len(starts) - 1):
            sums[ends[table] * dim : ends[table + 1] * dim] = 0
            size = (starts[table + 1] - starts[table]) // len(grad)
            for example in range(len(grad)):
                source = grad[example, table * dim :]
                for i in range(starts[table] + example * size, starts[table] + (example + 1) * size):
                    into = sums[places[i] * dim :]
                    for k in range(dim):
                        into[k] += source[k]

    @numba.njit(inline="always", fastmath=True, error_model="numpy")
    def rule(row, grad):
        if rowwise:
            squares = np.float32(0)
            for k in range(dim):
                squares += grad[k] * grad[k]
            row[dim] += squares * np.float32(0.25 / dim)
            step = np.float32(0.5 * lr) / (np.sqrt(row[dim]) + np.float32(eps))
            for k in range(dim):
                row[k] -= step * grad[k]
        else:
            for k in range(dim):
                mean = np.float32(0.5) * grad[k]
                row[dim + k] += mean * mean
                row[k] -= np.float32(lr) * mean / (np.sqrt(row[dim + k]) + np.float32(eps))

    @kernel
    def update(tables, index, stored, counts, distinct, ends, slots, sums, owner):
        for table in tables:
            buckets, values, mask = index[table], stored[table], index.shape[1] // 2 - 1
            for rank in range(2):
                for i in range(ends[rank, table], ends[rank, table + 1]):
                    if not slots[rank, i]:
                        at = mix(distinct[rank, i], mask)
                        while buckets[2 * at + 1] and buckets[2 * at] != distinct[rank, i]:
                            at = (at + 1) & mask
                        if not buckets[2 * at + 1]:
                            counts[table] += 1
                            buckets[2 * at], buckets[2 * at + 1] = distinct[rank, i], counts[table]
                            values[counts[table] * width : counts[table] * width + dim] = start
                        slots[rank, i] = buckets[2 * at + 1]
            for i in range(ends[1, table], ends[1, table + 1]):
                owner[slots[1, i]] = i + 1
            for rank in range(2):
                for i in range(ends[rank, table], ends[rank, table + 1]):
                    for line in range(0, width, 16):
                        fetch_ahead(values, slots[rank, i + AHEAD] * width + line)
                    slot, grad = slots[rank, i], sums[rank, i * dim :]
                    if rank == 0 and owner[slot]:
                        other = sums[1, (owner[slot] - 1) * dim :]
                        for k in range(dim):
                            grad[k] += other[k]
                    if rank == 0 or owner[slot]:
                        rule(values[slot * width :], grad)
                    owner[slot] = 0

    @kernel
    def update_dense(values, squares, first, second):
        for k in range(len(values)):
            mean = np.float32(0.5) * (first[k] + second[k])
            squares[k] += mean * mean
            values[k] -= np.float32(lr) * mean / (np.sqrt(squares[k]) + np.float32(eps))

    return read, pool, spread, update, update_dense


def shared(dtype: type, *shape: int) -> np.ndarray:
    memory = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return np.frombuffer(memory, dtype).reshape(shape)


class Fused(nn.Module):
    """The tables of one worker, and its optimiser. Make it before the fork, and call `attach` after."""

    def __init__(self, shape, start: float, lr: float, eps: float) -> None:
        super().__init__()
        tables, most = len(shape.sizes), shape.batch * sum(shape.sizes) + AHEAD
        self.shape, width = shape, shape.dim + (1 if shape.rowwise else shape.dim)
        self.read, self.pool, self.spread, self.update, self.update_dense = kernels(
            shape.dim, width, shape.rowwise, start, lr, eps
        )
        capacity = min(shape.ids, 250_000) + 1  # enough for the ids of a run
        self.index, self.stored = shared(np.int64, tables, 2**20), shared(np.float32, tables, capacity * width)
        self.counts, self.ends = shared(np.int64, tables), shared(np.int64, 2, tables + 1)
        self.distinct, self.slots = shared(np.int64, 2, most), shared(np.int64, 2, most)
        self.sums, self.dense = shared(np.float32, 2, most * shape.dim), shared(np.float32, 4, 2**20)
        self.starts = np.cumsum([0, *shape.sizes]) * shape.batch
        self.seen, self.places = np.zeros(4 * most, np.int32), np.zeros(most, np.int32)
        self.rows, self.owner = np.zeros(most * shape.dim, np.float32), np.zeros(capacity, np.int32)
        self.barrier = multiprocessing.get_context("fork").Barrier(2).wait

    def attach(self, rank: int, parameters: list[nn.Parameter]) -> None:
        self.rank, self.dense_parameters, self.size = rank, parameters, sum(p.numel() for p in parameters)
        flat = torch.from_numpy(self.dense[0, : self.size])
        flat.copy_(nn.utils.parameters_to_vector(parameters).detach())
        nn.utils.vector_to_parameters(flat, parameters)
        loads, mine = [0.0, 0.0], [[], []]
        for table in np.argsort(self.shape.sizes)[::-1]:
            lighter = int(loads[1] < loads[0])
            loads[lighter] += self.shape.sizes[table] ** 0.75  # about how the distinct ids grow
            mine[lighter].append(table)
        self.tables = np.array(mine[rank])

    def forward(self, ids: list[torch.Tensor]) -> torch.Tensor:
        distinct, ends, flat = (
            self.distinct[self.rank],
            self.ends[self.rank],
            np.concatenate([each.numpy() for each in ids], None),
        )
        deduplicate(flat, self.starts, self.seen, distinct, ends, self.places)
        self.read(self.index, self.stored, distinct, ends, self.slots[self.rank], self.rows)
        self.out = torch.empty(self.shape.batch, len(ids) * self.shape.dim)
        self.pool(self.rows, self.places, self.starts, self.out.numpy())
        return self.out.requires_grad_()

    def zero_grad(self) -> None:
        for parameter in self.dense_parameters:
            parameter.grad = None

    def step(self) -> None:
        self.spread(self.out.grad.numpy(), self.places, self.starts, self.ends[self.rank], self.sums[self.rank])
        torch.cat(
            [p.grad.flatten() for p in self.dense_parameters],
            out=torch.from_numpy(self.dense[2 + self.rank, : self.size]),
        )
        self.barrier()
        self.update(
            self.tables,
            self.index,
            self.stored,
            self.counts,
            self.distinct,
            self.ends,
            self.slots,
            self.sums,
            self.owner,
        )
        half = slice(self.rank * self.size // 2, (self.rank + 1) * self.size // 2)
        self.update_dense(*(each[half] for each in self.dense))
        self.barrier()
