"""What describes a saved model, in its manifest and between processes. docs/formats.md explains the fields."""

from typing import Annotated

from msgspec import Meta, Struct

from paramhub._core.spec import Count, Dtype, Name, Spec

PARTS_PATTERN = r"parts-[0-9a-f]{16}"


class File(Struct, frozen=True):
    """A file of a saved model."""

    name: Annotated[str, Meta(pattern=r"\A[0-9a-z-]{1,80}\.safetensors\Z")]
    bytes: Count
    xxh3: str
    shard: Count
    rows: Count = 0


class SavedParameter(Struct, frozen=True, omit_defaults=True):
    spec: Spec
    rounds: Count
    files: list[File]
    partial: bool = False  # In a delta: the files hold only what changed, and there are none if nothing did.
    finite: bool = True  # False if a value is infinite or NaN.


class TaskProgress(Struct, frozen=True, omit_defaults=True):
    """Which numbers of a `worker.tasks` loop are done, as ranges with an exclusive end.

    With n `stripes`, the ranges of stripe s stand for the numbers `s + n * k` with k in them.
    """

    count: Count
    done: list[tuple[Count, Count]]
    stripes: list[list[tuple[Count, Count]]] = []


class FileProgress(Struct, frozen=True):
    """Which rows the `worker.batches` loops of these names have done. A file's key is a hash of its path and its end.

    A file that is `begun` has a number for each of its row groups: how many of its first rows are done or, below zero,
    how many of its shuffled rows.
    """

    names: list[Name]
    finished: bytes  # the keys of the files that are done, as little-endian int64s
    begun: dict[Count, list[int]]


# The changes that ranks made before a process's first step: by parameter, rank and digest of the call, the round of the
# change and the rank's steps when a process last made the call. The steps stay 0 for the rank's first set-up.
SetUp = dict[Name, dict[Count, dict[str, tuple[Count, Count]]]]


class Lineage(Struct, frozen=True, omit_defaults=True):
    """Where a checkpoint or a delta lies among the others in its folder.

    A state of the model is a `history`, which is a random id for one life of one set of servers, and a `position` in
    its log. A delta holds the changes from the state `(since_history, since)`, and `deltas` is its own number. For a
    checkpoint, `deltas` is the number of the last delta that was finished before it began.
    """

    history: str
    position: Count
    deltas: Count
    since_history: str = ""
    since: Count = 0


class Model(Struct, frozen=True, omit_defaults=True):
    """The contents of a manifest."""

    round: Count
    steps: list[Count]  # by rank
    shards: Annotated[int, Meta(ge=1)]
    parts: Annotated[str, Meta(pattern=rf"\A{PARTS_PATTERN}\Z")]
    parameters: list[SavedParameter]
    tasks: dict[str, TaskProgress] = {}
    lineage: Lineage | None = None
    set_up: SetUp = {}
    batches: list[FileProgress] = []
    time: float | None = None  # at which its round was applied, in seconds since the epoch


class Source(Struct, frozen=True):
    """Tells each server what to read, so that all read the same state even while the folder is written to."""

    path: str  # The saved model or checkpoint.
    parts: str  # Its parts folder, which is another one once the path has been saved again.
    root: str = ""  # The folder of checkpoints, if deltas are to be applied.
    last_delta: Count = 0
    last_parts: str = ""  # The parts folder of that delta, unless the checkpoint already includes it.
    names: dict[Name, Name] | None = None  # From saved name to new name. None stands for all, as they are.
    state: bool = True
    dtype: Dtype | None = None  # The tables are converted to it.
    mapped: bool = False  # The rows stay in their files.
