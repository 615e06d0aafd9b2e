"""`load`: a saved model, read in this process."""

import os
from typing import Literal

from msgspec import structs

from paramhub._checkpoint import folder, parts, reading
from paramhub._client.local import LocalReader
from paramhub._client.models import ReadOnlyModel
from paramhub._client.session import Session
from paramhub._core import limits
from paramhub._protocol.saved import Model, Source
from paramhub._store.shards import AnyShard

ServedDtype = Literal["bfloat16", "int8"]


def load(
    path: "str | os.PathLike[str]",
    *,
    names: folder.Names = None,
    state: bool = True,
    mmap: bool = False,
    dtype: ServedDtype | None = None,
) -> ReadOnlyModel:
    """Opens a saved model read-only, as a mapping from name to `Table` or `Tensor`. It needs no cluster and no rule.

    `path` is a local path or a URL. Of a folder of checkpoints it opens the newest, with the deltas after it, and the
    result's `round` says which round that is. `names` is a list of the parameters to read, or a dict from saved name to
    new name. With `state=False` it leaves the optimiser's state out, which serving does not need.

    With `mmap`, the rows of a local model stay in its files, and only the tables' indexes take memory. With `dtype`,
    tables are held as "bfloat16", or as "int8" with a scale for each row. Either also leaves the state out.

    A missing, truncated or altered file is a `CheckpointError`.
    """
    path, dtype = folder.absolute(path), served_dtype(dtype)
    if mmap and dtype:
        raise ValueError("mmap leaves the rows in their files as they were saved, so it does not go with dtype")
    if mmap and folder.is_url(path):
        raise ValueError(f"mmap needs a local folder; copy {folder.shown(path)} to this machine first")
    _, model, shards = read_whole(path, reading.renames(names), state and not (mmap or dtype), dtype, bool(mmap))
    return ReadOnlyModel(Session(LocalReader(shards, model.round)))


def served_dtype(dtype: object) -> ServedDtype | None:
    choices: tuple[ServedDtype, ...] = "bfloat16", "int8"
    return None if dtype is None else limits.one_of("dtype", dtype, *choices)


def read_whole(
    path: str, names: dict[str, str] | None, state: bool, dtype: ServedDtype | None, mapped: bool = False
) -> tuple[Source, Model, dict[str, AnyShard]]:
    """The newest state at `path`, with each parameter as a single shard."""

    def attempt() -> tuple[Source, Model, dict[str, AnyShard]]:
        source, model = folder.read(path, names, state)
        shards = parts.read(structs.replace(source, dtype=dtype, mapped=mapped), 0, 1)
        return source, model, {shard.spec.name: shard for shard in shards}

    return reading.retrying(path, attempt)
