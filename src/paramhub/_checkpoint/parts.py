"""The files of a shard: safetensors of bounded size, so that saving and loading need little memory."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from paramhub._checkpoint.manifest import naming, write_durably
from paramhub._messages.control import File, SavedParameter
from paramhub._spec import Spec, TableSpec
from paramhub._store.arrays import Bytes
from paramhub._store.shard import Part
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

AnyShard = TableShard | TensorShard
_In = TypeVar("_In")
_Out = TypeVar("_Out")
_TYPES = {"F32": "<f4", "I64": "<i8"}
_AT_ONCE = 3  # files in flight, so that the disk and the processor work at the same time


def new_shard(spec: Spec, shard: int, shards: int) -> AnyShard:
    return TableShard(spec, shard, shards) if isinstance(spec, TableSpec) else TensorShard(spec, shard, shards)


def write(folder: Path, held: list[AnyShard], shard: int, now: int) -> list[SavedParameter]:
    def write_part(job: tuple[int, int, Part]) -> tuple[int, File]:
        parameter, number, part = job
        name, data = f"{parameter}-{shard}-{number}.safetensors", safetensors.numpy.save(part)
        rows = len(part.get("ids", ()))
        part.clear()  # a view that outlives the save would keep its table from growing
        with naming(folder / name, "write"):
            write_durably(folder / name, data)
        return parameter, File(name, len(data), xxhash.xxh3_64_hexdigest(data), shard, rows)

    saved = [SavedParameter(each.spec, each.t, []) for each in held]
    jobs = ((index, number, part) for index, each in enumerate(held) for number, part in enumerate(each.parts(now)))
    for parameter, file in _overlapped(write_part, jobs):
        saved[parameter].files.append(file)
    return saved


def read(folder: Path, saved: SavedParameter, saved_shards: int, shard: int, shards: int, now: int) -> AnyShard:
    """One of `shards` shards, from the files that `saved_shards` wrote."""

    def read_part(file: File) -> tuple[File, Part]:
        with naming(folder / file.name, "read"):
            data = np.fromfile(folder / file.name, np.uint8)
            if xxhash.xxh3_64_hexdigest(data.data) != file.xxh3:
                raise ValueError("its checksum does not match")
            try:
                return file, _views(folder / file.name, data)
            except safetensors.SafetensorError as error:
                raise ValueError(error) from None

    restored = new_shard(saved.spec, shard, shards)
    restored.t = saved.rounds
    files = [file for file in saved.files if saved_shards != shards or file.shard == shard]
    if isinstance(restored, TableShard):
        restored.expect(sum(file.rows for file in files) // (1 if saved_shards == shards else shards))
    for file, part in _overlapped(read_part, files):
        with naming(folder / file.name, "read"):
            restored.restore(part, now)
    return restored


def _views(path: Path, data: Bytes) -> Part:
    """The arrays of a file, within its bytes. The library's copies of them would take as long as all the rest."""
    part, end = {}, len(data)
    with safetensors.safe_open(path, "numpy") as layout:  # it checks that the arrays fill the file's end
        for key in reversed(layout.offset_keys()):
            entry = layout.get_slice(key)
            shape, dtype = entry.get_shape(), np.dtype(_TYPES[entry.get_dtype()])
            start = end - math.prod(shape) * dtype.itemsize
            part[key], end = data[start:end].view(dtype).reshape(shape), start
    return part


def _overlapped(work: Callable[[_In], _Out], jobs: Iterable[_In]) -> Iterator[_Out]:
    """Like `map` in threads, but only a few jobs ahead of the reader."""
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        running: collections.deque[Future[_Out]] = collections.deque()
        for job in jobs:
            running.append(threads.submit(work, job))
            if len(running) == _AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
