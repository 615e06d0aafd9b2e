"""CSV, TSV and Parquet as people save them: the clean file's rows, or an error that names the place."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paramhub._data.reading import read_file
from paramhub._data.schema import ColumnChoice, infer_schema
from paramhub._data.text import LINE_LIMIT
from paramhub._ids import hash_ids

CLEAN = "late,city,code,price\n1,Zürich,260,1.5\n0,Oslo,007,-20\n1,,7,\n0,Oslo,,3e2\n"
HEADER, _, BODY = CLEAN.partition("\n")


def feature(column, text):
    return int(hash_ids(text, column))


CITY, CODE, PRICE = (lambda text: feature("city", text)), (lambda text: feature("code", text)), feature("price", "")
ROWS = [
    (1, {CITY("Zürich"): 1, CODE("260"): 1, PRICE: 1.5}),
    (0, {CITY("Oslo"): 1, CODE("007"): 1, PRICE: -20}),
    (1, {CODE("7"): 1}),
    (0, {CITY("Oslo"): 1, PRICE: 300}),
]


class Files:
    def __init__(self, folder):
        self.folder, self.notes = folder, []

    def write(self, content, name="rows.csv"):
        path = self.folder / name
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def schema(self, content, label="late", **choice):
        return infer_schema(self.write(content), ColumnChoice(label, **choice), self.notes.append)

    def rows(self, content, schema=None, labelled=True, name="rows.csv"):
        schema = schema or self.schema(content)
        rows = []
        for batch, _ in read_file(self.write(content, name), schema, self.notes.append, labelled=labelled):
            for row in range(batch.rows):
                one = batch.between(row, row + 1)
                present = ~np.isnan(one.values)
                rows.append((one.labels[0], dict(zip(one.ids[present], one.values[present], strict=True))))
        return rows


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def with_lines(change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(CLEAN.splitlines()))


SAME_ROWS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last newline": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "gzip under any name": gzip.compress(CLEAN.encode()),
    "title": "Orders of March\n\n" + CLEAN,
    "padded title": "Orders of March,,,\n,,,\n" + CLEAN,
    "title with a comma": "Orders, March\n" + CLEAN,
    "empty rows": with_lines(lambda _, line: line + "\n\n,,,"),
    "index column": with_lines(lambda number, line: f"{number - 1 if number else ''},{line}"),
    "index column saved twice": with_lines(lambda number, line: f"{number or 'Unnamed: 0'},{line}"),
    "trailing separator": with_lines(lambda _, line: line + ","),
    "all quoted": with_lines(lambda _, line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "reversed columns": with_lines(lambda _, line: ",".join(line.split(",")[::-1])),
    "upper-case header": f"{HEADER.upper()}\n{BODY}",
    "decomposed accent": CLEAN.replace("ü", "u\u0308"),
    "whole number as a float": CLEAN.replace("260", "260.0"),
    "NA for no number": CLEAN.replace("7,\n", "7,NA\n"),
    "true and false": CLEAN.replace("\n1,", "\nTrue,").replace("\n0,", "\nFALSE,"),
    "yes and no": CLEAN.replace("\n1,", "\nyes,").replace("\n0,", "\nNo,"),
}


@pytest.mark.parametrize("variant", SAME_ROWS)
def test_gives_the_clean_rows_in_training_and_later(files, variant):
    assert files.rows(SAME_ROWS[variant]) == ROWS
    assert files.rows(SAME_ROWS[variant], files.schema(CLEAN)) == ROWS


def test_says_how_it_read_each_column_and_what_it_skipped(files):
    files.rows("Orders\n" + CLEAN + ",,,\n")
    said = "\n".join(files.notes)
    for expected in ("as ids: city, code", "as numbers: price", "line 2: the table starts here", "1 empty row"):
        assert expected in said


def test_parquet_gives_the_ids_of_csv(files):
    schema = files.schema("late,code,day,member\n1,260,2013-01-02,True\n0,,2013-01-03,False\n")
    expected = files.rows(files.folder.joinpath("rows.csv").read_text(), schema)
    days = np.array(["2013-01-02", "2013-01-03"], "datetime64[ms]")
    for codes in ([260, None], [260.0, np.nan], ["260", ""]):
        table = pa.table({"Member": [True, False], "day": days, "code": codes, "late": [True, False]})
        assert files.rows(table, schema) == expected


def test_long_ids_and_leading_zeros_stay_distinct(files):
    codes = [str(2**63), str(2**63 + 1), str(2**70), str(2**70 + 1), "7", "07", "007"]
    rows = files.rows("late,code\n" + "".join(f"1,{code}\n" for code in codes))
    assert rows == [(1, {CODE(code): 1}) for code in codes]


def test_tabs_without_a_header_keep_empty_cells_in_place(files):
    text = "\tb\t1\tc\na\t\t0\t\n\t\t1\tc\n"
    schema = files.schema(text, label="2")
    expected = [{feature("1", "b"): 1, feature("3", "c"): 1}, {feature("0", "a"): 1}, {feature("3", "c"): 1}]
    assert files.rows(text, schema) == list(zip([1, 0, 1], expected, strict=True))
    unlabelled = files.rows("a\t\t\n\tb\tc\n\t\tc\n", schema, labelled=False)
    assert [features for _, features in unlabelled] == [expected[1], expected[0], expected[2]]


def test_a_label_by_position_finds_the_header(files):
    assert files.rows(CLEAN, files.schema(CLEAN, label="0")) == ROWS


def test_prediction_needs_no_label_and_ignores_added_columns(files):
    rows = files.rows("note,price,code,city\nhi,1.5,260,Zürich\n", files.schema(CLEAN), labelled=False)
    assert [features for _, features in rows] == [ROWS[0][1]]


def test_column_options(files):
    assert files.schema(CLEAN, features=["City", "3"]).columns == {"city": "ids", "price": "numbers"}
    chosen = files.schema(CLEAN, ignore=["city"], numeric=["code"], ids=["price"])
    assert chosen.columns == {"code": "numbers", "price": "ids"}


def test_names_are_never_code_or_patterns(files):
    column = 'x"; drop table t; --'
    text = 'late,"x""; drop table t; --"\n1,a\n'
    files.write("late,other\n0,b\n", "it's 1.csv")
    assert files.rows(text, name="it's [1]*.csv") == [(1, {feature(column, "a"): 1})]


LONG = CLEAN + "0,Oslo,7,1.5\n" * 30_000
FAULTS = {
    "too few cells": (CLEAN + "1,Oslo\n", "line 6: 2 cell(s), where the table has 4"),
    "too many cells": (CLEAN + "\n1,Oslo,7,1,5\n", "line 7: 5 cell"),
    "late fault": (LONG + "1,Oslo,7,1,5,6\n", "line 30006: 6 cell"),
    "word as label": (CLEAN + "maybe,Oslo,7,1\n", "line 6: 'maybe' in column 'late' is no label"),
    "no label": (CLEAN + ",Oslo,7,1\n", "line 6: '' in column 'late'"),
    "second header": (CLEAN + CLEAN, "line 6: 'late' in column 'late'"),
    "after a cell of two lines": (CLEAN + '1,"a\nb",7,1\nx,a,7,1\n', "line 8: 'x'"),
    "word as number": (CLEAN + "1,Oslo,7,cheap\n", "line 6: 'cheap' in column 'price'"),
    "infinite number": (CLEAN + "1,Oslo,7,1e99\n", "line 6: '1e99'"),
    "decimal commas": ("late;price\n1;1,5\n0;2,25\n", "line 2: '1,5' in column 'price'"),
    "open quote": ('late,city\n1,a\n0,"b\n1,c\n0,d\n', "line 3: a quote"),
    "not UTF-8": (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
    "UTF-16": (CLEAN.encode("utf-16"), "UTF-8"),
    "cut gzip": (gzip.compress(LONG.encode())[:-30], "damaged gzip"),
    "cut Parquet": (b"PAR1" + bytes(50), "cannot be read"),
    "empty": ("", "is empty"),
    "header alone": (HEADER + "\n", "no rows"),
    "label missing": (CLEAN.replace("late", "tardy"), "no column 'late'; its first row reads 'tardy', 'city'"),
    "column twice": ("late,a,A\n1,2,3\n", "2 columns named 'a'"),
    "label alone": ("late\n1\n0\n", "no column to learn from"),
    "too wide": (",".join(["late", *map(str, range(10_000))]) + "\n" + "1," * 10_000 + "1\n", "limit of 10,000"),
    "lists": (pa.table({"late": [1], "tags": [[1, 2]]}), "'tags' holds"),
    "Parquet label": (pa.table({"late": [1, None], "a": [1, 2]}), "row 2: ''"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_name_the_file_and_the_cause(files, fault):
    content, message = FAULTS[fault]
    with pytest.raises(ValueError, match=r"rows\.csv") as raised:
        files.rows(content)
    assert message in str(raised.value)


def test_a_missing_column_is_an_error_in_prediction(files):
    with pytest.raises(ValueError, match="no column 'price'"):
        files.rows("city,code\nOslo,7\n", files.schema(CLEAN), labelled=False)


@pytest.mark.parametrize(
    ("start", "line"), [("", 1), (CLEAN, 6), (CLEAN + "0,a,7,1\n" * 10**6, 10**6 + 6)], ids=["first", "early", "late"]
)
def test_a_line_of_a_terabyte_is_refused_without_reading_it(files, start, line):
    path = files.write(start)
    with path.open("ab") as file:
        file.truncate(2**40)
    with pytest.raises(ValueError, match=f"line {line}: over the limit of {LINE_LIMIT:,}"):
        list(read_file(path, infer_schema(path, ColumnChoice("late"), print), print, labelled=True))
