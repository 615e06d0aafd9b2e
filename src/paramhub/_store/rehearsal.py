"""Runs a tiny read and a tiny round, so that their kernels are compiled before a worker's first step needs them."""

import numpy as np

from paramhub._core.spec import NO_RULE, InitSpec, TableSpec, TensorSpec
from paramhub._store.pushes import NOT_LOCATED, Pushes, table_pushes, tensor_pushes
from paramhub._store.reading import TableReader
from paramhub._store.table import TableShard
from paramhub._store.table_round import TableRound
from paramhub._store.tensor import TensorShard
from paramhub._store.tensor_round import TensorRound


def rehearse(for_tables: bool) -> None:
    one, values, weights = np.ones(1, np.int64), np.zeros(1, np.float32), np.empty(0)
    if for_tables:
        table = TableShard(TableSpec("rehearsal", 1, NO_RULE, "mean", InitSpec("normal", 0, 0), 0), 0, 1)
        (reader := TableReader([table], [False])).values_for(one, one)
        reader.read(one, one, values)
        step = Pushes(tables=table_pushes(one, address := np.array([table.address]), one, one, values, NOT_LOCATED))
        (round := TableRound(address, one, [step], weights)).store_new(lambda _, rows: table.rows.make_room(rows))
        round.jobs(0)
    else:
        tensor = TensorShard(TensorSpec("rehearsal", (1,), NO_RULE, "mean"), 0, 1)
        step = Pushes(tensors=tensor_pushes(one, address := np.array([tensor.address]), values))
        TensorRound(address, one, [step], weights).jobs(0)
