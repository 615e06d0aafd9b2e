"""Writes shards as files of bounded size and reads them back, so that saving and loading need little memory."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from paramhub._checkpoint import reading, tensor_files
from paramhub._checkpoint.manifest import MANIFEST
from paramhub._checkpoint.storage import join, naming, shown
from paramhub._checkpoint.threads import overlapped
from paramhub._core.errors import CheckpointError
from paramhub._core.spec import Spec, TableSpec
from paramhub._protocol.saved import File, SavedParameter, Source
from paramhub._store.arrays import Floats, Ids, zeros
from paramhub._store.cores import threads
from paramhub._store.formats import ARRAY_TYPES, RowFormat, widened
from paramhub._store.index import Index
from paramhub._store.pager import Pager
from paramhub._store.shard import Part
from paramhub._store.shards import AnyShard, new_shard
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

FILE_BYTES = 16 << 20
_NICE = 5  # Where cores are short, the threads that write get a third of the time that a step's thread gets.
_LARGE = 2**20  # A buffer of this many bytes is mapped, since malloc would keep it from the system after its use.


def write(
    parts_folder: str,
    shard: int,
    parameters: list[SavedParameter],
    parts: Iterator[tuple[int, Part]],
    file_bytes: int = FILE_BYTES,
) -> list[SavedParameter]:
    """Writes the parts, each of which comes with its parameter's number, into files of about `file_bytes`.

    Returns the parameters with `files` and `finite`.
    """
    counts: collections.Counter[int] = collections.Counter()

    def named() -> Iterator[tuple[int, str, list[Part]]]:
        for number, group in _grouped(parts, file_bytes):
            yield number, f"{number}-{shard}-{counts[number]}.safetensors", group
            counts[number] += 1

    def write_part(job: tuple[int, str, list[Part]]) -> tuple[int, File, bool]:
        number, name, group = job
        arrays = {key: [part[key] for part in (group[:1] if key == "start" else group)] for key in group[0]}
        with naming(path := join(parts_folder, name), "write"):
            size, checksum = tensor_files.write(path, arrays)
        file = File(name, size, checksum, shard, sum(map(len, arrays.get("ids", ()))))
        return number, file, all(_is_finite(part, parameters[number].spec) for part in group)

    files: list[list[File]] = [[] for _ in parameters]
    finite = [True] * len(parameters)
    for number, file, is_finite in overlapped(write_part, named(), 2 if threads() <= 2 else 3, nice=_NICE):
        files[number].append(file)
        finite[number] &= is_finite
    return [structs.replace(each, files=files[i], finite=finite[i]) for i, each in enumerate(parameters)]


def _grouped(parts: Iterator[tuple[int, Part]], file_bytes: int) -> Iterator[tuple[int, list[Part]]]:
    """Joins neighbouring parts of one parameter that have the same arrays. Those of a tensor come in their order."""
    for (number, _), alike in itertools.groupby(parts, lambda each: (each[0], each[1].keys())):
        group, size = [], 0
        for _, part in alike:
            group.append(part)
            if (size := size + sum(array.nbytes for array in part.values())) >= file_bytes:
                yield number, group
                group, size = [], 0
        if group:
            yield number, group


def read(source: Source, shard: int, shards: int, pager: Pager | None = None) -> list[AnyShard]:
    """One of `shards` shards of each parameter, from a checkpoint and its deltas that any number of shards wrote."""
    held: dict[str, AnyShard] = {}
    for save in reading.chain(source):
        plan = _plan(source, save, held, shard, shards, pager)
        largest = max((file.bytes for item in plan for file in item.files), default=1)
        at_once = (pager or Pager()).share(1 / 16, largest, 3 * largest) // largest
        held = _restore(plan, _read_parts(plan, source.mapped, at_once))
    return list(held.values())


def table_rows(source: Source) -> Iterator[tuple[Ids, Floats]]:
    """The ids and values of the source's one table, a file at a time, for a table that may not fit in memory.

    It reads the newest save first, and remembers only the ids that the deltas write or delete.
    """
    settled, rounds = Index(), None
    for save in reversed(list(reading.chain(source))):
        for saved, _ in reading.chosen(source, save.model):
            spec = saved.spec
            assert isinstance(spec, TableSpec)
            rounds, format = (
                saved.rounds if rounds is None else rounds,
                RowFormat(spec.dim, spec.dtype, False, spec.decay),
            )
            folder, named = join(save.path, save.model.parts), [np.empty(0, np.int64)]
            for part in overlapped(functools.partial(_read_file, spec, folder), saved.files):
                if "ids" in part:
                    current = settled.find(part["ids"])[0] < 0 if len(settled) else slice(None)
                    packed = format.from_array(part["rows"][:, : spec.dim], part.get("decayed"))[current]
                    yield part["ids"][current], np.ascontiguousarray(format.unpack(packed, rounds))
                if saved.partial:
                    named += [part[key].copy() for key in ("ids", "deleted") if key in part]
            if not saved.partial:
                return
            ids = np.unique(np.concatenate(named))
            settled.add(ids[settled.find(ids)[0] < 0])
    raise CheckpointError(f"{shown(source.root)} is damaged: it has changes to a table that no save holds whole")


def read_delta(
    source: Source, save: reading.Save, held: dict[str, AnyShard], on_change: Callable[[TableShard, Part], None]
) -> dict[str, AnyShard]:
    """The shards after a delta, for a reader of values only. It changes no value of the `held` ones.

    Tensors, and tables that come whole, are built aside. Any other table is in the result as it was held, and
    `on_change` gets it with each part of its changes. The caller gives such a table its new count of rounds.
    """
    plan = _plan(source, save, held, 0, 1)
    for at, item in enumerate(plan):
        if item.loaded.partial and item.files and isinstance(item.target, TensorShard):
            plan[at] = item._replace(target=(copy := TensorShard(item.target.spec, 0, 1)))
            copy.values[:] = item.target.values
        elif item.loaded.partial:
            plan[at] = item._replace(loaded=structs.replace(item.loaded, rounds=item.target.t))

    def parts_built_aside() -> Iterator[tuple[_Item, str, Part]]:
        for item, path, part in _read_parts(plan):
            if item.loaded.partial and isinstance(item.target, TableShard):
                with naming(path, "read"):
                    on_change(item.target, part)
            else:
                yield item, path, part

    return _restore(plan, parts_built_aside())


class _Item(NamedTuple):
    """What one save holds for one shard."""

    saved: Spec
    loaded: SavedParameter
    folder: str
    files: list[File]
    target: AnyShard


def _plan(
    source: Source, save: reading.Save, held: dict[str, AnyShard], shard: int, shards: int, pager: Pager | None = None
) -> list[_Item]:
    plan = []
    for saved, loaded in reading.chosen(source, save.model):
        spec = loaded.spec
        # A tensor with another rule or name may lie on other shards.
        placed_alike = save.model.shards == shards and (isinstance(spec, TableSpec) or spec == saved.spec)
        files = [file for file in saved.files if not placed_alike or file.shard == shard]
        if not saved.partial:
            target = new_shard(spec, shard, shards, source.mapped)
            if pager:
                pager.adopt(target)
            if isinstance(target, TableShard):
                rows = sum(file.rows for file in files) // (1 if placed_alike else shards)
                target.require(target.rows.index.growth(rows))
                target.expect(rows)
        elif spec.name in held and _extent(held[spec.name].spec) == _extent(spec):
            target = held[spec.name]
        else:
            raise CheckpointError(
                f"{shown(join(save.path, MANIFEST))} is damaged: it has changes to {saved.spec.name!r}, and nothing "
                "before it holds such a parameter"
            )
        plan.append(_Item(saved.spec, loaded, join(save.path, save.model.parts), files, target))
    return plan


def _restore(plan: list[_Item], parts: Iterable[tuple[_Item, str, Part]]) -> dict[str, AnyShard]:
    for item in plan:
        if item.target.spec != item.loaded.spec:
            item.target.respecify(item.loaded.spec)  # type: ignore[arg-type]
        item.target.t = item.loaded.rounds
    for item, path, part in parts:
        with naming(path, "read"):
            item.target.restore(part, fresh=not item.loaded.partial)
        del part  # Its buffer is then free before the next file is read.
    return {item.loaded.spec.name: item.target for item in plan}


def _read_parts(plan: list[_Item], mapped: bool = False, at_once: int = 3) -> Iterator[tuple[_Item, str, Part]]:
    def read_part(job: tuple[_Item, File]) -> tuple[_Item, str, Part]:
        item, file = job
        return item, join(item.folder, file.name), _read_file(item.saved, item.folder, file, mapped)

    return overlapped(read_part, ((item, file) for item in plan for file in item.files), at_once)


def _read_file(spec: Spec, folder: str, file: File, mapped: bool = False) -> Part:
    with naming(path := join(folder, file.name), "read"):
        part = tensor_files.map_file(path, file) if mapped else tensor_files.read(path, file, _buffer(file.bytes))
        if not _fits(part, spec):
            raise ValueError(f"its arrays do not fit {spec}")
    return part


def _buffer(size: int) -> np.ndarray:
    return zeros(size, np.uint8) if size >= _LARGE else np.empty(size, np.uint8)


def _fits(part: Part, spec: Spec) -> bool:
    """Whether the arrays are those of some part of this parameter. A follower must know before it changes anything."""
    found = {key: (array.dtype.name, array.shape) for key, array in part.items()}
    if not isinstance(spec, TableSpec):
        key, total = ("values", spec.size) if "values" in part else ("state", spec.state_before(spec.size))
        size = part[key].size if key in part else 0
        return found == {"start": ("int64", (1,)), key: ("float32", (size,))} and 0 <= part["start"][0] <= total - size
    state = spec.rule.state_width(spec.dim)
    forms = {"rows": (ARRAY_TYPES[spec.dtype], spec.dim), "state": ("float32", state)}
    if spec.dtype == "float32":
        forms = {"rows": ("float32", spec.dim + state)}
    for prefix, matrices in (("", forms), ("waiting_", {"waiting_rows": ("float32", 1)})):
        if (key := prefix + "deleted") in part:
            return found == {key: ("int64", (part[key].size,))}
        if (key := prefix + "ids") in part:
            ids = ("int64", (part[key].size,))
            rows = {key: ids} | {name: (kind, (part[key].size, width)) for name, (kind, width) in matrices.items()}
            rows |= {"decayed": ids} if spec.decay and not prefix else {}
            return found in (rows, rows | {prefix + "ages": ids})
    return False


def _extent(spec: Spec) -> tuple[object, ...]:
    return (spec.dim, spec.dtype, spec.decay) if isinstance(spec, TableSpec) else spec.shape


def _is_finite(part: Part, spec: Spec) -> bool:
    """Only values count, since a rule may keep infinities in its state on purpose."""
    if isinstance(spec, TableSpec):  # Whole rows are much quicker to scan than some of their columns.
        return "rows" not in part or _all_finite(rows := widened(part["rows"])) or _all_finite(rows[:, : spec.dim])
    return "values" not in part or _all_finite(part["values"])


def _all_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array.min(initial=0)) and np.isfinite(array.max(initial=0)))
