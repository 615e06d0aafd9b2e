import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paramhub as ph
from paramhub._core.ids import hash_ids

MASK = 2**64 - 1


def digest(state, text):
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 & MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & MASK
    return state ^ state >> 31


def documented_id(text, namespace=""):
    unsigned = digest(digest(0xCBF29CE484222325, namespace), text)
    return unsigned - 2**64 * (unsigned >> 63)


@pytest.mark.parametrize(
    ("text", "namespace", "expected"),
    [
        ("", "", -8560559465370315250),
        ("7", "", 2496754120521554750),
        ("7", "user", 4009515142130866067),
        ("N14228", "tailnum", 6702177061230261604),
        ("Zürich 東京", "city", -4497690144819607502),
    ],
)
def test_ids_never_change(text, namespace, expected):
    assert hash_ids([text], namespace).tolist() == [expected] == [documented_id(text, namespace)]


@settings(deadline=None)
@given(st.lists(st.text()), st.text())
def test_ids_follow_the_documented_function(texts, namespace):
    assert hash_ids(texts, namespace).tolist() == [documented_id(text, namespace) for text in texts]


def test_any_shape_and_kind_of_array():
    nested = [["a", "b", "c"], ["d", "e", "é"]]
    expected = [[documented_id(text) for text in row] for row in nested]
    for given_as in (nested, np.array(nested), np.array(nested, object), np.array(nested, np.dtypes.StringDType())):
        assert hash_ids(given_as).tolist() == expected
    assert hash_ids(np.array(nested).T).tolist() == np.transpose(expected).tolist()
    assert hash_ids("a").shape == ()
    assert hash_ids([b"a"]).tolist() == [documented_id("a")]
    assert hash_ids(np.empty((0, 3), str)).shape == (0, 3)
    assert hash_ids([]).dtype == np.int64


def test_a_namespace_is_no_prefix():
    assert hash_ids("bc", "a") != hash_ids("c", "ab")


def test_similar_strings_are_distinct_and_spread_evenly():
    ids = hash_ids([f"user{i}" for i in range(200_000)])
    assert len(np.unique(ids)) == len(ids)
    assert np.bincount(ids % 16) == pytest.approx(len(ids) / 16, rel=0.05)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, ">i8", np.int64, np.uint64])
def test_integers_have_the_ids_of_their_decimal_text(dtype):
    limits = np.iinfo(dtype)
    numbers = [[limits.min, limits.max, 0], [9, 10, max(limits.min, -1)]]
    expected = [[documented_id(str(number), "user") for number in row] for row in numbers]
    assert hash_ids(np.array(numbers, dtype), "user").tolist() == hash_ids(numbers, "user").tolist() == expected
    assert hash_ids(np.array(numbers, dtype).T, "user").T.tolist() == expected
    assert hash_ids([2**70, "a", np.dtype(dtype).type(7)]).tolist() == hash_ids([str(2**70), "a", "7"]).tolist()


@pytest.mark.parametrize("strings", [[True, 2], np.ones(2), np.ones(2, "M8[ns]"), [1.5], [["a"], ["b", "c"]]])
def test_other_types_are_refused(strings):
    with pytest.raises(TypeError, match="takes strings"):
        hash_ids(strings)


@pytest.mark.parametrize("values", [["a", None, "größe", "", "a"], [2**62 + 1, None, -3, 0, 7]], ids=["text", "ints"])
def test_columns_of_any_library_have_the_ids_of_their_values(values):
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    expected, array = ph.hash_ids(values, "n"), pa.array(values)
    assert expected[1] not in (*ph.hash_ids(["", "None", "nan"], "n"), *ph.hash_ids([None], "other"))
    assert np.delete(expected, 1).tolist() == ph.hash_ids([each for each in values if each is not None], "n").tolist()
    kind = "string" if isinstance(values[0], str) else "Int64"
    for column in (
        *(array, array.dictionary_encode(), pa.chunked_array([array[:1], array[1:2], array[2:]]), pl.Series(values)),
        *(pd.Series(values, dtype=kind), pd.Series(values, dtype=kind).astype("category"), pd.Index(values, object)),
        *(
            pd.Series([np.nan if each is None else each for each in values], dtype=object),
            pd.array(values, kind).tolist(),
        ),
        np.ma.array([each or type(values[0])() for each in values], mask=[each is None for each in values]),
    ):
        assert ph.hash_ids(column, "n").tolist() == expected.tolist(), column
    with pytest.raises(TypeError, match="Int64"):
        ph.hash_ids(pd.Series([1, None]))
    with pytest.raises(TypeError, match="double"):
        ph.hash_ids(pa.array([1.5]))
