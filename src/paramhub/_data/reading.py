"""Any file that fits a schema, as batches of hashed features."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from paramhub._data.batch import Batch, Where
from paramhub._data.header import Expected
from paramhub._data.libsvm import read_libsvm
from paramhub._data.schema import Schema, find_column, format_of, open_table
from paramhub._data.tables import Note, TableFile, TextRows
from paramhub._ids import hash_ids, namespace_seed


def read_file(path: Path, schema: Schema, note: Note, *, labelled: bool) -> Iterator[tuple[Batch, Where]]:
    """Yield the rows in order. Unless `labelled`, the file needs no labels, and those of a batch mean nothing."""
    found = format_of(path)
    if schema.layout == "libsvm" and found != "parquet":
        for batch, lines in read_libsvm(path, labelled):
            yield batch, partial(_line, path, lines)
    elif schema.layout == "libsvm" or found == "libsvm":
        expected = "libsvm files" if schema.layout == "libsvm" else "a table with columns"
        raise ValueError(f"{path} is in {found} format, but the model learns from {expected}")
    else:
        table, columns = _open(path, schema, note, labelled)
        for rows in _ahead(table.read(columns)):
            batch = _encode(table, rows, schema, labelled)
            yield batch, partial(_place, table, rows.first + rows.kept)


def number_ids(schema: Schema) -> NDArray[np.int64]:
    """The one id of each column of numbers."""
    return np.array([hash_ids("", name) for name, kind in schema.columns.items() if kind == "numbers"], np.int64)


def _ahead(source: Iterator[TextRows]) -> Iterator[TextRows]:
    """Decode the next rows on a second core while the caller hashes these. DuckDB gives them in bursts."""
    with ThreadPoolExecutor(1) as thread:
        coming = deque(thread.submit(next, source, None) for _ in range(4))
        while (rows := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, source, None))
            yield rows


def _line(path: Path, lines: NDArray[np.int64], row: int) -> str:
    return f"{path}, line {lines[row]}"


def _place(table: TableFile, places: NDArray[np.int64], row: int) -> str:
    return table.where(int(places[row]))


def _open(path: Path, schema: Schema, note: Note, labelled: bool) -> tuple[TableFile, list[int]]:
    """The file, and the positions in it of the schema's columns and then, if wanted, of the label."""
    names = [*schema.columns, schema.label] if labelled else [*schema.columns]
    if schema.layout == "named":
        table = open_table(path, note, Expected(frozenset(names)))
        return table, [find_column(table, name) for name in names]

    label = int(schema.label)
    table = open_table(path, note, Expected(label=label, width=schema.width, labelled=labelled))
    if table.width == schema.width:
        return table, [int(name) for name in names]
    if table.width == schema.width - 1 and not labelled:
        return table, [int(name) - (int(name) > label) for name in names]
    raise ValueError(
        f"{path} has {table.width} columns. The first training file had {schema.width} with the label, "
        "and no header to match them by"
    )


def _encode(table: TableFile, rows: TextRows, schema: Schema, labelled: bool) -> Batch:
    def refuse(faulty: NDArray[np.bool], column: int, complaint: str) -> None:
        if faulty.any():
            row = int(rows.kept[faulty.argmax()])
            raise ValueError(f"{table.where(rows.first + row)}: {rows.cells[column].text(row)!r:.60} {complaint}")

    count, width = len(rows.kept), len(schema.columns)
    kept = rows.kept if count < len(rows.cells[0].offsets) - 1 else slice(None)
    labels = np.zeros(count)
    if labelled:
        labels = rows.cells[-1].labels()[kept]
        complaint = f"in column {schema.label!r} is no label: a label is a number, true/false or yes/no"
        refuse(~np.isfinite(labels), -1, complaint)

    ids, values = np.empty((count, width), np.int64), np.empty((count, width), np.float32)
    for column, (name, kind) in enumerate(schema.columns.items()):
        if kind == "ids":
            ids[:, column], values[:, column] = (array[kept] for array in rows.cells[column].ids(namespace_seed(name)))
        else:
            ids[:, column], values[:, column] = hash_ids("", name), rows.cells[column].numbers()[kept]
            complaint = (
                f"in column {name!r} is not a finite number such as -1234.5. "
                "Correct it, or train with that column in --ids or --ignore"
            )
            refuse(np.isinf(values[:, column]), column, complaint)
    return Batch(labels, np.arange(count + 1) * width, ids.ravel(), values.ravel())
