"""The snapshots that a server has taken for saves, checkpoints and deltas, until they are written."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from paramhub._checkpoint import parts
from paramhub._core.errors import CheckpointError, Failure
from paramhub._protocol import entries
from paramhub._protocol.saved import SavedParameter
from paramhub._server.replica import Replica
from paramhub._store.shard import Part
from paramhub._store.snapshot import Snapshot

Guard = Callable[[Callable[[], tuple[int, Part] | None]], tuple[int, Part] | None]  # calls it while no round runs
_YIELDS, _LONGEST_PAUSE = 3, 0.005  # A pause is this many times as long as it took to get the last part.


class Pace:
    """A `Guard` that pauses while rounds follow closely on one another, to leave them most of the cores' time."""

    def __init__(self, alone: Guard, position: Callable[[], int]) -> None:
        self._alone, self._position, self._last_position, self._pause = alone, position, position(), 0.0

    def __call__(self, take: Callable[[], tuple[int, Part] | None]) -> tuple[int, Part] | None:
        def timed() -> tuple[int, Part] | None:
            start, part = time.perf_counter(), take()
            self._pause = min(_YIELDS * (time.perf_counter() - start), _LONGEST_PAUSE)
            return part

        if self._last_position != (position := self._position()):
            time.sleep(self._pause)
        self._last_position = position
        return self._alone(timed)


class Taken(NamedTuple):
    by_shard: dict[int, Snapshot]
    optional: bool

    def cancel(self, cause: str) -> None:
        for snapshot in self.by_shard.values():
            snapshot.cancel(CheckpointError(cause))


def take(entry: entries.Snapshot, index: int, replicas: Mapping[int, Replica]) -> Taken:
    """Every replica tracks changes, since it becomes the writer if the present one is lost."""
    taken = Taken({}, entry.optional)
    for shard, writer in enumerate(entry.writers):
        if not (replica := replicas.get(shard)):
            continue
        shards, tracker = replica.parameters.by_name, replica.tracker
        changes = tracker.advance(shards, entry.repeat) if entry.changes and tracker else None
        if entry.track:
            replica.track_changes(True)
        if writer == index:
            taken.by_shard[shard] = Snapshot(shards, changes)
            for damaged in [each for each in shards.values() if each.partial_write][:1]:
                taken.by_shard[shard].cancel(CheckpointError(f"nothing is saved. {damaged.partial_write_report()}"))
    return taken


def write(position: int, taken: Taken, folder: str, guard: Guard, file_bytes: int) -> entries.Done:
    """It takes long, and rounds go on meanwhile."""
    saved: list[SavedParameter] = []
    try:
        if not folder:
            raise CheckpointError("the save was given up")
        for shard, snapshot in taken.by_shard.items():
            described = zip(snapshot.specs, snapshot.rounds, snapshot.partial, strict=True)
            parameters = [SavedParameter(spec, rounds, [], partial) for spec, rounds, partial in described]
            saved += parts.write(folder, shard, parameters, _parts(snapshot, guard), file_bytes)
    except (MemoryError, RuntimeError) as error:
        return entries.Done(position, Failure("CheckpointError", f"a server lacks memory or threads to save: {error}"))
    except Exception as error:
        return entries.Done(position, Failure.of(error))
    return entries.Done(position, None, saved)


def _parts(snapshot: Snapshot, guard: Guard) -> Iterator[tuple[int, Part]]:
    while part := guard(snapshot.next_part):
        yield part
