"""How training files are read: decided once from the first file, saved with the model, and used for every file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from paramhub._data.cells import Cells
from paramhub._data.header import Expected, fold
from paramhub._data.libsvm import looks_like_libsvm
from paramhub._data.tables import CsvFile, Note, ParquetFile, TableFile
from paramhub._data.text import starts_with

Kind = Literal["ids", "numbers"]

_SAMPLE_CELLS = 20_000
_INDEX_COLUMN = re.compile(r"|unnamed: \d+|__index_level_\d+__")
# Amounts as spreadsheets show them: 12,5 and 1,234.5 and $12.50 and 12.5 %. Read as ids they would be useless.
_DRESSED_NUMBER = re.compile(r"[-+$€£]{0,2} ?(\d[\d.\s]*,\d{1,2}|\d[\d,\s]*\.\d+|0,\d+|\d{1,3},\d{4,})\s?[%$€£]?")


class Schema(msgspec.Struct, frozen=True):
    """With the layout "named", columns are found by name. With "positional", names are positions from 0."""

    layout: Literal["named", "positional", "libsvm"]
    label: str = ""
    width: int = 0
    columns: dict[str, Kind] = {}


@dataclass(frozen=True)
class ColumnChoice:
    """What the user said about the columns, each by name or by position."""

    label: str | None = None
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    numeric: Sequence[str] = ()
    ids: Sequence[str] = ()


def format_of(path: Path) -> Literal["parquet", "libsvm", "csv"]:
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file")
    if not path.is_file():
        raise ValueError(f"{path} is a folder or a pipe; name the files themselves")
    return "parquet" if starts_with(path, b"PAR1") else "libsvm" if looks_like_libsvm(path) else "csv"


def open_table(path: Path, note: Note, expected: Expected) -> TableFile:
    return ParquetFile(path, note) if format_of(path) == "parquet" else CsvFile(path, note, expected)


def find_column(table: TableFile, name: str) -> int:
    """The position of the one column with this folded name."""
    names = [fold(written) for written in table.header or ()]
    if names.count(name) > 1:
        raise ValueError(f"{table.path} has {names.count(name)} columns named {name!r}; rename all but one")
    if name not in names:
        raise ValueError(f"{table.path} has no column {name!r}; {_columns_of(table)}")
    return names.index(name)


def _columns_of(table: TableFile) -> str:
    if table.width == 1:
        return "it has one column, as no comma, semicolon, tab or | divides its rows"
    if table.header is None:
        return f"it has no header, so its columns are numbered from 0 to {table.width - 1}"
    listed = ", ".join(f"{name!r:.60}" for name in table.header[:20]) + (", ..." if table.width > 20 else "")
    return f"its first row reads {listed}"


def infer_schema(path: Path, choice: ColumnChoice, note: Note) -> Schema:
    """Decide how to read this file and others like it, and tell `note`."""
    if format_of(path) == "libsvm":
        if choice not in (ColumnChoice(), ColumnChoice(label="0")):
            raise ValueError(f"{path} is in libsvm format, which has no columns to choose: leave those options out")
        note("Read as libsvm: the label, then numbers by index")
        return Schema("libsvm")

    label = fold(choice.label or "label")
    expected = Expected(label=int(label)) if label.isdecimal() else Expected(frozenset([label]))
    table = open_table(path, lambda _: None, expected)  # reading the file will tell what was skipped
    names = [fold(name) for name in table.header] if table.header else [str(column) for column in range(table.width)]
    if choice.label is None and label not in names:
        raise ValueError(f"say which column is the label with --label NAME, or a position from 0; {_columns_of(table)}")

    named = set(names if table.header else ())  # a name such as "2" goes before a position

    def positions(chosen: Sequence[str]) -> set[int]:
        return {
            int(name)
            if name.isdecimal() and int(name) < table.width and name not in named
            else find_column(table, name)
            for name in map(fold, chosen)
        }

    [label_position] = positions([label])
    unnamed = {column for column, name in enumerate(names) if _INDEX_COLUMN.fullmatch(name)}
    if label_position in unnamed:
        raise ValueError(f"{path}: column {label_position} is an index, without a name; give the label's name")
    if label_position in positions(choice.features):
        raise ValueError(f"{names[label_position]!r} is the label, so it cannot be one of --features")
    numeric, ids = positions(choice.numeric), positions(choice.ids)
    if numeric & ids:
        raise ValueError(f"column {names[min(numeric & ids)]!r} is in both --numeric and --ids")
    chosen = positions(choice.features) or set(range(table.width)) - unnamed
    features = sorted(chosen - positions(choice.ignore) - {label_position})
    if not features:
        raise ValueError(f"{path} leaves no column to learn from; {_columns_of(table)}")

    sample = next(table.read(features), None)
    if sample is None:
        raise ValueError(f"{path} has no rows of data")
    kinds: dict[str, Kind] = {}
    whole = []
    for column, cells in zip(features, sample.cells, strict=True):
        content = "ids" if column in ids else "numbers" if column in numeric else _content(cells)
        kinds[names[column]] = "numbers" if content == "numbers" else "ids"
        if content == "whole numbers":
            whole.append(names[column])

    note(f"Label: {names[label_position]}" + ("" if table.header else " (no header: columns are numbered from 0)"))
    for heading, listed in {
        "Read as ids": [name for name in kinds if kinds[name] == "ids"],
        "Read as numbers": [name for name in kinds if kinds[name] == "numbers"],
        "Left out": [
            names[c] or f"column {c} (no name)" for c in sorted(set(range(table.width)) - {*features, label_position})
        ],
        "Whole numbers are read as ids; name any that are amounts in --numeric": whole,
    }.items():
        if listed:
            note(f"{heading}: {', '.join(listed)}")
    # Sorted, so that the order of a file's columns changes no sum.
    return Schema(
        "named" if table.header else "positional", names[label_position], table.width, dict(sorted(kinds.items()))
    )


def _content(cells: Cells) -> Literal["ids", "numbers", "whole numbers"]:
    """Numbers are a column that is mostly numeric and has fractions. Reading it then refuses its other cells."""
    numbers = cells.numbers()[:_SAMPLE_CELLS]
    plain, text = numbers[np.isfinite(numbers)], np.flatnonzero(np.isinf(numbers))
    looked_at = text[:100].tolist()
    dressed = sum(bool(_DRESSED_NUMBER.fullmatch(cells.text(row))) for row in looked_at) / max(len(looked_at), 1)
    if len(plain) + dressed * len(text) <= (len(plain) + len(text)) / 2:
        return "ids"
    return "numbers" if dressed > 0.5 or (plain % 1).any() else "whole numbers"
