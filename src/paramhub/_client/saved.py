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
    """Opens a saved model read-only. It needs no cluster.

    Args:
        path: The folder or URL of a saved model. Of a folder of checkpoints, it opens the newest state.
        names: A list of the parameters to read, or a dict from saved name to new name. By default, all.
        state: With False, the optimiser's state is left out. Serving does not need it.
        mmap: Leaves the rows of a local model in its files, so that only the indexes take memory. It implies
            `state=False`.
        dtype: Holds the tables as "bfloat16", or as "int8" with a scale for each row. It implies `state=False`.

    Returns:
        A mapping from name to `Table` or `Tensor`.

    Raises:
        CheckpointError: A file is missing, truncated or altered.

    Examples:
        >>> _ = worker.tensor("offset", [1, 2], ph.rules.Add())
        >>> cluster.save("model")
        >>> ph.load("model")["offset"].pull().tolist()
        [1.0, 2.0]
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
