"""The two kinds of shard."""

from paramhub._core.spec import Spec, TableSpec
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

AnyShard = TableShard | TensorShard


def new_shard(spec: Spec, shard: int, shards: int, mapped: bool = False) -> AnyShard:
    return TableShard(spec, shard, shards, mapped) if isinstance(spec, TableSpec) else TensorShard(spec, shard, shards)
