"""Which shard holds an id or a block."""

import numpy as np

from paramhub._core.jit import inline, kernel
from paramhub._core.spec import TensorSpec
from paramhub._store.arrays import Ids, Mask
from paramhub._store.intrinsics import mix, scaled


@inline
def shard_of(key: int, shards: int, modulo: bool) -> int:
    return key % shards if modulo else scaled(mix(np.uint64(key)) >> np.uint64(32), shards)


@kernel
def positions_in_shard(ids: Ids, shard: int, shards: int, modulo: bool) -> Ids:
    positions, count = np.empty(len(ids), np.int64), 0
    for i in range(len(ids)):
        positions[count] = i
        count += shard_of(ids[i], shards, modulo) == shard
    return positions[:count]


@kernel
def common_shard(ids: Ids, sizes: Ids, modulo: Mask, shards: int) -> int:
    """The shard that holds all of some tables' ids, or -1."""
    found, at = -1, 0
    for table in range(len(sizes)):
        for _ in range(sizes[table]):
            shard = shard_of(ids[at], shards, modulo[table])
            if at and shard != found:
                return -1
            found, at = shard, at + 1
    return found


def tensor_range(spec: TensorSpec, shard: int, shards: int) -> tuple[int, int]:
    """The flat positions that a shard holds, which are a run of whole blocks."""
    turn = (shard + spec.turn) % shards
    blocks = -(-spec.size // spec.block)
    start, stop = (min(blocks * edge // shards * spec.block, spec.size) for edge in (turn, turn + 1))
    return start, stop
