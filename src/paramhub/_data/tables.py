"""CSV and Parquet files as columns of text. DuckDB finds the separator and decodes the rows."""

import csv
import glob
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import duckdb
import numpy as np
from numpy.typing import NDArray

from paramhub._data.cells import NEWLINE, Cells
from paramhub._data.header import Expected, find_header
from paramhub._data.text import LINE_LIMIT, is_gzipped, line_blocks, open_text

Note = Callable[[str], None]

COLUMN_LIMIT = 10_000
_BATCH_CELLS = 500_000
_LINES_AHEAD = 500_000
_TOP_ROWS = 30
_WHOLE, _EMPTY, _RAGGED = range(3)


class TextRows(NamedTuple):
    cells: list[Cells]
    kept: NDArray[np.int64]  # the rows that are not empty
    first: int  # the place of row 0


class TableFile(ABC):
    """A file of rows and columns. A row's place is its number among all the records that DuckDB reads from it."""

    header: list[str] | None
    width: int

    def __init__(self, path: Path, note: Note) -> None:
        self.path = path
        self._note = note
        self._pattern = glob.escape(str(path.absolute()))  # DuckDB takes patterns and URLs, and this is neither
        self._database = duckdb.connect(
            config={"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
        )
        self._database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")

    @abstractmethod
    def where(self, place: int) -> str:
        """The file and the line, for a message."""

    @abstractmethod
    def read(self, columns: list[int]) -> Iterator[TextRows]:
        """Yield these columns of the rows below the header."""

    def _stream(
        self, rows: duckdb.DuckDBPyRelation, state: str, texts: list[str]
    ) -> Iterator[tuple[list[Cells], NDArray[np.int8]]]:
        """Evaluate SQL expressions over the rows: `texts` for cells, and `state` for what kind of row it is."""
        cells = [f"coalesce(nfc_normalize({text}), '')" for text in texts]
        with self._explained():
            query = rows.project(", ".join([f"({state})::TINYINT", *cells]))
            for batch in query.to_arrow_reader(_BATCH_CELLS // (len(texts) + 1)):
                states, *arrays = ([buffer or b"" for buffer in column.buffers()] for column in batch.columns)
                columns = [Cells.over(data, offsets, len(batch)) for _, offsets, data in arrays]
                yield columns, np.frombuffer(states[1], np.int8, len(batch))

    def _check_width(self, width: int) -> int:
        if width > COLUMN_LIMIT:
            raise ValueError(
                f"{self.path} has {width:,} columns, over the limit of {COLUMN_LIMIT:,}; use libsvm format"
            )
        return width

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """DuckDB's messages go on to suggest options that our users cannot set: keep the cause alone."""
        try:
            yield
        except (duckdb.Error, OSError) as error:
            text = str(error)
            line = re.search(r"CSV Error on Line: (\d+)", text)
            where = f"{self.path}, line {line[1]}" if line else str(self.path)
            if "not utf-8 encoded" in text:
                cause = "this is not UTF-8 text; save the file as CSV in UTF-8"
            elif "Maximum line size" in text:
                cause = f"over the limit of {LINE_LIMIT:,} bytes a line"
            else:
                cause = "cannot be read as a table. " + text.partition("\n")[0]
            raise ValueError(f"{where}: {cause}") from None


class ParquetFile(TableFile):
    def __init__(self, path: Path, note: Note) -> None:
        super().__init__(path, note)
        with self._explained():
            self._rows = self._database.read_parquet(self._pattern, hive_partitioning=False)
        self.header = self._rows.columns
        self.width = self._check_width(len(self.header))

    def where(self, place: int) -> str:
        return f"{self.path}, row {place + 1}"

    def read(self, columns: list[int]) -> Iterator[TextRows]:
        place = 0
        for cells, states in self._stream(self._rows, str(_WHOLE), [self._as_text(column) for column in columns]):
            yield TextRows(cells, np.arange(len(states)), place)
            place += len(states)

    def _as_text(self, column: int) -> str:
        name, kind = f"#{column + 1}", self._rows.types[column]
        if kind.id in ("list", "array", "struct", "map"):
            raise ValueError(
                f"{self.path}: column {self._rows.columns[column]!r} holds {kind}, not single values; "
                "leave it out with --ignore"
            )
        if kind.id in ("float", "double"):
            return f"CASE WHEN NOT isnan({name}) THEN {name}::VARCHAR END"
        return f"{name}::VARCHAR"


class CsvFile(TableFile):
    def __init__(self, path: Path, note: Note, expected: Expected) -> None:
        super().__init__(path, note)
        self._unchecked, self._lines = line_blocks(path), 0
        self._check_lines(_LINES_AHEAD)
        self._compression: Literal["gzip", "none"] = "gzip" if is_gzipped(path) else "none"
        with self._explained():
            [(self._separator, widest)] = self._database.execute(
                """SELECT Delimiter, len(Columns) FROM sniff_csv(?, compression = ?, quote = '"', escape = '"',
                comment = '', all_varchar = true, null_padding = true, strict_mode = false, sample_size = 2048)""",
                [self._pattern, self._compression],
            ).fetchall()
            top = self._records(self._check_width(widest)).limit(_TOP_ROWS).fetchall()
        rows = [[cell for cell in row if cell is not None] for row in top]
        if not any(cell.strip() for row in rows for cell in row):
            raise ValueError(f"{path} is empty")
        if widest == 1:
            self._check_lone_quote()
        start, has_header = find_header(rows, expected)
        if any(cell.strip() for row in rows[:start] for cell in row):
            note(f"{self.where(start)}: the table starts here; what is above it was skipped")
        self.header = rows[start] if has_header else None
        if has_header and not expected.names:
            note(f"{self.where(start)}: read as the header")
        self.width = len(rows[start])
        self._first_place = start + has_header

    def _check_lines(self, until: float) -> None:
        """Read ahead of DuckDB, which can cut a very long last line short in silence, and checks no gzip checksum."""
        while self._lines < until and (numbered := next(self._unchecked, None)):
            self._lines += _filled_lines(numbered[1])

    def _records(self, width: int) -> duckdb.DuckDBPyRelation:
        """Every record, with NULL for a cell past its end. The one column too many shows records that are too long."""
        return self._database.read_csv(
            self._pattern,
            compression=self._compression,
            columns={f"c{column}": "VARCHAR" for column in range(width + 1)},
            sep=self._separator,
            quotechar='"',
            escapechar='"',
            # With strict mode off, this takes any mix of the three line ends.
            lineterminator=duckdb.CSVLineTerminator.LINE_FEED,
            strict_mode=False,
            na_values="\x01",  # so that an empty cell is not NULL
            null_padding=True,
            parallel=False,
            auto_detect=False,
            header=False,
            hive_partitioning=False,
            max_line_size=LINE_LIMIT,
        )

    def read(self, columns: list[int]) -> Iterator[TextRows]:
        joined = ", ".join(f"c{column}" for column in range(self.width + 1))
        state = f"""CASE WHEN c0 < '!' AND regexp_full_match(concat({joined}), '\\s*') THEN {_EMPTY}
            WHEN c{self.width - 1} IS NULL OR c{self.width} IS NOT NULL THEN {_RAGGED} ELSE {_WHOLE} END"""
        records = self._records(self.width).limit(2**61, offset=self._first_place)
        place, empty = self._first_place, 0
        for cells, states in self._stream(records, state, [f"c{column}" for column in columns]):
            if (states == _RAGGED).any():
                line, _, record = self._record_at(place + int((states == _RAGGED).argmax()))
                raise ValueError(
                    f"{self.path}, line {line}: {len(record)} cell(s), where the table has {self.width} "
                    f"(separated by {self._separator!r})"
                )
            kept = np.flatnonzero(states == _WHOLE)
            yield TextRows(cells, kept, place)
            place, empty = place + len(states), empty + len(states) - len(kept)
            self._check_lines(place + _LINES_AHEAD)
        self._check_lines(math.inf)
        if empty:
            self._note(f"{self.path}: skipped {empty:,} empty row(s)")
        if place < self._lines:
            self._check_quotes()

    def where(self, place: int) -> str:
        return f"{self.path}, line {self._record_at(place)[0]}"

    def _record_at(self, place: int) -> tuple[int, int, list[str]]:
        return next(islice(self._located_records(strict=False), place, None))

    def _check_lone_quote(self) -> None:
        """A quote that is never closed makes DuckDB give up on the true separator, and see one column."""
        first, block = next(line_blocks(self.path))
        for line, text in enumerate(block.split("\n"), first):
            if text.count('"') % 2 and re.search('[,;|\t]"|^".*[,;|\t]', text):
                raise self._open_quote(line)

    def _open_quote(self, line: int) -> ValueError:
        return ValueError(f'{self.path}, line {line}: a quote (") is not closed at the end of its cell')

    def _check_quotes(self) -> None:
        """There were more lines than records: either cells hold line breaks, or a stray quote has swallowed rows."""
        spanning = [first for first, last, _ in self._located_records(strict=True) if last > first]
        if spanning:
            self._note(f"{self.path}, line {spanning[0]}: a quoted cell spans lines ({len(spanning):,} such rows)")

    def _located_records(self, strict: bool) -> Iterator[tuple[int, int, list[str]]]:
        """Each record with its first and last line, which DuckDB does not tell. Slow, and so only for messages."""
        csv.field_size_limit(2 * LINE_LIMIT)
        with open_text(self.path) as file:
            reader = csv.reader(file, delimiter=self._separator, skipinitialspace=True, strict=strict)
            first = 1
            try:
                for record in reader:
                    if record:
                        yield first, reader.line_num, record
                    first = reader.line_num + 1
            except csv.Error:
                raise self._open_quote(first) from None


def _filled_lines(block: str) -> int:
    ends = np.frombuffer(block.encode(), np.uint8) == NEWLINE
    return int(np.count_nonzero(ends[1:] > ends[:-1]))
