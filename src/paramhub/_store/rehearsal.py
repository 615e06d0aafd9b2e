"""Runs kernels on tiny inputs, so that they are compiled before a first step needs them.

A process compiles one kernel at a time. So on a first run, workers that would only wait rehearse too, and the processes
of a host pass each other their code through the cache on the disk.
"""

import functools

import numpy as np

from paramhub._core.jit import awaits_compiling
from paramhub._core.spec import NO_RULE, InitSpec, TableSpec, TensorSpec
from paramhub._store import pooling, table_round, tensor_round
from paramhub._store.merge import Merge
from paramhub._store.pushes import NOT_LOCATED, Pushes, table_pushes, tensor_pushes
from paramhub._store.reading import TableReader
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

_ONE, _VALUE, _NO_WEIGHTS = np.ones(1, np.int64), np.zeros(1, np.float32), np.empty(0)
_NO_WORK = np.empty(0, table_round._WORK)


def rehearse_serving(for_tables: bool) -> None:
    """All that a server needs for a step, but the rule."""
    if for_tables:
        (reader := TableReader([_table()], [False])).values_for(_ONE, _ONE)
        reader.read(_ONE, _ONE, _VALUE.copy())
        # These link in what the read has just compiled, so they take this process less time than any other.
        table_round._fill_new(_NO_WORK, None, 0, 0)
        table_round._find_rows(_NO_WORK, 0, 0)
    _rehearse_round(for_tables, ids=1)


@functools.cache
def help_server(for_tables: bool) -> None:
    """On a first run, compiles about half of what a server on this host needs: all for a round that has no ids."""
    if awaits_compiling(table_round._jobs if for_tables else tensor_round._count):
        _rehearse_round(for_tables, ids=0)


@functools.cache
def prepare_look_ups(server_is_here: bool) -> None:
    """On a first run, compiles what a worker needs for a look-up and its gradient, and then a server for new rows."""
    if awaits_compiling(pooling._spread):
        merge, output = Merge(_ONE, _ONE, _ONE, np.zeros(1, np.bool), 1), _VALUE.copy()
        jobs: list[tuple[int, ...]] = [(1, 1, 1, 0, 0, False, output.ctypes.data, 1)]
        pooling.pool(_VALUE, merge.positions, jobs, parallel=False)
        pooling.spread(_VALUE.copy(), merge.positions, merge.inverse, jobs, parallel=False)
        if server_is_here:
            _rehearse_round(for_tables=True, ids=1)


def _rehearse_round(for_tables: bool, ids: int) -> None:
    if for_tables:
        address = np.array([(table := _table()).address])
        step = Pushes(tables=table_pushes(_ONE, address, _ONE * ids, _ONE[:ids], _VALUE[:ids], NOT_LOCATED))
        round = table_round.TableRound(address, _ONE, [step], _NO_WEIGHTS)
        round.store_new(lambda _, rows: table.rows.make_room(rows))
        round.jobs(0)
    else:
        tensor = TensorShard(TensorSpec("rehearsal", (1,), NO_RULE, "mean"), 0, 1)
        step = Pushes(tensors=tensor_pushes(_ONE, address := np.array([tensor.address]), _VALUE))
        tensor_round.TensorRound(address, _ONE, [step], _NO_WEIGHTS).jobs(0)


def _table() -> TableShard:
    return TableShard(TableSpec("rehearsal", 1, NO_RULE, "mean", InitSpec("normal", 0, 0), 0), 0, 1)
