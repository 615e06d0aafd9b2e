"""Typed values keep the spellings that saved models have hashed. Earlier releases took them from DuckDB."""

import decimal
import uuid

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from paramhub.tabular._data.as_text import Nested, as_text
from paramhub.tabular._data.cells import LIST_SEPARATOR

rng = np.random.default_rng(0)
FLOATS = np.concatenate(
    [
        rng.standard_normal(3000) * 10.0 ** rng.integers(-12, 22, 3000),
        np.round(rng.standard_normal(1000) * 10.0 ** rng.integers(0, 18, 1000)),
        10.0 ** rng.uniform(3, 11, 3000),  # As float32, many of these involve a tie.
        10.0 ** np.arange(-10, 23),
        [0.0, -0.0, np.inf, -np.inf, np.nan, 0.1, 16777216],
    ]
)
TICKS = [0, 1, 10, 120, 1000, 50_000, 86_399, None]
INSTANTS = [*TICKS, 86_400, 1_700_000_000, -1_000_000, -1001]
DECIMALS = [*map(decimal.Decimal, ["0", "0.5", "-0.25", "0.0000001", "-0.000000012"]), None]
BYTES = [b"plain", "Zu\u0308rich".encode(), b"\xff\x00 a'b\"c\\~\x7f", b"", None]
TEXTS = ["a", "", None, "Zu\u0308rich", "東京", " x "]
ARRAYS = [
    *(pa.array(FLOATS.astype(kind)) for kind in (np.float64, np.float32)),
    pa.array([1.5, None, 2.0]),
    pa.array([0, -(2**63), None]),
    pa.array([2**64 - 1], pa.uint64()),
    pa.array([True, False, None]),
    pa.nulls(2),
    pa.ExtensionArray.from_storage(pa.bool8(), pa.array([1, 0, None], pa.int8())),
    pa.RunEndEncodedArray.from_arrays([2, 3], [1.0, 2.5]),
    *(pa.array(TEXTS, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    pa.array(TEXTS).dictionary_encode(),
    pa.array([7, None, 7]).dictionary_encode(),
    pa.array(['{"a": 1}', None], pa.json_()),
    *(pa.array(BYTES, kind) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())),
    pa.array([b"ab", b"\xfe\xff"], pa.binary(2)),
    pa.array([uuid.UUID(int=3**70).bytes, None], pa.uuid()),
    *(pa.array(DECIMALS, pa.decimal128(*size)) for size in ((12, 9), (9, 9), (38, 18))),
    pa.array([120, -7], pa.decimal128(20, 0)),
    pa.array([0, 20_000, -5, None], pa.date32()),
    pa.array([-719_162, -719_163, -5_000_000, 2_932_897, 10**8, 2**31 - 1, 1 - 2**31, None], pa.date32()),
    pa.array([0, 86_400_000, -800_000 * 86_400_000], pa.date64()),
    *(
        pa.array([2**63 - 1, 1 - 2**63, -62_135_596_800_000_010, 9 * 10**18, None], pa.timestamp(unit, zone))
        for unit, zone in (("us", None), ("us", "UTC"), ("ns", None))
    ),
    pa.array([2**63 - 1, -62_135_596_800_001], pa.timestamp("ms")),
    *(pa.array(TICKS, pa.time32(unit)) for unit in ("s", "ms")),
    *(pa.array(TICKS, pa.time64(unit)) for unit in ("us", "ns")),
    *(
        pa.array(INSTANTS, pa.timestamp(unit, zone))
        for unit in ("s", "ms", "us", "ns")
        for zone in (None, "UTC", "Asia/Tokyo")
    ),
]


def by_duckdb(array, as_version_1):
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
    rows, text = database.execute("SET GLOBAL TimeZone = 'UTC'").from_arrow(pa.table({"v": array})), "v::VARCHAR"
    if rows.types[0].id in ("float", "double"):
        text = f"CASE WHEN NOT isnan(v) THEN {text} END"
    elif rows.types[0].id == "blob" and not as_version_1:
        text = f"coalesce(try(decode(v)), {text})"
    return [value for (value,) in rows.project(f"coalesce(nfc_normalize({text}), '')").fetchall()]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.type))
def test_values_are_spelt_as_before(array):
    for as_version_1 in (False, True):
        assert as_text(array, as_version_1).to_pylist() == by_duckdb(array, as_version_1)


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
def test_a_missing_item_keeps_its_place(kind):
    lists = pa.array([[9.0], [1.0, None, 0.5], None, [], [float("nan")]], kind(pa.float32()))[1:]
    assert as_text(lists, False).to_pylist() == [LIST_SEPARATOR.join(["1.0", "", "0.5"]), "", "", ""]


def test_a_tensor_is_a_list():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1, 2], [3, 4]]))
    assert as_text(tensors, False).to_pylist() == [LIST_SEPARATOR.join("12"), LIST_SEPARATOR.join("34")]


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (pa.array([[[1]]]), "lists within lists"),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64())), "MAP"),
        (pa.array([5], pa.duration("s")).dictionary_encode(), "categories of durations"),
    ],
)
def test_what_has_no_spelling_is_named(array, text):
    with pytest.raises(Nested, match=text):
        as_text(array, False)
