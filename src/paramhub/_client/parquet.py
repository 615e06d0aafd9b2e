"""Finds Parquet files, checks that they have the same columns, and decodes their row groups."""

import contextlib
import errno
import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet as pq
import xxhash

from paramhub._checkpoint import storage
from paramhub._checkpoint.storage import is_url, shown
from paramhub._checkpoint.threads import overlapped

Column = np.ndarray | tuple[np.ndarray, np.ndarray]  # A list column is its values, and where each list starts and ends.
_MAGIC = b"PAR1"
_SAMPLED = 1 << 14  # This many bytes before a file's footer are part of its key.
_PATTERN = re.compile(r"[*?[]")


class ParquetFile(NamedTuple):
    path: str
    key: int  # a hash of its path, its footer and its last data
    groups: list[int]  # the rows of each


def plan(patterns: Sequence[str], columns: list[str] | None) -> tuple[list[ParquetFile], list[str]]:
    """Reads the footers of all files. Returns the files, and the columns to read."""
    paths = list(dict.fromkeys(path for pattern in patterns for path in _listed(pattern)))
    files, first = list[ParquetFile](), dict[str, tuple[str, str]]()
    described = overlapped(_describe, paths, 16) if any(map(is_url, paths)) else map(_describe, paths)
    last_schema, names = None, columns
    for file, schema in described:
        if schema != last_schema:
            names = names or schema.names
            _check_columns(file.path, last_schema := schema, names, columns is None, first)
        files.append(file)
    assert names is not None
    return files, names


def decode(file: ParquetFile, group: int, columns: list[str], seed: int | None) -> dict[str, Column]:
    """Returns the columns of one row group. With a `seed`, its rows are shuffled, alike in every release of NumPy."""
    with _naming(file.path), _open(file.path) as stream:
        key, footer = _identify(file.path, stream)
        if key != file.key:
            raise ValueError("it has changed since this loop began")
        reader = pq.ParquetFile(stream, metadata=footer, page_checksum_verification=True)
        table = reader.read_row_group(group, columns, use_threads=False)
        if len(table) != file.groups[group]:
            raise ValueError(f"its row group {group} has {len(table):,} rows, not {file.groups[group]:,}")
        if seed is not None:
            table = table.take(np.argsort(np.random.PCG64(seed).random_raw(len(table)), kind="stable"))
        return {name: _column(table[name]) for name in columns}


def _column(column: pa.ChunkedArray) -> Column:
    if not _is_list(column.type):
        return _array(column)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return _array(pc.list_flatten(column)), np.append(0, np.cumsum(lengths, dtype=np.int64))


def _array(column: pa.ChunkedArray) -> np.ndarray:
    """Integers with gaps stay exact as objects, where Arrow would round them to floats."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not (column.null_count and pa.types.is_integer(column.type)):
        return column.to_numpy()  # type: ignore[no-any-return]
    values: np.ndarray = column.fill_null(0).to_numpy().astype(object)
    values[column.is_null().to_numpy()] = None
    return values


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _kind(kind: pa.DataType) -> str:
    """What a type means to a training loop, whatever its width. It is empty for one that a batch cannot hold."""
    if _is_list(kind):
        return "" if pa.types.is_nested(kind.value_type) else f"lists of {_kind(kind.value_type)}"
    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if pa.types.is_integer(kind):
        return "uint64" if kind == pa.uint64() else "integers"  # NumPy would join those two as floats.
    if pa.types.is_floating(kind):
        return "floats"
    return "" if pa.types.is_nested(kind) else re.sub(r"^large_|_view$|\[.*", "", str(kind))


def _check_columns(
    path: str, schema: pa.Schema, names: list[str], all: bool, first: dict[str, tuple[str, str]]
) -> None:
    """`first` has each column's kind, and the file that it was first seen in."""
    for name in names:
        if (count := schema.names.count(name)) != 1:
            raise ValueError(
                f"{shown(path)} has {count or 'no'} column{'s' * bool(count)} {name!r}; it has {schema.names!r:.400}"
            )
        if not (kind := _kind(schema.field(name).type)):
            raise ValueError(
                f"the column {name!r} of {shown(path)} is {schema.field(name).type}, and a batch holds only plain "
                "values and lists of them; leave it out with columns="
            )
        if not kind.endswith("null") and (earlier := first.setdefault(name, (kind, path)))[0] != kind:
            raise ValueError(
                f"the column {name!r} has {kind} in {shown(path)}, but {earlier[0]} in {shown(earlier[1])}"
            )
    if all and (extra := [name for name in schema.names if name not in names]):
        raise ValueError(f"{shown(path)} has the column {extra[0]!r}, which other files lack; choose with columns=")


def _describe(path: str) -> tuple[ParquetFile, pa.Schema]:
    with _naming(path), _open(path) as stream:
        key, footer = _identify(path, stream)
        groups = [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]
        return ParquetFile(path, key, groups), footer.schema.to_arrow_schema()


def _identify(path: str, stream: Any) -> tuple[int, pq.FileMetaData]:
    size = stream.size()
    tail = stream.read_at(min(size, 4 * _SAMPLED), max(size - 4 * _SAMPLED, 0))
    if not tail.endswith(_MAGIC):
        raise ValueError("it is cut short, or is no Parquet file")
    wanted = min(int.from_bytes(tail[-8:-4], "little") + 8 + _SAMPLED, size)
    tail = tail[-wanted:] if wanted <= len(tail) else stream.read_at(wanted, size - wanted)
    key = xxhash.xxh3_64_intdigest(os.fsencode(shown(path)) + b"\0" + tail) >> 1
    return key, pq.read_metadata(pa.BufferReader(tail))


def _open(path: str) -> Any:
    if is_url(path):
        return storage.at(path).open(path)
    Path(path).stat()  # Arrow's own error for a missing file has no `errno`.
    return pa.OSFile(os.fsencode(path))


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown(path)) from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise ValueError(f"cannot read {shown(path)}: {error}") from None


def _listed(pattern: str) -> list[str]:
    """The files that a path, a folder or a glob stands for, in the order of their paths."""
    with _naming(pattern):
        found = list(_in_store(pattern) if is_url(pattern) else _on_disk(pattern))
        paths = sorted(path for path, is_named in found if is_named or _is_parquet(path))
    if not paths:
        raise FileNotFoundError(errno.ENOENT, "No Parquet file is there", shown(pattern))
    return paths


def _is_parquet(path: str) -> bool:
    """A folder may also hold other files, such as a README. A damaged Parquet file must not pass for one."""
    if path.partition("?")[0].lower().endswith((".parquet", ".parq", ".pq")):
        return True
    with _open(path) as stream:
        return bool(stream.read(len(_MAGIC)) == _MAGIC)


def _is_hidden(names: Iterable[str]) -> bool:
    """Spark and Hive keep their marks and unfinished files under such names."""
    return any(name.startswith((".", "_")) for name in names)


def _on_disk(pattern: str) -> Iterator[tuple[str, bool]]:
    """Yields each file, and whether the user has named that very file."""

    def fail(error: OSError) -> None:
        raise error

    is_named = Path(pattern).exists()
    for match in [pattern] if is_named else glob.glob(pattern, recursive=True):  # noqa: PTH207 - It may be absolute.
        if not is_named and _is_hidden(set(Path(match).parts) - set(Path(pattern).parts)):
            continue
        if not Path(match).is_dir():
            yield os.path.realpath(match), is_named
            continue
        for folder, folders, names in os.walk(match, onerror=fail, followlinks=True):
            folders[:] = [name for name in folders if not _is_hidden([name])]
            yield from ((os.path.realpath(Path(folder, name)), False) for name in names if not _is_hidden([name]))


def _in_store(url: str) -> Iterator[tuple[str, bool]]:
    location, mark, options = url.partition("?")
    pieces = location.split("/")
    plain = next((at for at, piece in enumerate(pieces) if _PATTERN.search(piece)), len(pieces))
    system, inner = storage.locate(base := "/".join(pieces[:plain]) + mark + options)
    if system.get_file_info(inner).is_file:
        yield base, True
        return
    for entry in system.get_file_info(pyarrow.fs.FileSelector(inner, recursive=True)):
        names = entry.path.removeprefix(inner).strip("/").split("/")
        if entry.is_file and not _is_hidden(names) and _matches(names, pieces[plain:]):
            yield storage.join(base, *map(quote, names)), False


def _matches(names: list[str], patterns: list[str]) -> bool:
    """Whether a path, or a folder that it lies in, matches a glob."""
    if not (patterns and names):
        return not patterns
    if patterns[0] == "**":
        return _matches(names, patterns[1:]) or _matches(names[1:], patterns)
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])
