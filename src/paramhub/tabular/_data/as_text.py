"""Writes typed values as the text that a CSV file would have.

A value's id is the hash of this text. Saved models depend on their ids, so no value's spelling may ever change.
"""

import decimal
import re
import unicodedata
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from paramhub.tabular._data.cells import LIST_SEPARATOR

_TRAILING_ZEROS = r"\.0+$|(\.\d*[1-9])0+$"


class Nested(Exception):
    """A column holds neither single values nor lists of them. The text says what it holds."""


def is_list(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)  # Such a type as a tensor is stored as a list.
    return types.is_nested(kind) and hasattr(kind, "value_field")


def as_text(array: pa.Array, as_version_1: bool) -> pa.Array:
    """Returns a string for each value, which is empty for a missing one. `LIST_SEPARATOR` joins a list's items.

    With `as_version_1`, bytes and very long decimals are spelt as the models of that version learned them.

    Raises:
        Nested: The array holds neither single values nor lists of them.
    """
    if not is_list(array.type):
        return _texts(array, as_version_1)
    array = getattr(array, "storage", array)
    ends = pc.cumulative_sum(pc.list_value_length(array).fill_null(0)).cast(pa.int32())
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), ends])
    return pc.binary_join(pa.ListArray.from_arrays(offsets, _texts(array.flatten(), as_version_1)), LIST_SEPARATOR)


def _texts(array: pa.Array, as_version_1: bool) -> pa.Array:
    kind = array.type
    if types.is_dictionary(kind) and types.is_duration(kind.value_type):  # Its ids were those of texts such as "1 day".
        raise Nested("categories of durations (make them plain durations or text)")
    if types.is_dictionary(kind):
        texts = _texts(array.dictionary, as_version_1).take(array.indices)
    elif types.is_run_end_encoded(kind):
        texts = _texts(pc.run_end_decode(array), as_version_1)
    elif isinstance(kind, pa.UuidType):
        texts = _each(array.storage, lambda raw: str(uuid.UUID(bytes=raw)))
    elif isinstance(kind, pa.BaseExtensionType):
        texts = _texts(array.storage.cast(pa.bool_()) if kind == pa.bool8() else array.storage, as_version_1)
    elif types.is_nested(kind) or types.is_interval(kind):
        raise Nested("lists within lists" if is_list(kind) else str(kind).partition("<")[0].upper())
    elif types.is_floating(kind) or (types.is_decimal256(kind) and as_version_1):
        texts = _floats(array.cast(pa.float32() if kind.bit_width <= 32 else pa.float64()))
    elif types.is_decimal(kind) and not types.is_decimal256(kind):
        texts = array.cast(pa.string())
        texts = _respelt(texts, pc.match_substring(texts, "E"), lambda text: f"{decimal.Decimal(text):f}")
        texts = pc.replace_substring_regex(texts, r"^(-?)0\.", r"\1.") if kind.precision == kind.scale else texts
    elif types.is_timestamp(kind) or types.is_date(kind):
        texts = _dates(array)
    elif types.is_time(kind):
        texts = _times(array)
    elif "binary" in str(kind):
        texts = _each(array.cast(pa.binary()), _escaped if as_version_1 else _decoded)
    else:
        texts = (array.cast(pa.int64()) if types.is_duration(kind) else array).cast(pa.string())
    texts = texts.fill_null("")
    return _respelt(texts, pc.invert(pc.string_is_ascii(texts)), lambda text: unicodedata.normalize("NFC", text))


def _floats(array: pa.Array) -> pa.Array:
    """Spells floats as Python does. Arrow omits ".0", and changes to an exponent at other sizes."""
    texts, size = array.cast(pa.string()), pc.abs(array)
    if array.type == pa.float32() and (ties := _ties(array, texts)).true_count:
        texts = pc.replace_with_mask(texts, ties, array.filter(ties).cast(pa.float64()).cast(pa.string()))
    far_out = pc.or_(pc.greater_equal(size, 1e9), pc.and_(pc.less(size, 1e-3), pc.greater(size, 0)))
    whole = pc.and_not(pc.equal(pc.floor(size), size), far_out)
    texts = pc.if_else(whole, pc.binary_join_element_wise(texts, ".0", ""), texts)
    return pc.if_else(pc.is_nan(array), "", _respelt(texts, far_out, lambda text: repr(float(text))))


def _ties(array: pa.Array, texts: pa.Array) -> pa.Array:
    """Finds the float32s that are spelt with all their digits, because their shortest spelling involves a tie."""
    values, ties = abs(array.to_numpy(zero_copy_only=False)), np.zeros(len(array), np.bool)
    with np.errstate(all="ignore"):
        rows = np.flatnonzero(values * 2**14 % 1 == 0)  # Any other value has too many digits for a tie.
        exact, spacing = values[rows].astype(float), np.spacing(values[rows]).astype(float)
        digit = np.log10(2 * abs(abs(texts.take(rows).cast(pa.float64()).to_numpy()) - exact))
        ties[rows] = (digit < 1) & (abs(digit - digit.round()) < 1e-6)  # The value is halfway between two spellings.
        unit = 10 ** np.floor(np.log10(spacing) + 1)
        for edge in (exact - spacing / 2, exact + spacing / 2):  # Or a spelling is halfway between two floats.
            ties[rows] |= (spacing > 1) & (edge % unit == 0)
    return pa.array(ties)


def _dates(array: pa.Array) -> pa.Array:
    """Spells dates and timestamps. One with a zone is written in UTC, and the largest of its type is "infinity"."""
    zone = "+00" if getattr(array.type, "tz", None) else ""
    ticks = array.cast(pa.int64() if array.type.bit_width == 64 else pa.int32()).cast(pa.int64())
    array = array.cast(pa.timestamp(array.type.unit)) if zone else array
    texts = _times(array)
    years = array.to_numpy(zero_copy_only=False).astype("datetime64[Y]")
    if (far := pa.array((years < np.datetime64("0001")) | (years > np.datetime64("9999")))).true_count:
        values = array.filter(far).to_numpy(zero_copy_only=False)
        spelt = map(_far_date, values.astype("datetime64[D]") if types.is_date(array.type) else values)
        texts = pc.replace_with_mask(texts, far, pa.array(spelt, pa.string()))
    texts, largest = pc.binary_join_element_wise(texts, zone, ""), 2 ** (array.type.bit_width - 1) - 1
    texts = pc.if_else(pc.equal(ticks, largest), "infinity", texts)
    return pc.if_else(pc.equal(ticks, -largest), "-infinity", texts)


def _far_date(value: np.datetime64) -> str:
    year, day, time = re.findall(r"(-?\d+)(-\d\d-\d\d)T?(.*)", str(value))[0]
    date = f"{int(year):04}{day}" if int(year) > 0 else f"{1 - int(year):04}{day} (BC)"
    return f"{date} {re.sub(_TRAILING_ZEROS, lambda found: found[1] or '', time)}".rstrip()


def _times(array: pa.Array) -> pa.Array:
    """Drops the zeros that end a fraction of a second."""
    return pc.replace_substring_regex(array.cast(pa.string()), _TRAILING_ZEROS, r"\1")


def _decoded(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return _escaped(raw)


def _escaped(raw: bytes) -> str:
    return re.sub(rb"""[^ -~]|[\\'"]""", lambda byte: rb"\x%02X" % ord(byte[0]), raw).decode()


def _respelt(texts: pa.Array, wrong: pa.Array, spell: Callable[[str], str]) -> pa.Array:
    if not pc.any(wrong := wrong.fill_null(False)).as_py():
        return texts
    return pc.replace_with_mask(texts, wrong, _each(texts.filter(wrong), spell))


def _each(array: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    """Calls `spell` once for each distinct value."""
    coded = array.dictionary_encode()
    return pa.array(map(spell, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)
